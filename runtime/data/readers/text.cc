// Text files as characters.
#include "runtime/data/readers/text.h"

#include <freshet/data.h>

#include <algorithm>

#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"

namespace freshet {

using namespace internal;

namespace {

constexpr char32_t kByteOrderMark = 0xfeff;

/// Takes one character from the front of `bytes`.
char32_t take_utf16(std::string_view& bytes, bool big_endian) {
  const auto take_unit = [&]() -> char32_t {
    if (bytes.size() < 2) return kNoCharacter;
    const char32_t high = static_cast<unsigned char>(bytes[big_endian ? 0 : 1]);
    const char32_t low = static_cast<unsigned char>(bytes[big_endian ? 1 : 0]);
    bytes.remove_prefix(2);
    return (high << 8U) | low;
  };
  const char32_t first = take_unit();
  if (first < 0xd800 || first >= 0xdc00) return first;
  const char32_t second = take_unit();
  return second >= 0xdc00 && second < 0xe000
             ? 0x10000 + ((first - 0xd800) << 10U) + (second - 0xdc00)
             : kNoCharacter;
}

void append(std::u32string& text, char32_t c) { text.push_back(c); }

void append(std::string& bytes, char32_t c) { append_utf8(bytes, c); }

template <class Text>
Text text_in(const std::string& path) {
  const std::string contents = InputFile(path).read_rest();
  const bool big_endian = contents.starts_with("\xfe\xff");
  const bool wide = big_endian || contents.starts_with("\xff\xfe");
  const auto is_plain = [](char c) { return static_cast<signed char>(c) > 0 && c != '\r'; };
  Text text;
  text.reserve(wide ? contents.size() / 2 : contents.size());
  char32_t previous = 0;
  for (std::string_view bytes = contents; !bytes.empty();) {
    if (!wide && previous != U'\r' && is_plain(bytes[0])) {
      const auto* const end = std::ranges::find_if_not(bytes, is_plain);
      text.append(bytes.begin(), end);
      bytes = {end, bytes.end()};
      continue;
    }
    const char32_t c = wide ? take_utf16(bytes, big_endian) : take_utf8(bytes);
    if (c == 0 || !is_character(c)) {
      const auto line = std::ranges::count(text, '\n') + 1;
      require(c != 0,
              "line {} has a NUL, so it is not text, or it is UTF-16 without a byte-order mark",
              line);
      fail(
          "line {} is not valid {}; if it is in another encoding, convert it, as with "
          "`iconv -f WINDOWS-1252 -t UTF-8`",
          line, wide ? "UTF-16" : "UTF-8");
    }
    const bool skip = (c == U'\n' && previous == U'\r') || (c == kByteOrderMark && text.empty());
    if (!skip) append(text, c == U'\r' ? U'\n' : c);
    previous = c;
  }
  return text;
}

}  // namespace

std::string internal::read_utf8(const std::string& path) { return text_in<std::string>(path); }

std::u32string data::read_text(const std::string& path) {
  return reading(path, [&] { return text_in<std::u32string>(path); });
}

std::u32string data::from_utf8(std::string_view text) {
  std::u32string characters;
  for (std::string_view rest = text; !rest.empty();) characters += take_utf8(rest);
  if (characters.find(kNoCharacter) != std::u32string::npos)
    internal::fail("\"{}\" is not valid UTF-8", excerpt(text));
  return characters;
}

std::string data::to_utf8(std::u32string_view text) {
  std::string bytes;
  for (const char32_t c : text) {
    if (!is_character(c)) internal::fail("{} is not a Unicode character", internal::hex(c));
    append(bytes, c);
  }
  return bytes;
}

}  // namespace freshet
