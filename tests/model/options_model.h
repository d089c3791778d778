#pragma once

#include <algorithm>

#include "base/log.h"
#include "policy/options.h"

namespace lowtide::testing {

// Whatever the text, the options are within their ranges, and an error is one short line of plain text.
inline void check_options(std::string_view text) {
  const auto [options, error] = parse_options({}, text);
  for (const Quantity quantity :
       {options.limit.value_or(Quantity{}), options.headroom.value_or(Quantity{})}) {
    LOWTIDE_CHECK(quantity.share >= 0 && quantity.share <= 1);
    LOWTIDE_CHECK_OP(quantity.bytes, <=, size_t{1} << 60);
  }
  LOWTIDE_CHECK(options.release_after.value_or(1) >= 0.01 && options.release_after.value_or(1) < 1e9);
  LOWTIDE_CHECK_OP(error.size(), <, 1000);
  LOWTIDE_CHECK(
      std::none_of(error.begin(), error.end(), [](unsigned char c) { return c < ' ' || c == 0x7f; }));
  // Keywords mean what the variable does.
  const ParsedOptions from_code = parse_options(split_settings(text), "");
  LOWTIDE_CHECK(from_code.options == options && from_code.error.empty() == error.empty());
}

}  // namespace lowtide::testing
