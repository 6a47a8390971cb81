// Cutting a CSV file's text into rows and cells, and finding its delimiter.
#include <algorithm>
#include <array>

#include "core/tensor/message.h"
#include "runtime/data/tables/cells.h"
#include "runtime/data/tables/csv.h"

namespace freshet::internal {
namespace {

constexpr std::size_t kMostColumns = 1'000'000;
constexpr std::size_t kLongestCell = 16 << 20;

class Splitter {
 public:
  Splitter(std::string_view text, char delimiter, std::optional<bool> quotes, std::int64_t line = 1)
      : text_(text), delimiter_(delimiter), quotes_(quotes), line_(line) {}

  bool has_more() const { return !text_.empty(); }
  std::int64_t line() const { return line_; }

  /// Gives how many cells it has, and how many up to the last that is not empty.
  template <class F>
  std::pair<std::size_t, std::size_t> take_row(const F& use_cell) {
    const std::int64_t line = line_++;
    std::size_t width = 0;
    std::size_t used = 0;
    for (bool more = true; more;) {
      const std::string_view contents = trimmed(cell(line));
      use_cell(contents, width++);
      if (!contents.empty()) used = width;
      more = take(1).starts_with(delimiter_);
    }
    return {width, used};
  }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = text_.substr(0, count);
    text_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_plain() {
    std::size_t size = 0;
    while (size < text_.size() && text_[size] != delimiter_ && text_[size] != '\n') ++size;
    return take(size);
  }

  /// It is good until the next call.
  std::string_view cell(std::int64_t line) {
    while (delimiter_ != ' ' && text_.starts_with(' ')) take(1);
    if (!text_.starts_with('"') || !quotes_.value_or(true)) return take_plain();
    const std::string_view start = text_;
    bool is_closed = false;
    unquoted_.clear();
    for (take(1);; unquoted_ += take(1)) {
      unquoted_ += take(text_.find('"'));
      is_closed = !take(1).empty();
      if (!text_.starts_with('"')) break;
    }
    if (is_closed && trimmed(take_plain()).empty()) {
      line_ += std::ranges::count(unquoted_, '\n');
      return unquoted_;
    }
    // Between tabs, most programs write text as it is.
    const bool may_be_text = delimiter_ == '\t' && !quotes_;
    require(may_be_text || is_closed,
            "a quote that opens on line {} is never closed; if quotes are just text, set the "
            "option quotes to false",
            line);
    require(
        may_be_text,
        "line {} has text after a closing quote; if quotes are just text, set the option quotes "
        "to false",
        line);
    text_ = start;
    return take_plain();
  }

  std::string_view text_;
  char delimiter_;
  std::optional<bool> quotes_;
  std::int64_t line_;
  std::string unquoted_;
};

/// How well a delimiter suits the first rows: how many it cuts alike, and the share of their cells
/// that are then numbers. No limit applies, since it may be the wrong one.
std::pair<std::size_t, double> suitability(Splitter splitter) try {
  constexpr std::size_t kSample = 200;
  std::vector<std::size_t> widths;
  double cells = 0;
  double numbers = 0;
  while (splitter.has_more() && widths.size() < kSample) {
    const auto [width, used] = splitter.take_row([&](std::string_view cell, std::size_t) {
      cells += cell.empty() ? 0 : 1;
      numbers += is_number(cell) ? 1 : 0;
    });
    if (used > 0) widths.push_back(width);
  }
  const auto [width, rows] = usual_width(widths);
  return width > 1 ? std::pair(rows, numbers / cells) : std::pair<std::size_t, double>();
} catch (const Error&) {
  return {};  // its quotes do not fit this delimiter
}

char find_delimiter(std::string_view text, std::optional<bool> quotes) {
  std::vector<std::pair<std::pair<std::size_t, double>, char>> tried;
  for (const char delimiter : {'\t', ';', '|', ','})
    tried.emplace_back(suitability({text, delimiter, quotes}), delimiter);
  // No cell of text has a tab in every row.
  if (tried[0].first.first >= std::ranges::max(tried).first.first && tried[0].first.first > 0)
    return '\t';
  std::ranges::sort(tried, std::greater());
  if (tried[0].first.first == 0) return ',';
  require(tried[0].first != tried[1].first,
          "its cells could be apart by '{}' or by '{}'; set the option delimiter",
          std::string(1, tried[0].second), std::string(1, tried[1].second));
  return tried[0].second;
}

/// A quote that runs over several lines may have swallowed rows, if every line is a row without it,
/// and the next has its numbers where that one has.
void require_quotes_are_meant(std::string_view text, char delimiter, std::int64_t first_line,
                              const Row& row) {
  std::array<std::vector<bool>, 2> numbers;
  for (Splitter plain(text, delimiter, false, first_line); plain.has_more();) {
    const std::int64_t after = plain.line() - row.line;
    const auto [width, used] = plain.take_row([&](std::string_view cell, std::size_t) {
      if (after == 0 || after == 1) numbers[after].push_back(is_number(cell));
    });
    if (after >= 0 && used > 0 && width != row.width) return;
  }
  if (delimiter != '\t' && numbers[0] != numbers[1]) return;
  fail(
      "the quote on line {} may join the next lines to its cell, or be just text; set the option "
      "quotes",
      row.line);
}

}  // namespace

std::pair<std::size_t, std::size_t> usual_width(const std::vector<std::size_t>& widths) {
  std::map<std::size_t, std::size_t, std::greater<>> counts;
  for (const std::size_t width : widths) ++counts[width];
  return counts.empty() ? std::pair<std::size_t, std::size_t>()
                        : std::pair<std::size_t, std::size_t>(*std::ranges::max_element(
                              counts, {}, [](const auto& entry) { return entry.second; }));
}

Grid cut(std::string_view text, data::CsvOptions& options) {
  std::int64_t line = 1;
  const auto skip_line = [&] {
    text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
    ++line;
  };
  while (line <= options.skip_lines.value_or(0) && !text.empty()) skip_line();
  if (text.starts_with("sep=") && text.find('\n') == 5) {  // Excel's hint
    options.delimiter = options.delimiter.value_or(text[4]);
    skip_line();
  }
  if (!options.delimiter) options.delimiter = find_delimiter(text, options.quotes);
  const char delimiter = *options.delimiter;
  require(delimiter != '\n' && delimiter != '"' && static_cast<unsigned char>(delimiter) < 0x80,
          "a delimiter must be ASCII, and neither a quote nor a line's end");
  Grid grid{Cells(text.size() + 1)};
  bool has_joined = options.quotes.has_value();
  for (Splitter splitter(text, delimiter, options.quotes, line); splitter.has_more();) {
    Row row{splitter.line(), grid.cells.size(), 0, 0};
    const auto [width, used] = splitter.take_row([&](std::string_view cell, std::size_t column) {
      require(column < kMostColumns, "line {} has over {} cells, the most for a row", row.line,
              kMostColumns);
      if (cell.size() > kLongestCell)
        fail("line {} has a cell of {} bytes; the most is {}", row.line, cell.size(), kLongestCell);
      grid.cells.push_back(cell);
    });
    row.width = static_cast<std::uint32_t>(width);
    row.used = static_cast<std::uint32_t>(used);
    // One blank line stands for a run of them.
    const bool is_blank = width == 1 && used == 0;
    if (!is_blank || grid.rows.empty() || grid.rows.back().used > 0 || options.missing)
      grid.rows.push_back(row);
    if (splitter.line() > row.line + 1 && !std::exchange(has_joined, true))
      require_quotes_are_meant(text, delimiter, line, row);
  }
  return grid;
}

}  // namespace freshet::internal
