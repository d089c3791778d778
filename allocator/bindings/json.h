// Just enough JSON to answer Python. It only writes, which is too little to load a library into a job for.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

class JsonObject {
 public:
  JsonObject& add(std::string_view key, std::string_view text);
  JsonObject& add(std::string_view key, const std::vector<JsonObject>& objects);
  JsonObject& add(std::string_view key, const std::vector<uint64_t>& numbers);

  template <std::integral Number>
  JsonObject& add(std::string_view key, Number number) {
    if constexpr (std::same_as<Number, bool>) return add_raw(key, number ? "true" : "false");
    return add_raw(key, std::to_string(number));
  }

  std::string text() const { return "{" + members_ + "}"; }

 private:
  JsonObject& add_raw(std::string_view key, std::string_view json);

  std::string members_;
};

}  // namespace lowtide
