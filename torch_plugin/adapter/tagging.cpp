#include "adapter/tagging.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "adapter/forward_log.h"
#include "adapter/torch_versions.h"
#include "adapter/workspaces.h"
#include "base/failures.h"
#include LOWTIDE_AUTOGRAD_NODE_HEADER

namespace lowtide::adapter {
namespace {

using label_stack::Inside;

std::atomic<bool> tagging{false};
std::atomic<bool> backward_has_run{false};

ForwardLogs& forward_logs() {
  static auto* const logs = new ForwardLogs;
  return *logs;
}

[[gnu::noinline]] ForwardLog* start_own_log() {
  thread_local const auto log = forward_logs().add(at::RecordFunction::currentThreadId());
  return log.get();
}

// It lives until this thread asks for another.
[[gnu::noinline]] const ForwardLog* hold_log_of(uint64_t thread) {
  thread_local std::shared_ptr<const ForwardLog> held;
  return (held = forward_logs().find(thread)).get();
}

const Label& backward_label(const torch::autograd::Node& node) {
  struct Last {
    uint64_t thread = 0;
    const ForwardLog* log = nullptr;
    uint64_t node = 0;
    uint64_t place = 0;
    Label label{.phase = Phase::kBackward};
  };
  constinit thread_local Last own;
  Last& last = own;
  // AccumulateGrad has no number of its own. It runs straight after the node that made its gradient.
  const bool accumulates = node.sequence_nr() == std::numeric_limits<uint64_t>::max();
  if (!accumulates && (node.thread_id() != last.thread || node.sequence_nr() != last.node)) {
    if (node.thread_id() != last.thread || last.log == nullptr) last.log = hold_log_of(node.thread_id());
    last.thread = node.thread_id();
    last.node = node.sequence_nr();
    const Label forward = last.log != nullptr ? last.log->label_of(last.node, last.place) : Label{};
    last.label.owner = forward.owner;
    last.label.may_grow = forward.may_grow;
    backward_has_run.store(true, std::memory_order_relaxed);
  }
  return last.label;
}

// An optimizer gets its closure untouched, so that is known only by what it does: it has gradients on.
bool is_in_closure() {
  return label_stack::is_inside(Inside::kOptimizerWithClosure) &&
         (c10::GradMode::is_enabled() || running_node() != nullptr);
}

[[gnu::noinline]] Label label_in_optimizer(Label inside) {
  if (!is_in_closure()) return inside;
  inside.phase = Phase::kOther;
  const auto node = torch::autograd::get_current_node();
  return node ? backward_label(*node) : inside;
}

[[gnu::noinline, gnu::flatten]] Label label_outside_forward() {
  if (label_stack::innermost.phase == Phase::kOptimizer) return label_in_optimizer(label_stack::current());
  const auto node = torch::autograd::get_current_node();
  return node ? backward_label(*node) : label_stack::innermost;
}

[[gnu::noinline]] Label label_with_origin(const void* caller) {
  if (is_in_cublas_set_up(caller))
    return {.owner = OwnerId::kCublas, .may_grow = true, .kind = Kind::kWorkspaces};
  Label label = current_label();
  if (accounts::SiteReader* reader = accounts::site_reader)
    succeeds([&] { label.site = reader->read(running_node()); });
  return label;
}

}  // namespace

// The usual paths of these two change no field, or the compiler would take the label apart bit by bit.
Label current_label() {
  if (!tagging.load(std::memory_order_relaxed)) return {};
  // What runs inside a backward pass, a recomputed module or an optimizer in a hook, owns its own memory.
  const Label& inside = label_stack::innermost;
  return inside.phase == Phase::kForward ? inside : label_outside_forward();
}

Label label_for(size_t bytes, const void* caller) {
  if (is_in_cublas_set_up(caller) || bytes >= accounts::least_sited.load(std::memory_order_relaxed))
      [[unlikely]] {
    return label_with_origin(caller);
  }
  return current_label();
}

void set_tagging(bool on) { tagging = on; }

void log_label() noexcept {
  // Without the log, a backward pass merely has no owner.
  succeeds([] {
    constinit thread_local ForwardLog* own = nullptr;
    ForwardLog*& log = own;
    if (log == nullptr) log = start_own_log();
    log->note(at::sequence_number::peek(), label_stack::current());
  });
}

const char* running_node() {
  const auto running = torch::autograd::get_current_node();
  if (!running) return nullptr;
  const torch::autograd::Node& node = *running;
  return typeid(node).name();
}

bool backward_has_run_since_asked() { return backward_has_run.exchange(false); }

}  // namespace lowtide::adapter
