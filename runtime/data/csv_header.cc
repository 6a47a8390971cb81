// Telling a table's header from a first row of data.
#include <algorithm>
#include <cmath>
#include <set>

#include "core/message.h"
#include "runtime/data/cells.h"
#include "runtime/data/csv.h"

namespace freshet::internal {
namespace {

/// The rows that are looked at.
constexpr std::size_t kSample = 1000;

/// A number, or a date, a time, a price or the like: digits and no letters.
bool is_figure(std::string_view cell) {
  const auto is_letter = [](char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; };
  return is_number(cell) ||
         (cell.find_first_of("0123456789") != std::string_view::npos &&
          std::ranges::none_of(cell, is_letter) &&
          std::ranges::count_if(cell, [](unsigned char c) { return c >= 0xc0; }) <= 1);
}

bool is_word(std::string_view cell) { return !is_missing(cell) && !is_figure(cell); }

/// What the first row's cells say, beside those under them.
struct Evidence {
  void add_column(std::string_view top, const std::vector<std::string_view>& below) {
    const bool has_figures = std::ranges::any_of(below, is_figure);
    const auto words = std::ranges::count_if(below, is_word);
    if (is_figure(top)) {
      figures.push_back(number_in(top, '.').value_or(number_in(top, ',').value_or(NAN)));
      has_fractions = has_fractions || std::ranges::any_of(below, [](std::string_view cell) {
                        return cell.find_first_of(".,") != std::string_view::npos;
                      });
      figure_over_words = figure_over_words || (words > 0 && !has_figures);
    } else if (is_missing(top)) {
      gap_over_figures = gap_over_figures || (has_figures && !top.empty());
      has_unnamed = has_unnamed || top.empty();
    } else if (std::ranges::count(below, top) > 0) {
      word_recurs = true;
    } else {
      word_over_figures = word_over_figures || (has_figures && 10 * words < std::ssize(below));
      has_own_word = true;
      const std::set<std::string_view> kinds(below.begin(), below.end());
      word_over_classes =
          word_over_classes || (below.size() >= kEnough && kEnough * kinds.size() <= below.size());
    }
  }

  /// Whether each figure is 1 more than the one before.
  bool counts_up() const {
    return figures.size() > 1 && std::ranges::adjacent_find(figures, [](double a, double b) {
                                   return b != a + 1 || a != std::floor(a);
                                 }) == figures.end();
  }

  /// So many examples of each class make it unlikely that the first row has a class of its own.
  static constexpr std::size_t kEnough = 4;

  std::vector<double> figures;
  bool word_over_figures = false;
  bool word_over_classes = false;
  bool figure_over_words = false;
  bool gap_over_figures = false;
  bool has_own_word = false;
  bool has_unnamed = false;
  bool word_recurs = false;
  bool has_fractions = false;
};

std::optional<bool> verdict(const Evidence& e, bool may_assume) {
  if (e.figures.empty()) {
    if (e.word_over_figures) return true;
    if (!may_assume) return false;
    return e.word_recurs || e.gap_over_figures ? std::nullopt : std::optional(true);
  }
  // Figures that name columns, such as years or wavelengths, come in order; dates are NaN here.
  const bool are_ordered =
      std::ranges::adjacent_find(e.figures, std::greater_equal()) == e.figures.end() ||
      std::ranges::adjacent_find(e.figures, std::less_equal()) == e.figures.end();
  if (e.word_over_figures) return are_ordered ? std::optional(true) : std::nullopt;
  if (e.word_recurs) return false;
  const bool is_labelled = e.has_own_word || e.has_unnamed;
  // What pandas writes for an array, with a column of labels or an index.
  if (e.counts_up() && e.figures.size() > 2 && e.figures[0] == 0 && is_labelled) return true;
  const bool could_name = e.counts_up() && (e.figures.size() > 2 || is_labelled || e.has_fractions);
  if (could_name || e.figure_over_words || (e.word_over_classes && are_ordered)) return {};
  return false;
}

}  // namespace

bool has_header(const Grid& grid, std::span<const Row> rows, std::size_t width, bool may_assume) {
  Evidence evidence;
  // A copy of the first row says nothing of it.
  std::vector<Row> sample;
  std::ranges::copy_if(rows.subspan(1, std::min(rows.size() - 1, kSample)),
                       std::back_inserter(sample),
                       [&](const Row& row) { return !grid.are_equal(row, rows[0]); });
  for (std::size_t column = 0; column < width; ++column) {
    std::vector<std::string_view> below;
    below.reserve(sample.size());
    for (const Row& row : sample) below.push_back(grid.at(row, column));
    evidence.add_column(grid.at(rows[0], column), below);
  }
  const std::optional<bool> answer = verdict(evidence, may_assume);
  require(answer.has_value(), "line {} may be a header or a row of data; set the option header",
          rows[0].line);
  return *answer;
}

}  // namespace freshet::internal
