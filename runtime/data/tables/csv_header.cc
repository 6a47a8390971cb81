// Telling a table's header from a first row of data.
#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <set>

#include "core/tensor/message.h"
#include "core/tensor/utf8.h"
#include "runtime/data/tables/cells.h"
#include "runtime/data/tables/csv.h"

namespace freshet::internal {
namespace {

/// The rows that are looked at.
constexpr std::size_t kSample = 1000;

/// So many cells make it unlikely that the first row differs from them all by chance.
constexpr std::size_t kEnough = 4;

using Column = std::vector<std::string_view>;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// A number, or a date, a time, a price or the like: digits and no letters.
bool is_figure(std::string_view cell) {
  return is_number(cell) || (std::ranges::any_of(cell, is_digit) && !has_letter(cell));
}

bool is_word(std::string_view cell) { return !is_missing(cell) && !is_figure(cell); }

/// NaN for a date and the like.
double value_of(std::string_view cell) {
  return number_in(cell, '.').value_or(number_in(cell, ',').value_or(NAN));
}

/// Whether they are the same but for their numbers, as the names of files often are.
bool are_alike(std::string_view a, std::string_view b) {
  const auto letters = std::views::filter(std::not_fn(is_digit));
  return a == b || (std::ranges::any_of(a, is_digit) && std::ranges::any_of(b, is_digit) &&
                    std::ranges::equal(a | letters, b | letters));
}

/// A figure in the first row, beside the numbers under it.
struct Figure {
  Figure(std::string_view top, const Column& below) : value(value_of(top)) {
    std::vector<double> numbers;
    std::ranges::transform(below, std::back_inserter(numbers), value_of);
    std::erase_if(numbers, [](double x) { return std::isnan(x); });
    if (numbers.empty()) return;
    const auto [least, most] = std::ranges::minmax(numbers);
    const auto wholes = std::ranges::count_if(numbers, [](double x) { return x == std::floor(x); });
    const bool is_only_whole = is_whole() && 10 * wholes <= std::ssize(numbers);
    is_typical = value >= least && value <= most && !is_only_whole;
    stands_out = numbers.size() >= kEnough &&
                 (is_only_whole || value < least - (most - least) || value > most + (most - least));
    is_over_fractions = wholes < std::ssize(numbers);
  }

  bool is_whole() const { return value == std::floor(value); }
  bool is_year() const { return is_whole() && value >= 1800 && value <= 2200; }

  double value;
  bool is_typical = false;
  bool stands_out = false;
  bool is_over_fractions = false;
};

/// What the first row's cells say, beside those under them.
struct Evidence {
  void add_column(std::string_view top, const Column& below) {
    const bool has_figures = std::ranges::any_of(below, is_figure);
    const auto words = std::ranges::count_if(below, is_word);
    const auto is_plain = [](std::string_view cell) { return is_missing(cell) || is_number(cell); };
    // A month or a range may name a column of numbers.
    const bool is_name = !is_number(top) && has_figures && std::ranges::all_of(below, is_plain);
    if (is_figure(top) && !is_name) {
      figures.emplace_back(top, below);
      figure_over_words = figure_over_words || (words > 0 && !has_figures);
    } else if (is_missing(top)) {
      gap_over_figures = gap_over_figures || (has_figures && !top.empty());
      has_unnamed = has_unnamed || top.empty();
      has_index =
          has_index || (top.empty() && below.size() > 1 && below[0] == "0" && below[1] == "1");
    } else if (std::ranges::any_of(below, [&](auto cell) { return are_alike(top, cell); })) {
      word_recurs = true;
    } else {
      word_over_figures = word_over_figures || (has_figures && 10 * words < std::ssize(below));
      has_own_word = true;
      const std::set<std::string_view> kinds(below.begin(), below.end());
      word_over_classes =
          word_over_classes || (below.size() >= kEnough && kEnough * kinds.size() <= below.size());
    }
  }

  bool all(auto test) const { return std::ranges::all_of(figures, test); }
  bool none(auto test) const { return std::ranges::none_of(figures, test); }
  bool are_all_pairs(auto test) const {
    return std::ranges::adjacent_find(figures, std::not_fn(test), &Figure::value) == figures.end();
  }

  /// Figures that name columns, such as years or wavelengths, come in order.
  bool are_ordered() const {
    const auto rises = [](double a, double b) { return !(a >= b); };
    const auto falls = [](double a, double b) { return !(a <= b); };
    return are_all_pairs(rises) || are_all_pairs(falls);
  }
  bool counts_up() const {
    return figures.size() > 1 && all(&Figure::is_whole) &&
           are_all_pairs([](double a, double b) { return b == a + 1; });
  }
  bool is_labelled() const { return has_own_word || has_unnamed; }

  /// What pandas writes for an array, with a column of labels or an index.
  bool is_from_pandas() const {
    return figures[0].value == 0 && (counts_up() || figures.size() == 1) &&
           (has_index ||
            (is_labelled() && counts_up() && (figures.size() > 2 || all(&Figure::stands_out))));
  }

  bool could_be_names() const {
    const bool are_unusual = !all(&Figure::is_typical);
    if (counts_up() && (figures.size() > 2 || is_labelled() || !none(&Figure::is_over_fractions) ||
                        !none(&Figure::stands_out)))
      return true;
    return figure_over_words ||
           (are_ordered() && (word_over_classes || all(&Figure::stands_out) ||
                              (figures.size() > 1 && are_unusual && all(&Figure::is_year))));
  }

  std::vector<Figure> figures;
  bool word_over_figures = false;
  bool word_over_classes = false;
  bool figure_over_words = false;
  bool gap_over_figures = false;
  bool has_own_word = false;
  bool has_unnamed = false;
  bool has_index = false;
  bool word_recurs = false;
};

std::optional<bool> verdict(const Evidence& e, bool may_assume) {
  if (e.figures.empty()) {
    if (e.word_over_figures && !e.word_recurs) return true;
    if (!may_assume) return false;
    return e.word_recurs || e.gap_over_figures ? std::nullopt : std::optional(true);
  }
  if (e.word_over_figures) {  // which may also be a row with a bad cell
    const bool are_names = e.counts_up() || (e.are_ordered() && e.none(&Figure::is_typical) &&
                                             (e.figures.size() > 2 || e.all(&Figure::is_whole)));
    return are_names ? std::optional(true) : std::nullopt;
  }
  if (e.word_recurs) return false;
  if (e.is_from_pandas()) return true;
  return e.could_be_names() ? std::nullopt : std::optional(false);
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
    Column below;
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
