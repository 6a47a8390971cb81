// UTF-8, for text that is read and for users' names that are written out.
#pragma once

#include <string>
#include <string_view>

namespace freshet::internal {

constexpr char32_t kNoCharacter = 0xffffffff;

constexpr bool is_character(char32_t c) { return c < 0xd800 || (c >= 0xe000 && c <= 0x10ffff); }

/// Takes one character, or else one byte that starts none, from the front of `bytes`.
char32_t take_utf8(std::string_view& bytes);
/// `text`, with U+FFFD for each byte that is no part of a character.
std::string valid_utf8(std::string_view text);
void append_utf8(std::string& bytes, char32_t c);
bool has_letter(std::string_view text);

/// Valid text in one spelling of its accents, Unicode's NFC.
std::string composed(std::string_view text);
/// That, without case, and with a plain form for each kind of space, ligature and the like.
std::string folded(std::string_view text);

}  // namespace freshet::internal
