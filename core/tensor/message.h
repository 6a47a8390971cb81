// Formatting of error messages. The work is out of line, which keeps every caller quick to compile.
#pragma once

#include <freshet/error.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace freshet::internal {

std::string text_of(std::int64_t number);
std::string text_of(std::uint64_t number);
std::string text_of(double number);
/// "0x0a".
std::string hex(std::uint64_t number);

template <class T>
std::string printable(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return text_of(static_cast<double>(value));
  } else if constexpr (std::is_integral_v<T>) {
    static_assert(!std::is_same_v<T, char> && !std::is_same_v<T, bool>);
    return text_of(std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>{value});
  } else if constexpr (requires { to_string(value); }) {
    return std::string(to_string(value));
  } else {
    return std::string(value);
  }
}

std::string format_texts(std::string_view pattern, std::initializer_list<std::string> texts);

/// `pattern` with each {} replaced by a number, a text, or whatever has a `to_string`.
template <class... Args>
[[gnu::cold, gnu::noinline]] std::string message(std::string_view pattern, const Args&... args) {
  return format_texts(pattern, {printable(args)...});
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view pattern, const Args&... args) {
  throw Error(escaped(message(pattern, args...)));
}

template <class... Args>
void require(bool condition, std::string_view pattern, const Args&... args) {
  if (!condition) fail(pattern, args...);
}

/// What the exception that is being handled says, whatever its type.
std::string_view current_exception_text();
bool is_out_of_memory(const Error& error);

/// The only thing that the library prints unasked.
void warn(std::string_view text);

}  // namespace freshet::internal
