// Formatting of error messages.
#pragma once

#include <fmt/core.h>
#include <freshet/error.h>

#include <string>
#include <string_view>
#include <type_traits>

#if FMT_VERSION >= 110000
#include <fmt/format.h>  // where fmt 11 moved vformat; it is heavy, so older ones do without
#endif

namespace freshet::internal {

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (!std::is_arithmetic_v<T> && requires { to_string(value); }) {
    return to_string(value);
  } else {
    return value;
  }
}

/// `fmt::format`, which also takes whatever has a `to_string`.
template <class... Args>
std::string message(std::string_view pattern, const Args&... args) {
  return [&](const auto&... plain) {
    return fmt::vformat(pattern, fmt::make_format_args(plain...));
  }(printable(args)...);
}

template <class... Args>
[[noreturn]] void fail(std::string_view pattern, const Args&... args) {
  throw Error(message(pattern, args...));
}

template <class... Args>
void require(bool condition, std::string_view pattern, const Args&... args) {
  if (!condition) fail(pattern, args...);
}

}  // namespace freshet::internal
