// How the functions that Python calls through ctypes answer: with a JSON object, which is valid until the
// thread's next call and has "error" if something went wrong. No exception leaves them.
#pragma once

#include <exception>

#include "bindings/json.h"

namespace lowtide {

template <class Fill>
const char* answer(const Fill& fill) noexcept {
  thread_local std::string text;
  try {
    JsonObject object;
    try {
      fill(object);
    } catch (const std::exception& error) {
      object.add("error", error.what());
    }
    text = object.text();
    return text.c_str();
  } catch (const std::exception&) {
    return R"({"error":"the host is out of memory"})";
  }
}

}  // namespace lowtide
