#include "model/model.h"

#include <array>

#include "base/log.h"

namespace lowtide::testing {

Model::Model(Choose choose) : choose_(std::move(choose)), setup_(choose_setup()), card_(setup_), streams_(1) {
  for (size_t extra = choose_(4); extra > 0; --extra) streams_.push_back({new_stream()});
}

CardSetup Model::choose_setup() {
  CardSetup setup{.mib = 128 + 64 * choose_(8), .lag = 1 + choose_(200), .clock = &clock_};
  setup.options.mode = std::array{Mode::kMoving, Mode::kMoving, Mode::kStationary, Mode::kFixed}[choose_(4)];
  if (choose_(3) == 0) setup.options.headroom = Quantity{};
  if (choose_(4) == 0) setup.options.limit = Quantity{.share = 0.75};
  if (choose_(3) == 0) setup.options.spill = (16 + 32 * choose_(4)) * kMiB;
  setup.tuning.asks_the_host = false;
  setup.tuning.price_of_mib = std::array{10, 200}[choose_(2)];  // so that short runs buy too
  return setup;
}

size_t Model::choose_size() {
  const size_t scale = size_t{1} << (8 + choose_(19));
  return choose_(4) == 0 ? scale : 1 + choose_(scale);
}

Model::Live::iterator Model::choose_block() {
  return std::next(live_.begin(), static_cast<ptrdiff_t>(choose_(live_.size())));
}

size_t Model::joined(size_t index) {
  Stream& stream = streams_[index];
  for (StreamHandle reader : std::exchange(stream.must_join, {})) lowtide_sim_order(0, stream.handle, reader);
  return index;
}

void Model::step() {
  // The weights add up to 256, so that one byte of a fuzzer's input names an operation.
  static constexpr std::array<std::pair<size_t, void (Model::*)()>, 19> kOperations{{
      {90, &Model::allocate},
      {1, &Model::repeat_a_step},
      {80, &Model::free_some_block},
      {20, &Model::read_elsewhere_and_free},
      {18, &Model::record_another_stream},
      {2, &Model::allocate_where_a_block_was},
      {2, &Model::replace_stream},
      {2, &Model::trim},
      {3, &Model::tick},
      {1, &Model::change_limit},
      {1, &Model::change_settings},
      {2, &Model::let_neighbour_grow_or_shrink},
      {3, &Model::let_card_catch_up},
      {7, &Model::plant_fault},
      {2, &Model::capture_graph},
      {6, &Model::replay_or_drop_graph},
      {2, &Model::open_or_close_pool},
      {10, &Model::allocate_in_pool},
      {4, &Model::share},
  }};
  const auto* operation = kOperations.begin();
  for (size_t roll = live_.empty() ? 0 : choose_(256); roll >= operation->first; ++operation)
    roll -= operation->first;
  reserved_before_ = card_.reserved();
  try {
    (this->*operation->second)();
  } catch (const DriverError&) {
    note_driver_error();
  }
  margins_may_have_gone_ |= card_->statistics().events.retries > 0;
  check();
}

void Model::allocate_in(PoolId pool) {
  const size_t stream = choose_joined_stream();
  allocate_in(pool, stream, choose_size());
}

Address Model::allocate_in(PoolId pool, size_t stream, size_t bytes) {
  const auto owner = static_cast<OwnerId>(last_mark_ % 5);
  const Label label{owner};
  const Address block = card_->allocate({bytes, streams_[stream].handle, &label}).address;
  if (block == Address::kNull) {
    ++out_of_memory_;
    if (pool == PoolId{}) check_does_not_fit(bytes);
    return block;
  }
  const PoolId source = card_->backing_of(block)->pool;
  if (source == kSpillPool) {
    LOWTIDE_CHECK(pool == PoolId{} && !is_capturing_ && surroundings_.maps_ordinary_memory());
    check_does_not_fit(bytes, round_up(Tuning::kernel_reserve(setup_.mib * kMiB, bytes), kPage));
    ++reached_["spills"];
  } else if (source != pool) {
    const auto is_lender = [&](const MemPool& other) { return other.id == source && other.lends; };
    LOWTIDE_CHECK(pool == PoolId{} && std::any_of(pools_.begin(), pools_.end(), is_lender));
    ++reached_["loans from a pool"];
  }
  admit(block, {bytes, 0, stream, owner, source});
  return block;
}

void Model::allocate_where_a_block_was() {
  const size_t stream = choose_joined_stream();
  try {
    const Address block =
        card_->allocate_at(last_freed_.begin, {last_freed_.size, streams_[stream].handle}).address;
    if (block == Address::kNull) return void(++out_of_memory_);
    LOWTIDE_CHECK_OP(block, ==, last_freed_.begin);
    admit(block, {last_freed_.size, 0, stream, OwnerId::kNone, {}});
    ++reached_["blocks at chosen addresses"];
  } catch (const DriverError&) {
    throw;
  } catch (const Error&) {
    ++reached_["addresses refused"];
  }
}

void Model::admit(Address block, Shadow shadow) {
  LOWTIDE_CHECK_OP(bits(block) % kAlignment, ==, 0);
  check_is_vacant({block, shadow.bytes});
  lowtide_sim_touch(0, streams_[shadow.stream].handle, pointer_to(block), shadow.bytes, 1);
  stamp(block, shadow.bytes, shadow.mark = ++last_mark_);
  shadow.segment = segment_under(block);
  note_use_of_pool(shadow.pool, {block, shadow.bytes});
  live_.emplace(block, std::move(shadow));
}

void Model::free(Live::iterator block) {
  LOWTIDE_CHECK(card_->free(block->first));
  LOWTIDE_CHECK(!card_->free(block->first));
  last_freed_ = {block->first, block->second.bytes};
  live_.erase(block);
}

// Legal without record_stream, as long as the block's own stream waits for the reader before it next
// allocates.
void Model::read_elsewhere_and_free() {
  const auto block = choose_block();
  read_and_free(block, streams_[choose_(streams_.size())].handle);
}

void Model::read_and_free(Live::iterator block, StreamHandle reader) {
  Stream& owner = streams_[block->second.stream];
  lowtide_sim_order(0, reader, owner.handle);
  lowtide_sim_touch(0, reader, pointer_to(block->first), block->second.bytes, 0);
  owner.must_join.push_back(reader);
  free(block);
}

void Model::record_another_stream() {
  const auto block = choose_block();
  record(block, streams_[choose_(streams_.size())].handle);
}

void Model::record(Live::iterator live, StreamHandle reader) {
  auto& [block, shadow] = *live;
  LOWTIDE_CHECK(card_->record_stream(block, card_.gpu(), reader));
  shadow.recorded.push_back(reader);
  lowtide_sim_order(0, reader, streams_[shadow.stream].handle);
  lowtide_sim_touch(0, reader, pointer_to(block), shadow.bytes, 0);
}

// The stream goes while its work still runs. It need only outlive the frees of the blocks that name it.
void Model::replace_stream() {
  const size_t index = choose_(streams_.size());
  StreamHandle doomed = streams_[index].handle;
  if (doomed == nullptr) return;
  for (auto next = live_.begin(); next != live_.end();) {
    const auto block = next++;
    const std::vector<StreamHandle>& recorded = block->second.recorded;
    if (block->second.stream == index || std::count(recorded.begin(), recorded.end(), doomed) > 0)
      free(block);
  }
  for (Stream& stream : streams_) {
    if (std::erase(stream.must_join, doomed) > 0) lowtide_sim_order(0, stream.handle, doomed);
  }
  lowtide_sim_stream_destroy(doomed);
  streams_[index] = {new_stream()};
  ++reached_["destroyed streams"];
}

void Model::trim() {
  margins_may_have_gone_ = true;
  card_->trim();
  const bool has_spilled =
      std::ranges::any_of(live_, [](const auto& each) { return each.second.pool == kSpillPool; });
  if (!has_spilled && !is_capturing_ && lowtide_sim_faults_fired() == 0)
    LOWTIDE_CHECK_OP(lowtide_sim_host_used(), ==, 0);
  if (!is_judged()) return;
  LOWTIDE_CHECK_OP(lowtide_sim_used(0), <=, most_that_is_held(/*margin=*/0));
  ++reached_["judged trims"];
}

void Model::change_limit() { card_->set_fraction(fraction_ = 1 - 0.25 * static_cast<double>(choose_(3))); }

void Model::change_settings() {
  using Given = std::optional<bool>;
  surroundings_.torch.expandable = std::array<Given, 4>{Given(), true, true, false}[choose_(4)];
  surroundings_.torch.collection_threshold = choose_(4) == 0 ? 0.5 : 0;
  surroundings_.torch.unlocks_for_segments = choose_(2) == 0;
  surroundings_.captures_unseen = choose_(8) == 0;
  card_->adapt_to(surroundings_);
  ++reached_["changes of settings"];
}

void Model::let_neighbour_grow_or_shrink() {
  const size_t unused = minus_or_zero(setup_.mib * kMiB, lowtide_sim_used(0));
  lowtide_sim_occupy(0, neighbour_bytes_ = choose_(2) == 0 ? 0 : choose_(unused + 1));
}

void Model::let_card_catch_up() {
  lowtide_sim_finish();
  clock_.on_optimizer_step();
  card_.source().with_tracker([](Tracker& tracker) { tracker.ledger().on_step(/*by_optimizer=*/true); });
}

void Model::plant_fault() {
  constexpr std::array<const char*, 16> kCalls = {
      nullptr,         nullptr,        "cuMemCreate",      "cuMemMap",         "cuMemSetAccess",
      "cuMemUnmap",    "cuMemRelease", "cuMemAlloc",       "cuMemFree",        "cuEventCreate",
      "cuEventRecord", "cuEventQuery", "cuCtxRecordEvent", "cuCtxSynchronize", "cuMemHostAlloc",
      "cuMemFreeHost"};
  if (!with_faults_) return;
  const char* call = kCalls[choose_(kCalls.size())];
  const size_t skip = choose_(12);
  const size_t times = call != nullptr ? 1 + choose_(2) : 1;
  lowtide_sim_fail(call, skip, times, choose_(2) == 0 ? kOutOfMemory : kUnknownError);
}

Model::Reached Model::finish() {
  lowtide_sim_clear_faults();
  while (!live_.empty()) free(live_.begin());
  for (const Graph& graph : graphs_) card_->release_pool(graph.pool);
  for (const MemPool& pool : pools_) card_->release_pool(pool.id);
  card_->trim();
  LOWTIDE_CHECK_OP(card_.reserved(), ==, 0);
  LOWTIDE_CHECK_OP(lowtide_sim_hazards(), ==, 0);
  reached_["moves"] = card_->statistics().moves;
  reached_["waits"] = card_->statistics().waits;
  reached_["plans"] = card_.decided("plan", "step repeats");
  reached_["purchases"] = card_.decided("buy", "debt");
  reached_["out of memory"] = out_of_memory_;
  LOWTIDE_CHECK(card_.closes_cleanly());
  return reached_;
}

}  // namespace lowtide::testing
