#pragma once

#include <map>
#include <memory_resource>

#include "base/units.h"

namespace lowtide {

// A value for every address, kept as spans. It reuses its nodes, so steady use takes nothing from the heap.
template <class Value>
class AddressMap {
 public:
  explicit AddressMap(Value everywhere) { values_.emplace(Address::kNull, everywhere); }

  void assign(Span span, Value value) {
    auto end = values_.lower_bound(span.end());
    if (end == values_.end() || end->first != span.end())
      end = values_.emplace_hint(end, span.end(), std::prev(end)->second);
    auto inside = std::prev(end);
    while (inside->first > span.begin) inside = std::prev(values_.erase(inside));
    values_.insert_or_assign(end, span.begin, value);
  }

  // Visits the pieces of a span in order, each with its value.
  template <class Visit>
  void for_each(Span span, const Visit& visit) const {
    auto entry = std::prev(values_.upper_bound(span.begin));
    for (Address begin = span.begin; begin < span.end();) {
      const Value& value = entry->second;
      const Address end = ++entry != values_.end() ? std::min(entry->first, span.end()) : span.end();
      visit(between(begin, end), value);
      begin = end;
    }
  }

 private:
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::map<Address, Value> values_{&nodes_};  // each holds until the next
};

}  // namespace lowtide
