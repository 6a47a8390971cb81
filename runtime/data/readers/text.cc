// Text files as characters.
#include "runtime/data/readers/text.h"

#include <freshet/data.h>
#include <iconv.h>

#include <algorithm>
#include <memory>

#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"

namespace freshet {

using namespace internal;

namespace {

/// `bytes` in another encoding, as far as they are valid. The rest stays in `bytes`.
template <class Text>
Text converted(std::string_view& bytes, const char* from, const char* to, std::size_t most) {
  const std::unique_ptr<void, decltype(&iconv_close)> converter(iconv_open(to, from), &iconv_close);
  Text text(most, 0);
  char* in = const_cast<char*>(bytes.data());
  char* out = reinterpret_cast<char*>(text.data());
  std::size_t left = bytes.size();
  std::size_t room = most * sizeof(text[0]);
  if (left > 0) iconv(converter.get(), &in, &left, &out, &room);
  bytes.remove_prefix(bytes.size() - left);
  text.resize(most - (room / sizeof(text[0])));
  return text;
}

}  // namespace

std::string internal::read_utf8(const std::string& path) {
  const std::string contents = InputFile(path).read_rest();
  std::string_view bytes = contents;
  const bool wide = bytes.starts_with("\xfe\xff") || bytes.starts_with("\xff\xfe");
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  const char* encoding = wide ? "UTF-16" : "UTF-8";
  auto text = converted<std::string>(bytes, encoding, "UTF-8", bytes.size() * (wide ? 2 : 1));
  // Every kind of line break becomes \n.
  auto end = text.begin();
  for (char previous = 0; const char c : text) {
    if (c != '\n' || previous != '\r') *end++ = c == '\r' ? '\n' : c;
    previous = c;
  }
  text.erase(end, text.end());
  const std::size_t nul = text.find('\0');
  if (nul == std::string::npos && bytes.empty()) return text;
  const auto line = std::ranges::count(std::string_view(text).substr(0, nul), '\n') + 1;
  require(nul == std::string::npos,
          "line {} has a NUL, so it is not text, or it is UTF-16 without a byte-order mark", line);
  fail(
      "line {} is not valid {}; if it is in another encoding, convert it, as with `iconv -f "
      "WINDOWS-1252 -t UTF-8`",
      line, encoding);
}

std::u32string data::read_text(const std::string& path) {
  return reading(path, [&] { return from_utf8(read_utf8(path)); });
}

std::u32string data::from_utf8(std::string_view text) {
  std::string_view rest = text;
  auto characters = converted<std::u32string>(rest, "UTF-8", "UTF-32LE", text.size());
  if (!rest.empty()) internal::fail("\"{}\" is not valid UTF-8", excerpt(text));
  return characters;
}

std::string data::to_utf8(std::u32string_view text) {
  std::string bytes;
  for (const char32_t c : text) {
    if (!is_character(c)) internal::fail("{} is not a Unicode character", internal::hex(c));
    append_utf8(bytes, c);
  }
  return bytes;
}

}  // namespace freshet
