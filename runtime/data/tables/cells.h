// The text of a table's cells, and the numbers in them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace freshet::internal {

/// Without spaces of any kind at its ends.
std::string_view without_spaces(std::string_view text);
/// The same, quickly if it has none.
inline std::string_view trimmed(std::string_view text) {
  const auto is_visible = [](char c) { return static_cast<signed char>(c) > ' '; };
  return text.empty() || (is_visible(text.front()) && is_visible(text.back()))
             ? text
             : without_spaces(text);
}
std::string lower_case(std::string_view text);
/// Whether it is empty or a usual word for no value.
bool is_missing(std::string_view cell);
/// A finite number with that decimal mark. Groups of three digits may be set apart by the other
/// mark, a space or an apostrophe.
std::optional<double> number_in(std::string_view cell, char decimal);

/// The usual cell, quickly: up to four digits.
inline std::optional<double> small_whole_number(std::string_view cell) {
  if (cell.empty() || cell.size() > 4) return {};
  int value = 0;
  for (const char c : cell) {
    if (c < '0' || c > '9') return {};
    value = (10 * value) + (c - '0');
  }
  return value;
}

inline bool is_number(std::string_view cell) {
  return number_in(cell, '.') || number_in(cell, ',');
}

}  // namespace freshet::internal
