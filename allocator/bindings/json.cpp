#include "bindings/json.h"

namespace lowtide {
namespace {

std::string string_literal(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string literal = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || letter == '"' || letter == '\\') {
      literal.append("\\u00").append({kHex[code / 16], kHex[code % 16]});
    } else {
      literal += letter;
    }
  }
  return literal + '"';
}

}  // namespace

JsonObject& JsonObject::add(std::string_view key, std::string_view text) {
  return add_raw(key, string_literal(text));
}

JsonObject& JsonObject::add(std::string_view key, const std::vector<JsonObject>& objects) {
  std::string items;
  for (const JsonObject& object : objects) items.append(items.empty() ? "" : ",").append(object.text());
  return add_raw(key, "[" + items + "]");
}

JsonObject& JsonObject::add(std::string_view key, const std::vector<uint64_t>& numbers) {
  std::string items;
  for (const uint64_t number : numbers) items.append(items.empty() ? "" : ",").append(std::to_string(number));
  return add_raw(key, "[" + items + "]");
}

JsonObject& JsonObject::add_raw(std::string_view key, std::string_view json) {
  members_.append(members_.empty() ? "" : ",").append(string_literal(key)).append(":").append(json);
  return *this;
}

}  // namespace lowtide
