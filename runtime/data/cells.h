// The text of a table's cells, and the numbers in them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace freshet::internal {

/// Without spaces of any kind at its ends.
std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);
/// In lower case, with a plain space for each of another kind.
std::string folded(std::string_view text);
/// Whether it is empty or a usual word for no value.
bool is_missing(std::string_view cell);
/// A finite number with that decimal mark. Groups of three digits may be set apart by the other
/// mark, a space or an apostrophe.
std::optional<double> number_in(std::string_view cell, char decimal);

inline bool is_number(std::string_view cell) {
  return number_in(cell, '.') || number_in(cell, ',');
}

}  // namespace freshet::internal
