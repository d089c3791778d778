#include "meter.h"

#include <cinttypes>
#include <cstdio>

#include "symbols.h"

namespace lowtide::sim {
namespace {

std::atomic<CallSite*> first_site{nullptr};

CallSite::Kind kind_of(std::string_view name) {
  if (name.starts_with("cuGetError")) return CallSite::Kind::kErrorText;
  return name.starts_with("cuda") ? CallSite::Kind::kRuntime : CallSite::Kind::kDriver;
}

}  // namespace

CallSite::CallSite(std::string_view symbol) : name_(unversioned(symbol)), kind_(kind_of(symbol)) {
  while (!first_site.compare_exchange_weak(next_, this)) {
  }
}

size_t CallSite::total(const char* name) {
  size_t sum = 0;
  for (CallSite* site = first_site; site != nullptr; site = site->next_) {
    if (name != nullptr ? site->name_ == unversioned(name) : site->kind_ == Kind::kDriver)
      sum += site->calls_;
  }
  return sum;
}

void CallSite::zero_all() {
  for (CallSite* site = first_site; site != nullptr; site = site->next_) site->calls_ = 0;
}

void Hazards::report(std::string_view what) {
  ++count_;
  last_.assign(call_).append(": ").append(what);
}

void Hazards::report(std::string_view what, Range range) {
  report(what);
  char where[64];
  std::snprintf(where, sizeof where, " (%zu bytes at 0x%" PRIxPTR ")", range.size, range.begin);
  last_.append(where);
}

void Hazards::refuse(CUresult code, std::string_view what) {
  report(what);
  throw Refusal{code};
}

}  // namespace lowtide::sim
