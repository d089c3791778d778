#include "model/made_up_program.h"

#include <thread>

#include "base/failures.h"

namespace lowtide::testing {

class MadeUpProgram::WeakStorage final : public Storage {
 public:
  WeakStorage(MadeUpProgram& program, const Tensor& tensor)
      : program_(program), tensor_(tensor.weak_from_this()), cell_(tensor.cell) {}

  std::shared_ptr<void> pin() override {
    if (program_.awaits_interruption()) std::thread(std::exchange(program_.interruption_, nullptr)).join();
    return std::const_pointer_cast<Tensor>(tensor_.lock());
  }
  bool points_at(Address block) const override { return cell_->address == block; }
  void point_at(Address block) noexcept override { cell_->address = block, ++cell_->moves; }
  void add_view(const void* /*tensor*/) override {}
  void forget_views() noexcept override {}
  bool is_held_by_autograd_alone() const override { return cell_->is_held_by_autograd_alone; }
  bool watch() noexcept override { return cell_->has_hook = program_.has_write_hook_; }
  bool is_watched() const noexcept override { return cell_->has_hook; }
  void unwatch() noexcept override { cell_->has_hook = false; }

 private:
  MadeUpProgram& program_;
  const std::weak_ptr<const Tensor> tensor_;
  const std::shared_ptr<Cell> cell_;
};

MadeUpProgram::Tensor::Tensor(Device& device, Span block, StreamHandle stream)
    : device(device), bytes(block.size), stream(stream) {
  cell->address = block.begin;
}

MadeUpProgram::Tensor::~Tensor() { LOWTIDE_CHECK(device.free(address())); }

MadeUpProgram::Running::Running(MadeUpProgram& program, Call call)
    : program_(program),
      call_(std::move(call)),
      op_{.stream = call_.stream, .phase = call_.phase, .node = program.next_node_},
      is_seen_(program.is_watched()) {
  if (op_.phase == Operator::Phase::kRecorded) ++program_.next_node_;
  std::vector<Operand> inputs;
  inputs.reserve(call_.reads.size() + call_.writes.size());
  for (const TensorRef& each : call_.reads) inputs.push_back({each.get(), each->where()});
  for (const TensorRef& each : call_.writes)
    inputs.push_back({each.get(), each->where(), Operand::Access::kWrite});
  // PyTorch swallows an observer's errors, and runs the operator all the same.
  if (is_seen_) succeeds([&] { program_.pager().begin_operator(op_, inputs, holds_); });
  for (const TensorRef& each : call_.reads) addresses_.push_back(each->address());
  for (const TensorRef& each : call_.writes) addresses_.push_back(program_.take_address(*each, &holds_));
}

MadeUpProgram::Running::~Running() { program_.pager().end_holds(holds_); }

MadeUpProgram::TensorRef MadeUpProgram::Running::finish() {
  TensorRef result = call_.result != 0 ? program_.make(call_.result, op_.stream) : nullptr;
  auto address = addresses_.begin();
  for (const TensorRef& each : call_.reads) read(*each, *address++, op_.stream);
  for (const TensorRef& each : call_.writes) program_.write(*each, *address++, op_.stream);
  if (is_seen_ && result != nullptr)
    program_.pager().note_outputs(op_, std::array{Operand{result.get(), result->address()}}, &holds_);
  return result;
}

MadeUpProgram::MadeUpProgram(Card& card, bool has_write_hook) : card_(card), has_write_hook_(has_write_hook) {
  lowtide_sim_copy_marks();
  card_->page_for(*this);
}

MadeUpProgram::TensorRef MadeUpProgram::make(size_t bytes, StreamHandle stream) {
  const Address block = card_->allocate({bytes, stream}).address;
  if (block == Address::kNull) return nullptr;
  auto tensor = std::make_shared<Tensor>(*card_, Span{block, bytes}, stream);
  write(*tensor, block, stream);
  return tensor;
}

MadeUpProgram::TensorRef MadeUpProgram::make_weight(size_t bytes, StreamHandle stream) {
  TensorRef weight = make(bytes, stream);
  if (weight != nullptr) claim(weight, Role::kWeight);
  return weight;
}

void MadeUpProgram::claim(const TensorRef& tensor, Role role, bool is_trained) {
  pager().claim({tensor.get(), tensor->address()}, role, is_trained);
}

Address MadeUpProgram::take_address(Tensor& tensor, const Pager::Holds* running) {
  if (tensor.cell->has_hook.exchange(false) && is_watched())
    succeeds([&] { pager().on_address_taken({nullptr, tensor.where()}, tensor.stream, running); });
  return tensor.address();
}

void MadeUpProgram::read(const Tensor& tensor, Address at, StreamHandle stream) {
  lowtide_sim_touch(0, stream, pointer_to(at), tensor.bytes, 0);
  LOWTIDE_CHECK(intact(at, tensor.bytes, tensor.value));
}

void MadeUpProgram::write(Tensor& tensor, Address at, StreamHandle stream) {
  lowtide_sim_touch(0, stream, pointer_to(at), tensor.bytes, 1);
  stamp(at, tensor.bytes, tensor.value = ++last_value_);
}

void MadeUpProgram::begin_pass(size_t elements, bool has_gradients) {
  succeeds([&] { pager().begin_pass(/*model=*/1, elements, has_gradients); });
}

void MadeUpProgram::begin_node(int64_t number, Pager::Holds* if_opaque) {
  Pager::Holds none;
  succeeds([&] {
    pager().begin_node(number, if_opaque != nullptr, nullptr, if_opaque != nullptr ? *if_opaque : none);
  });
}

std::unique_ptr<Storage> MadeUpProgram::storage_of(const void* tensor) {
  return std::make_unique<WeakStorage>(*this, *static_cast<const Tensor*>(tensor));
}

}  // namespace lowtide::testing
