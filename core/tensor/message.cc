// Formatting of error messages.
#include "core/tensor/message.h"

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

std::string_view current_exception_text() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "it threw something that is not a std::exception";
  }
}

bool is_out_of_memory(const Error& error) {
  return std::string_view(error.what()).find("out of memory") != std::string_view::npos;
}

void warn(std::string_view text) {
  std::fprintf(stderr, "freshet: warning: %s\n", escaped(text).c_str());
}

}  // namespace freshet::internal
