#include "streams/fences.h"

#include <utility>

namespace lowtide {

std::optional<Epoch> Fences::take() noexcept {
  if (captures_.any_open() || overdue_ > safe_) return std::nullopt;
  std::optional<Epoch> fence;
  succeeds([&] {
    // Another library's capture shows here, unless its stream is non-blocking.
    if (driver::is_capturing(nullptr)) return;
    const auto record = [&](driver::Event event) { driver::record_on_context(event, gpu_); };
    in_flight_.push_back({now_, events_.record(record)});
    fence = std::exchange(now_, next(now_));
  });
  return fence;
}

void Fences::poll() {
  while (in_flight() && has_passed(in_flight_.front().epoch)) {
  }
}

// It asks about that fence alone, since each covers those before it.
bool Fences::has_passed(Epoch fence) {
  const auto found =
      std::find_if(in_flight_.begin(), in_flight_.end(), [&](Fence each) { return each.epoch == fence; });
  if (found != in_flight_.end() && !captures_.any_open() && driver::has_finished(found->event)) pass(fence);
  return safe_ >= fence;
}

// The fence may cover a posted receive that ends only after this host's next send. So the host polls, with a
// deadline, and no stream is ever made to wait on it.
Fences::Seconds Fences::wait(Mutex& mutex, Epoch fence) {
  const Seconds deadline = first_deadline_ / (1 + timeouts_);
  for (const auto start = std::chrono::steady_clock::now(); !has_passed(fence) && !captures_.any_open();) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > deadline) {
      overdue_ = std::max(overdue_, fence);
      ++timeouts_;
      return deadline;
    }
    unlocked(mutex,
             [&] { waited < 4 * kNap ? std::this_thread::yield() : std::this_thread::sleep_for(kNap); });
  }
  return {};
}

Epoch Fences::synchronize(Mutex& mutex, std::set<driver::Gpu*> others) {
  const Epoch ended = std::exchange(now_, next(now_));
  others.insert(&gpu_);
  captures_.block_in(mutex, [&] {
    for (driver::Gpu* gpu : others) gpu->synchronize();
  });
  pass(ended);
  return ended;
}

void Fences::pass(Epoch epoch) {
  for (; in_flight() && in_flight_.front().epoch <= epoch; in_flight_.pop_front())
    events_.give_back(in_flight_.front().event);
  safe_ = std::max(safe_, epoch);
}

}  // namespace lowtide
