// Lets Python help an allocation that is about to fail.
#include <thread>

#include "bindings/sites.h"
#include "bindings/unnoticed.h"
#include "process/advice_threads.h"

namespace lowtide::bindings {
namespace {

py::object card_of(const CardUsage& it) {
  return make("Card", "total"_a = it.total, "allowed"_a = it.allowed, "usable"_a = it.usable(),
              "outside"_a = it.outside(), "live"_a = it.live, "idle"_a = it.idle,
              "stranded"_a = it.stranded(), "in_pools"_a = it.free_in_pools);
}

py::object failure_of(const Failure& it, const Lines& lines) {
  constexpr std::array kSpillRefusals{"off", "capture", "pool", "handles", "search", "size", "host"};
  const Refusal& refusal = it.refusal;
  const size_t before = accounts::source(it.device).with_tracker(
      [&](Tracker& tracker) { return tracker.ledger().largest_before(it.label); });
  return make("Failure", "largest_before"_a = before, "device"_a = it.device,
              "requested"_a = refusal.requested, "by_pool"_a = refusal.reason == Reason::kSubAllocator,
              "spill_refusal"_a = kSpillRefusals.at(static_cast<size_t>(refusal.to_spilling)),
              "owner"_a = text_of(it.label.owner), "phase"_a = name_of(it.label.phase),
              "stack"_a = to_python(lines), "card"_a = card_of(refusal.card),
              "tally"_a = to_python(it.accounts.tally), "current"_a = to_python(it.accounts.pass));
}

class PythonAdvisor final : public Advisor {
 public:
  static PythonAdvisor& instance() {
    static auto* const python = new PythonAdvisor;
    return *python;
  }

  void start(const py::object& collect, const py::object& explain, const py::object& on_spill) {
    on_spill_ = on_spill;
    collect_ = collect;
    explain_ = explain;
    advisor = this;
    pthread_atfork(nullptr, nullptr, [] { owed_the_gil_ = 0; });
  }

  // No thread may take the GIL once Python has begun to shut down.
  void stop() {
    advisor = nullptr;
    const auto deadline = std::chrono::steady_clock::now() + advice_threads::kPatience;
    while ((!advice_threads::have_ended() || owed_the_gil_ > 0) &&
           std::chrono::steady_clock::now() < deadline) {
      const py::gil_scoped_release released;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  bool collect_garbage(const Failure& failure) noexcept override {
    // Where even an empty card would not do, a program that probes for a size should not pay for a look.
    const Refusal& refusal = failure.refusal;
    return refusal.reason != Reason::kSubAllocator && refusal.requested <= refusal.card.usable() &&
           ask<bool>(collect_, failure);
  }
  std::string explain(const Failure& failure) noexcept override {
    return ask<std::string>(explain_, failure);
  }

  // The main thread runs it, at its next instruction.
  void on_spill() noexcept override {
    const auto run = [](void* /*unused*/) {
      instance().is_spill_pending_ = false;
      return py::reinterpret_steal<py::object>(PyObject_CallNoArgs(instance().on_spill_.ptr())) ? 0 : -1;
    };
    if (!is_spill_pending_.exchange(true) && Py_AddPendingCall(run, nullptr) != 0) is_spill_pending_ = false;
  }

 private:
  template <class Answer>
  static Answer ask(const py::object& function, const Failure& failure) noexcept {
    Answer answer{};
    succeeds([&] {
      const auto result = std::make_shared<Answer>();  // The thread may outlast the wait.
      const auto done = advice_threads::start(failure, [=, &function, lines = own_lines(failure.node)] {
        const py::gil_scoped_acquire held;
        unnoticed::without_collections([&] {
          succeeds([&] { *result = function(failure_of(failure, lines)).template cast<Answer>(); });
        });
      });
      if (!done.valid()) return;
      std::optional<py::gil_scoped_release> released;
      if (PyGILState_Check() != 0) ++owed_the_gil_, released.emplace();
      const bool is_ready = advice_threads::wait(done);
      if (released) released.reset(), --owed_the_gil_;
      if (is_ready) answer = *result;
    });
    return answer;
  }

  static inline int owed_the_gil_ = 0;  // failing threads that gave it up to wait. The GIL guards it.
  py::object collect_;
  py::object explain_;
  py::object on_spill_;
  std::atomic<bool> is_spill_pending_{false};
};

}  // namespace

void bind_failures(py::module_& module) {
  module.def("card", [](int device) { return card_of(accounts::source(device).usage()); });
  module.def("start_advising",
             [](const py::object& collect, const py::object& explain, const py::object& on_spill) {
               PythonAdvisor::instance().start(collect, explain, on_spill);
             });
  module.def("stop_advising", [] { PythonAdvisor::instance().stop(); });
}

}  // namespace lowtide::bindings
