#include "streams/bus.h"

#include "driver/copies.h"

namespace lowtide {

Bus::~Bus() {
  for (const Move& each : moves_) succeeds([&] { events_.give_back(each.end); });
  for (int tries = 0; tries < 2; ++tries) events_.destroy_spare();
  for (const auto& each : streams_) {
    if (each.second != nullptr) try_twice([&] { driver::destroy_stream(each.second); });
  }
}

driver::Event Bus::record(StreamHandle stream) {
  return events_.record([&](driver::Event event) { return driver::record_on_stream(event, stream), true; });
}

void Bus::order(StreamHandle waiter, StreamHandle stream) {
  driver::Event event = record(stream);
  events_.give_back(event);  // A wait keeps the event as it was.
  driver::make_wait(waiter, event);
}

driver::Event Bus::copy(Direction direction, Address to, Span from, StreamHandle stream) {
  // The program's own copies get their turn between pieces.
  constexpr size_t kPiece = 32 * kMiB;
  StreamHandle& own = streams_[{stream, direction}];
  if (own == nullptr) own = driver::create_stream();
  order(own, stream);
  try {
    for (size_t done = 0; done < from.size; done += kPiece)
      driver::copy(to + done, {from.begin + done, std::min(kPiece, from.size - done)}, own);
    return record(own);
  } catch (const std::exception&) {
    try_twice([&] { gpu_.synchronize(); });
    throw;
  }
}

void Bus::join(driver::Event copy, const std::array<Span, 2>& blocks, StreamHandle stream) noexcept {
  timer_.mark(stream);
  const bool waits = try_twice([&] { driver::make_wait(stream, copy); });
  if (!succeeds([&] { remember(blocks, copy); }) || !waits) try_twice([&] { gpu_.synchronize(); });
  timer_.mark(stream);
}

void Bus::leave(Span block, StreamHandle stream) noexcept {
  if (!try_twice([&] { remember({block}, record(stream)); })) try_twice([&] { gpu_.synchronize(); });
}

void Bus::remember(const std::array<Span, 2>& blocks, driver::Event end) {
  constexpr size_t kMostUnasked = 4096;  // An old driver's fences are rare.
  const auto has_ended = [&](const Move& move) {
    return move.epoch <= fences_.safe() || (moves_.size() > kMostUnasked && driver::has_finished(move.end));
  };
  moves_.push_back({blocks, end, fences_.now()});
  for (; has_ended(moves_.front()); moves_.pop_front()) events_.give_back(moves_.front().end);
}

std::vector<driver::Event> Bus::ends_of_moves(Span span) const {
  const auto touches = [&](Span block) { return common(block, span).size != 0; };
  std::vector<driver::Event> ends;
  for (const Move& each : moves_) {
    if (each.epoch > fences_.safe() && std::ranges::any_of(each.blocks, touches)) ends.push_back(each.end);
  }
  return ends;
}

void Bus::follow_moves(Span span, StreamHandle stream) {
  for (driver::Event end : ends_of_moves(span)) {
    if (!driver::is_capturing(stream)) driver::make_wait(stream, end);
  }
}

bool Bus::have_moves_ended(Span span) {
  return std::ranges::all_of(ends_of_moves(span), driver::has_finished);
}

}  // namespace lowtide
