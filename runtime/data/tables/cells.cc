// Reading numbers as people write them.
#include "runtime/data/tables/cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace freshet::internal {
namespace {

/// The last three are the no-break space, its narrow form and the byte-order mark.
constexpr std::array<std::string_view, 6> kSpaces{" ", "\t", "\n", "\u00a0", "\u202f", "\ufeff"};

bool take(std::string_view& text, std::string_view prefix) {
  const bool has = text.starts_with(prefix);
  if (has) text.remove_prefix(prefix.size());
  return has;
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

/// A finite number as programs write it.
std::optional<double> parsed(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_whole = error == std::errc() && end == text.data() + text.size();
  return is_whole && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

}  // namespace

std::string_view without_spaces(std::string_view text) {
  for (std::size_t before = 0; before != text.size() && !text.empty();) {
    before = text.size();
    for (const std::string_view space : kSpaces) {
      take(text, space);
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

bool is_missing(std::string_view cell) {
  constexpr std::array<std::string_view, 8> kWords{"",    "na",   "n/a", "#n/a",
                                                   "nan", "null", "?",   "-"};
  return cell.size() <= 4 && std::ranges::count(kWords, lower_case(cell)) > 0;
}

std::optional<double> number_in(std::string_view cell, char decimal) {
  if (const auto value = decimal == '.' ? parsed(cell) : std::nullopt) return value;
  std::string plain = take(cell, "-") || take(cell, "\u2212") ? "-" : "";
  if (plain.empty()) take(cell, "+");
  const std::string_view first = take_digits(cell);
  plain += first;
  const std::array<std::string_view, 6> marks{
      decimal == '.' ? "," : ".", " ", "'", "\u2019", "\u00a0", "\u202f"};
  const auto* const mark =
      std::ranges::find_if(marks, [&](std::string_view each) { return cell.starts_with(each); });
  while (mark != marks.end() && take(cell, *mark)) {
    const std::string_view group = take_digits(cell);
    if (first.empty() || first.size() > 3 || first[0] == '0' || group.size() != 3) return {};
    plain += group;
  }
  if (take(cell, {&decimal, 1})) plain.append(".").append(take_digits(cell));
  if (!cell.empty() && cell[0] != 'e' && cell[0] != 'E') return {};
  plain += cell;
  return parsed(plain);
}

}  // namespace freshet::internal
