// Decoding UTF-8.
#include "core/utf8.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace freshet::internal {

char32_t take_utf8(std::string_view& bytes) {
  const std::string_view all = std::exchange(bytes, bytes.substr(1));
  const auto lead = static_cast<unsigned char>(all[0]);
  const auto ones = static_cast<std::size_t>(std::countl_one(lead));
  const std::size_t length = std::max<std::size_t>(ones, 1);
  if (ones == 1 || length > std::min<std::size_t>(4, all.size())) return kNoCharacter;
  char32_t c = lead & (0x7fU >> ones);
  for (const unsigned char byte : all.substr(1, length - 1)) {
    if (std::countl_one(byte) != 1) return kNoCharacter;
    c = (c << 6U) | (byte & 0x3fU);
  }
  constexpr std::array<char32_t, 5> kShortest{0, 0, 0x80, 0x800, 0x10000};
  if (c < kShortest.at(length) || !is_character(c)) return kNoCharacter;
  bytes = all.substr(length);
  return c;
}

std::string valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const std::string_view before = text;
    const bool is_good = take_utf8(text) != kNoCharacter;
    valid += is_good ? before.substr(0, before.size() - text.size()) : "\xef\xbf\xbd";
  }
  return valid;
}

}  // namespace freshet::internal
