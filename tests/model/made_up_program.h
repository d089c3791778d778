// A program for the pager with no PyTorch. It does for its tensors and operators what the adapter does for
// PyTorch's, and knows the value that each tensor must have.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "core/card.h"

namespace lowtide::testing {

class MadeUpProgram final : public Program {
 public:
  // What a tensor shares with its Storage, which may outlive it.
  struct Cell {
    std::atomic<Address> address;
    std::atomic<bool> has_hook = false;
    std::atomic<bool> is_held_by_autograd_alone = true;
    std::atomic<size_t> moves = 0;
  };
  struct Tensor : std::enable_shared_from_this<Tensor> {
    Tensor(Device& device, Span block, StreamHandle stream);
    ~Tensor();

    Address address() const { return cell->address; }
    Whereabouts where() const {
      return {this, [](const void* it) { return static_cast<const Tensor*>(it)->address(); }};
    }
    bool is_on_host() const { return device.backing_of(address())->pool == kSpillPool; }
    bool is_whole() const { return intact(address(), bytes, value); }

    Device& device;
    const size_t bytes;
    const StreamHandle stream;
    const std::shared_ptr<Cell> cell = std::make_shared<Cell>();
    uint64_t value = 0;
  };
  using TensorRef = std::shared_ptr<Tensor>;

  struct Call {
    std::vector<TensorRef> reads;
    std::vector<TensorRef> writes;
    size_t result = 0;  // bytes
    Operator::Phase phase = Operator::Phase::kPlain;
    StreamHandle stream = nullptr;
  };
  // An operator that has its operands' addresses, and has yet to launch its kernel.
  class Running {
   public:
    Running(MadeUpProgram& program, Call call);
    ~Running();

    // Allocates the result, and launches. Null if there is no result, or no memory for it.
    TensorRef finish();

   private:
    MadeUpProgram& program_;
    const Call call_;
    const Operator op_;
    const bool is_seen_;
    Pager::Holds holds_;
    std::vector<Address> addresses_;
  };

  // The card must have the option `spill`, and must not have been used.
  explicit MadeUpProgram(Card& card, bool has_write_hook = true);

  // With no operator. Null if there is no memory.
  TensorRef make(size_t bytes, StreamHandle stream = nullptr);
  TensorRef make_weight(size_t bytes, StreamHandle stream = nullptr);
  void claim(const TensorRef& tensor, Role role, bool is_trained = false);
  TensorRef run(Call call) { return Running(*this, std::move(call)).finish(); }
  // As data_ptr() does.
  Address take_address(Tensor& tensor, const Pager::Holds* running = nullptr);
  // Kernels. The first aborts unless it finds the tensor's value.
  static void read(const Tensor& tensor, Address at, StreamHandle stream);
  void write(Tensor& tensor, Address at, StreamHandle stream);

  void begin_pass(size_t elements, bool has_gradients = true);
  void begin_node(int64_t number, Pager::Holds* if_opaque = nullptr);
  int64_t next_node() const { return next_node_; }
  bool is_watched() const { return is_watched_; }
  Pager& pager() const { return *card_->pager(); }

  // Runs once, on another thread, when the pager next releases the lock to pin a storage.
  void interrupt_with(std::function<void()> step) { interruption_ = std::move(step); }
  bool awaits_interruption() const { return interruption_ != nullptr; }

 private:
  class WeakStorage;

  std::unique_ptr<Storage> storage_of(const void* tensor) override;
  bool is_in_extension() const override { return false; }
  bool has_graph_elsewhere(int /*device*/) const override { return false; }
  StreamLife life_of(int /*device*/, StreamHandle /*stream*/) const override { return StreamLife::kLasting; }
  void set_watched(int /*device*/, bool is_watched) noexcept override { is_watched_ = is_watched; }

  Card& card_;
  const bool has_write_hook_;
  std::atomic<bool> is_watched_ = false;
  std::atomic<int64_t> next_node_ = 0;
  std::atomic<uint64_t> last_value_ = 0;
  std::function<void()> interruption_;
};

}  // namespace lowtide::testing
