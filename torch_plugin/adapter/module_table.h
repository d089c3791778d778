#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/tag.h"

namespace lowtide::adapter {

// What the hooks need of each module that the Python package has named, by the module's address. Two lookups
// in a Python dict for every call would cost a percent of a step that is mostly module calls. Thread-safe.
class ModuleTable {
 public:
  struct Named {
    OwnerId owner;
    bool is_root;
  };

  void add(uintptr_t module, Named named) {
    const std::lock_guard lock(mutex_);
    modules_.insert_or_assign(module, named);
  }

  void remove(uintptr_t module) {
    const std::lock_guard lock(mutex_);
    modules_.erase(module);
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    modules_.clear();
  }

  std::optional<Named> find(uintptr_t module) const {
    const std::lock_guard lock(mutex_);
    const auto found = modules_.find(module);
    return found != modules_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<uintptr_t, Named> modules_;
};

}  // namespace lowtide::adapter
