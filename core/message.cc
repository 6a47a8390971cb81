// Formatting of error messages.
#include "core/message.h"

#include <fmt/args.h>
#include <fmt/format.h>

#include <cstdio>

namespace freshet::internal {

std::string text_of(std::int64_t number) { return std::to_string(number); }
std::string text_of(std::uint64_t number) { return std::to_string(number); }
std::string text_of(double number) { return fmt::format("{}", number); }

std::string hex(std::uint64_t number) { return fmt::format("{:#04x}", number); }

std::string format_texts(std::string_view pattern, std::initializer_list<std::string> texts) {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& text : texts) arguments.push_back(std::string_view(text));
  return fmt::vformat(pattern, arguments);
}

void warn(const std::string& text) { std::fprintf(stderr, "freshet: warning: %s\n", text.c_str()); }

}  // namespace freshet::internal
