// UTF-8, through utf8proc.
#include "core/tensor/utf8.h"

#include <fmt/format.h>
#include <freshet/error.h>
#include <utf8proc.h>

#include <array>
#include <cstdlib>
#include <memory>

namespace freshet {
namespace internal {
namespace {

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

std::string mapped(std::string_view text, int options) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(bytes_of(text), std::ssize(text), &result,
                   static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, decltype(&std::free)> owner(result, &std::free);
  if (size == UTF8PROC_ERROR_NOMEM) throw std::bad_alloc();
  return size < 0 ? std::string(text) : std::string(result, result + size);
}

/// Those that a terminal acts on, or that reorder the text around them.
bool is_control(char32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

char32_t take_utf8(std::string_view& bytes) {
  utf8proc_int32_t c = 0;
  const utf8proc_ssize_t length = utf8proc_iterate(bytes_of(bytes), std::ssize(bytes), &c);
  bytes.remove_prefix(length > 0 ? length : 1);
  return length > 0 ? c : kNoCharacter;
}

void append_utf8(std::string& bytes, char32_t c) {
  std::array<utf8proc_uint8_t, 4> own{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), own.data());
  bytes.append(own.data(), own.data() + length);
}

std::string valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const char32_t c = take_utf8(text);
    append_utf8(valid, c != kNoCharacter ? c : U'\ufffd');
  }
  return valid;
}

std::string composed(std::string_view text) { return mapped(text, 0); }

bool has_letter(std::string_view text) {
  while (!text.empty()) {
    if (*utf8proc_category_string(static_cast<utf8proc_int32_t>(take_utf8(text))) == 'L')
      return true;
  }
  return false;
}

std::string folded(std::string_view text) {
  return mapped(text, UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
}

}  // namespace internal

std::string escaped(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::string_view before = text;
    const char32_t c = internal::take_utf8(text);
    const bool is_plain = c != internal::kNoCharacter && !internal::is_control(c);
    for (const char byte : before.substr(0, before.size() - text.size()))
      shown += is_plain ? std::string(1, byte) : fmt::format("\\x{:02x}", byte & 0xff);
  }
  return shown;
}

}  // namespace freshet
