#include "process/paging.h"

#include "process/accounts.h"

namespace lowtide::paging {
namespace {

std::atomic<Program*> the_program{nullptr};
std::array<std::atomic<Pager*>, accounts::kMaxDevices> pagers;
std::atomic<int> pager_limit{0};  // above every ordinal that has one

template <class Tell>
void tell_pagers(const Tell& tell) noexcept {
  for (int ordinal = 0; ordinal < pager_limit; ++ordinal) {
    if (Pager* pager = pagers[ordinal]) succeeds([&] { tell(*pager); });
  }
}

}  // namespace

void set_program(Program& program) { the_program = &program; }

// One thread at a time starts them.
void start(Device& device) {
  if (the_program == nullptr) return;
  device.page_for(*the_program);
  pagers.at(device.gpu().ordinal()) = device.pager();
  pager_limit = std::max(pager_limit.load(), device.gpu().ordinal() + 1);
  the_program.load()->set_watched(device.gpu().ordinal(), false);
}

void forget_devices() { pager_limit = 0; }

Pager* pager_of(int device) { return device >= 0 && device < pager_limit ? pagers[device].load() : nullptr; }

std::shared_ptr<void> begin_unseen_stretch() {
  if (pager_limit == 0) return nullptr;
  // It is counted first, so a watch that begins at any time either refuses it or waits for it.
  ++Pager::unseen_stretches;
  std::shared_ptr<void> stretch(&Pager::unseen_stretches, [](std::atomic<size_t>* count) { --*count; });
  tell_pagers([&](const Pager& pager) {
    if (!pager.has_room_for_a_stretch()) stretch.reset();
  });
  return stretch;
}

void begin_pass(const Conditions& conditions) noexcept {
  tell_pagers([&](Pager& pager) {
    pager.begin_pass(static_cast<uint64_t>(conditions.model), conditions.shape.elements(),
                     conditions.has_gradients);
  });
}

void on_step() noexcept {
  tell_pagers([](Pager& pager) { pager.on_step(); });
}

void claim(const TensorFacts& tensor, Role role) noexcept {
  if (Pager* pager = pager_of(tensor.device))
    succeeds([&] { pager->claim({tensor.tensor, tensor.block}, role, tensor.requires_gradient); });
}

}  // namespace lowtide::paging
