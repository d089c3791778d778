#include "adapter/operators.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAStream.h>

#include "adapter/extensions.h"
#include "adapter/schemas.h"
#include "adapter/storages.h"
#include "adapter/tagging.h"
#include "adapter/torch_versions.h"
#include "adapter/unseen.h"
#include LOWTIDE_AUTOGRAD_NODE_HEADER

namespace lowtide::adapter {
namespace {

StreamHandle stream_on(int device) {
  return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)).stream();
}

// An operator, a scope or a node that has begun and not ended.
struct Running final : at::ObserverContext {
  enum class Sort : uint8_t { kView, kOutermost, kNested, kScope, kNode };

  Sort sort = Sort::kView;
  Operator::Phase phase = Operator::Phase::kPlain;
  bool accumulates = false;  // it is autograd's node for a leaf's gradient
  bool is_compiled = false;  // it is torch.compile's function, which keeps no address outside a capture
  bool makes_results = false;
  bool is_foreign = false;            // it is another library's operator
  Running* outer = nullptr;           // of the same sort
  std::map<int, Pager::Holds> holds;  // by device
};

// This thread's outermost operator, and its innermost scope and node.
struct Under {
  Running* op = nullptr;
  Running* scope = nullptr;
  Running* node = nullptr;
  size_t foreign_operators = 0;
};
constinit thread_local Under under;

// A sparse tensor has no storage, and its kernels take the addresses of its parts.
template <class Visit>
void for_each_part(const c10::TensorImpl& tensor, const Visit& visit) {
  if (!tensor.is_sparse() && !tensor.is_sparse_compressed()) return visit(tensor);
  for (const c10::TensorImpl* part : parts_of_sparse(tensor)) visit(*part);
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(*value.unsafeToTensorImpl());
  } else if (value.isList()) {
    for (const c10::IValue& each : value.toListRef()) for_each_tensor(each, visit);
  } else if (value.isTuple()) {
    for (const c10::IValue& each : value.toTupleRef().elements()) for_each_tensor(each, visit);
  } else if (value.isGenericDict()) {
    for (const auto& each : value.toGenericDict()) for_each_tensor(each.value(), visit);
  }
}

std::vector<Operand> operands_on(int device, std::span<const c10::IValue> values, const Schema& schema = {}) {
  std::vector<Operand> found;
  for (size_t index = 0; index < values.size(); ++index) {
    for_each_tensor(values[index], [&](const c10::TensorImpl& tensor) {
      for_each_part(tensor, [&](const c10::TensorImpl& part) {
        c10::StorageImpl* const storage = cuda_storage_of(part);
        if (storage != nullptr && storage->device().index() == device)
          found.push_back({&part, whereabouts_of(*storage), schema.access_of(index)});
      });
    });
  }
  return found;
}

Operator::Phase phase_of(std::span<const c10::IValue> inputs) {
  if (current_label().phase == Phase::kOptimizer) return Operator::Phase::kOptimizer;
  if (running_node() != nullptr) return Operator::Phase::kBackward;
  // A custom function is recorded as a whole, and runs with gradients off.
  bool is_recorded = under.scope != nullptr && under.scope->phase == Operator::Phase::kRecorded;
  for (const c10::IValue& each : c10::GradMode::is_enabled() ? inputs : decltype(inputs)())
    for_each_tensor(each, [&](const c10::TensorImpl& tensor) { is_recorded |= tensor.requires_grad(); });
  return is_recorded ? Operator::Phase::kRecorded : Operator::Phase::kPlain;
}

void claim_gradients(Pager& pager, std::span<const Operand> gradients) {
  for (const Operand& each : gradients) pager.claim(each, Role::kGradient);
}

// An optimizer may step in a hook of that node, and what it writes is no gradient.
bool is_accumulating() {
  return under.node != nullptr && under.node->accumulates && current_label().phase != Phase::kOptimizer;
}

void begin_node(const at::RecordFunction& function, Running& running) {
  const auto node = torch::autograd::get_current_node();
  running.sort = Running::Sort::kNode;
  running.accumulates = node && node->sequence_nr() == std::numeric_limits<uint64_t>::max();
  running.outer = std::exchange(under.node, &running);
  // A node inside another was numbered by another thread.
  const bool has_number = node && !running.accumulates && running.outer == nullptr;
  const auto number = has_number ? std::optional(static_cast<int64_t>(node->sequence_nr())) : std::nullopt;
  const bool is_opaque = node && !running.accumulates &&
                         std::string_view(running_node()).find("generated") == std::string_view::npos;
  for_each_pager(watched_devices, [&](int device, Pager& pager) {
    pager.begin_node(number, is_opaque, stream_on(device), running.holds[device]);
    if (running.accumulates) claim_gradients(pager, operands_on(device, function.inputs()));
  });
}

// Returns the devices whose pagers hold its operands.
uint64_t begin_operator(const at::RecordFunction& function, const Schema schema, Running& running) {
  using Sort = Running::Sort;
  Running* const outermost = under.op;
  running.sort = outermost != nullptr                  ? Sort::kNested
                 : schema.sort == Schema::Sort::kScope ? Sort::kScope
                                                       : Sort::kOutermost;
  running.phase = outermost != nullptr ? outermost->phase : phase_of(function.inputs());
  running.makes_results = schema.makes_results;
  running.is_foreign = schema.is_foreign;
  if (running.is_foreign) ++under.foreign_operators;
  if (running.sort == Sort::kOutermost) under.op = &running;
  if (running.sort == Sort::kScope) running.outer = std::exchange(under.scope, &running);
  uint64_t told = 0;
  for_each_pager(watched_devices, [&](int device, Pager& pager) {
    std::vector<Operand> inputs = operands_on(device, function.inputs(), schema);
    const Operator op{stream_on(device), running.phase, static_cast<int64_t>(at::sequence_number::peek()),
                      outermost != nullptr};
    // What an inner operator has touched is held until the outermost ends, which may have its address.
    if ((outermost != nullptr && inputs.empty()) ||
        pager.begin_operator(op, inputs, (outermost != nullptr ? *outermost : running).holds[device])) {
      told |= bit_of(device);
    }
    std::erase_if(inputs, [](const Operand& each) { return each.access != Operand::Access::kWrite; });
    if (is_accumulating()) claim_gradients(pager, inputs);
  });
  return told;
}

std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& function) {
  auto running = std::make_unique<Running>();
  succeeds([&] {
    running->is_compiled = std::string_view(function.name()).starts_with("CompiledFunction");
    if (function.scope() == at::RecordScope::BACKWARD_FUNCTION) return begin_node(function, *running);
    const Schema& schema = schema_of(function);
    const bool is_bare_scope = schema.sort == Schema::Sort::kScope && function.inputs().empty();
    if (is_bare_scope && !LOWTIDE_HAS_WRITE_HOOK && unseen::is_fused_kernel(function.name())) return;
    const bool takes_nothing = schema.sort == Schema::Sort::kView || is_bare_scope;
    unseen::of_thread.told = takes_nothing ? UINT64_MAX : begin_operator(function, schema, *running);
  });
  return running;
}

void note_outputs(const at::RecordFunction& function, const Running& running) {
  const bool is_view = running.sort == Running::Sort::kView;
  // PyTorch's kernels make many views, and keep none.
  if (is_view && under.op != nullptr && under.foreign_operators == 0) return;
  const Operator op{.phase = running.phase};
  for_each_pager(watched_devices, [&](int device, Pager& pager) {
    std::vector<Operand> outputs = operands_on(device, function.outputs());
    if (under.foreign_operators != 0) {
      for (Operand& each : outputs) each.access = Operand::Access::kTake;
    }
    const bool are_made = under.op != nullptr && running.makes_results;
    if (!outputs.empty()) pager.note_outputs(op, outputs, are_made ? &under.op->holds[device] : nullptr);
    if (are_made && is_accumulating()) claim_gradients(pager, outputs);
  });
}

// Greenlets share a thread, and end in any order.
void unlink(Running*& innermost, const Running& ended) {
  Running** link = &innermost;
  while (*link != nullptr && *link != &ended) link = &(*link)->outer;
  if (*link != nullptr) *link = ended.outer;
}

void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& running = static_cast<Running&>(*context);
  if (running.sort != Running::Sort::kNode && running.sort != Running::Sort::kScope)
    succeeds([&] { note_outputs(function, running); });
  if (running.is_foreign) --under.foreign_operators;
  if (under.op == &running) under.op = nullptr;
  unlink(under.scope, running);
  unlink(under.node, running);
  for (auto& [device, holds] : running.holds) {
    if (Pager* pager = holds.empty() ? nullptr : paging::pager_of(device)) pager->end_holds(holds);
  }
}

// A hook may outlast the watch, and an unseen operator would then pass for code that keeps the address.
void on_write(c10::StorageImpl* storage) {
  if (is_watched(*storage) && !unseen::is_in_a_stretch()) on_address_taken(*storage, nullptr);
}

std::atomic<uint64_t> devices_with_graphs{0};

class PagedProgram final : public Program {
 public:
  std::unique_ptr<Storage> storage_of(const void* tensor) override {
    return weak_storage_of(*static_cast<const c10::TensorImpl*>(tensor), on_write);
  }

  bool is_in_extension() const override { return has_extension_on_stack(); }

  bool has_graph_elsewhere(int device) const override { return (devices_with_graphs & ~bit_of(device)) != 0; }

  StreamLife life_of(int device, StreamHandle stream) const override {
    const auto current = c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device));
    if (current.stream() != stream) return StreamLife::kUnknown;
    const bool is_external = stream != nullptr && current.id() == reinterpret_cast<c10::StreamId>(stream);
    return is_external ? StreamLife::kCurrent : StreamLife::kLasting;
  }

  void set_watched(int device, bool is_watched) noexcept override {
    const std::lock_guard lock(mutex_);
    const uint64_t bit = bit_of(device);
    paged_devices |= bit;
    const uint64_t devices = is_watched ? watched_devices |= bit : watched_devices &= ~bit;
    succeeds([&] {
      if (callback_ == at::INVALID_CALLBACK_HANDLE) {
        callback_ = at::addGlobalCallback(
            at::RecordFunctionCallback(on_begin, on_end)
                .needsInputs(true)
                .needsOutputs(true)
                .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
        at::addGlobalCallback(
            at::RecordFunctionCallback(unseen::on_begin, unseen::on_end).scopes({at::RecordScope::FUNCTION}));
      }
      devices != 0 ? at::reenableCallback(callback_) : at::disableCallback(callback_);
    });
  }

 private:
  std::mutex mutex_;
  at::CallbackHandle callback_ = at::INVALID_CALLBACK_HANDLE;
};

}  // namespace

void note_graphs(const Device& device, int index) {
  static auto& mutex = *new std::mutex;
  if (paged_devices == 0) return;
  const std::lock_guard lock(mutex);
  device.has_graphs() ? devices_with_graphs |= bit_of(index) : devices_with_graphs &= ~bit_of(index);
}

bool is_watched(const c10::StorageImpl& storage) {
  return (watched_devices & bit_of(static_cast<unsigned char>(storage.device().index()))) != 0;
}

void on_address_taken(c10::StorageImpl& storage, const c10::TensorImpl* tensor) {
  const int device = static_cast<unsigned char>(storage.device().index());
  Pager* const pager = paging::pager_of(device);
  if (pager == nullptr) return;
  succeeds([&] {
    Running* const function = under.scope != nullptr ? under.scope : under.node;
    Running* const launcher = under.op != nullptr                            ? under.op
                              : function != nullptr && function->is_compiled ? function
                                                                             : nullptr;
    // An optimizer may put it in a table, and use that for any number of steps.
    // But what cannot be fetched now would be in host memory for good.
    if (launcher == nullptr && current_label().phase == Phase::kOptimizer &&
        !(pager->is_on_host(whereabouts_of(storage)) && has_extension_on_stack())) {
      return expose(storage);
    }
    pager->on_address_taken({tensor, whereabouts_of(storage)}, stream_on(device),
                            launcher != nullptr ? &launcher->holds[device] : nullptr);
  });
}

void expose(c10::StorageImpl& storage) {
  const int device = static_cast<unsigned char>(storage.device().index());
  Pager* const pager = paging::pager_of(device);
  if (pager == nullptr) return;
  succeeds([&] { pager->expose(whereabouts_of(storage), stream_on(device)); });
}

void before_free(c10::StorageImpl& storage) {
  Pager* const pager = paging::pager_of(static_cast<unsigned char>(storage.device().index()));
  if (pager != nullptr) pager->before_free(whereabouts_of(storage));
}

void let_go_of_views(c10::StorageImpl& storage) {
  const Pager* const pager = paging::pager_of(static_cast<unsigned char>(storage.device().index()));
  // Without them, nothing would show that the program holds an activation.
  if (pager != nullptr && pager->is_activation(whereabouts_of(storage))) expose(storage);
}

Program& paged_program() {
  static auto* const program = new PagedProgram;
  return *program;
}

}  // namespace lowtide::adapter
