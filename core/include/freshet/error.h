// The exception that Freshet throws, and the caller's position that its messages quote.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace freshet {

/// Every failure, while building a graph or while running it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// `text`, safe to print: control characters, and bytes that are not UTF-8, become `\x1b` and the
/// like. The library's messages and tables already show names this way.
std::string escaped(std::string_view text);

// The library's own calls pass no file, so a node made deep inside a layer names the user's line.
#ifdef FRESHET_BUILDING_LIBRARY
#define FRESHET_CALLER_FILE nullptr
#else
#define FRESHET_CALLER_FILE __builtin_FILE()
#endif

/// A defaulted last parameter that notes the caller's file and line for the nodes built next.
struct Site {
  Site(const char* file = FRESHET_CALLER_FILE, int line = __builtin_LINE());

  /// Whether the caller is not the library.
  bool is_users;
};
#undef FRESHET_CALLER_FILE

}  // namespace freshet
