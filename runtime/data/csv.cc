// Finding the table in a CSV file: its delimiter, its header and its rows.
#include <freshet/csv.h>

#include <algorithm>
#include <array>
#include <map>

#include "runtime/data/cells.h"
#include "runtime/data/file.h"
#include "runtime/data/text.h"

namespace freshet::data {

using namespace internal;

namespace {

using Row = Table::Row;
using Rows = std::vector<Row>;

constexpr std::size_t kMostColumns = 1'000'000;
constexpr std::size_t kLongestCell = 16 << 20;

/// Cuts text into rows and cells, as RFC 4180 says. Rows with nothing in them are left out.
class Splitter {
 public:
  Splitter(std::string_view text, char delimiter, std::int64_t line)
      : text_(text), ends_{delimiter, '\n'}, line_(line) {}

  Rows rows() {
    Rows all;
    while (!text_.empty()) {
      Row row{line_, {}};
      const bool is_filled = take_row([&](std::string_view cell) {
        require(row.cells.size() < kMostColumns, "line {} has over {} cells, the most for a row",
                row.line, kMostColumns);
        require(cell.size() <= kLongestCell, "line {} has a cell of {} bytes; the most is {}",
                row.line, cell.size(), kLongestCell);
        row.cells.emplace_back(cell);
      });
      if (is_filled) all.push_back(std::move(row));
    }
    return all;
  }

  /// Of the first rows. No limit applies, since the delimiter may be the wrong one.
  std::vector<std::size_t> widths(std::size_t most) {
    std::vector<std::size_t> all;
    while (!text_.empty() && all.size() < most) {
      std::size_t width = 0;
      if (take_row([&](std::string_view) { ++width; })) all.push_back(width);
    }
    return all;
  }

 private:
  /// Gives whether any cell has something in it.
  template <class F>
  bool take_row(const F& use_cell) {
    const std::int64_t line = line_++;
    bool is_filled = false;
    for (bool more = true; more;) {
      const std::string_view contents = trimmed(cell(line));
      is_filled = is_filled || !contents.empty();
      use_cell(contents);
      more = take(1).starts_with(ends_[0]);
    }
    return is_filled;
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = text_.substr(0, count);
    text_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_plain() {
    return take(std::ranges::find_first_of(text_, ends_) - text_.begin());
  }

  /// It is good until the next call.
  std::string_view cell(std::int64_t line) {
    if (ends_[0] != ' ') take(text_.find_first_not_of(' '));
    if (!text_.starts_with('"')) return take_plain();
    unquoted_.clear();
    for (take(1);; unquoted_ += take(1)) {
      unquoted_ += take(text_.find('"'));
      require(!take(1).empty(), "a quote that opens on line {} is never closed", line);
      if (!text_.starts_with('"')) break;
    }
    line_ += std::ranges::count(unquoted_, '\n');
    require(trimmed(take_plain()).empty(), "line {} has text after a closing quote", line);
    return unquoted_;
  }

  std::string_view text_;
  std::array<char, 2> ends_;
  std::int64_t line_;
  std::string unquoted_;
};

/// The commonest number of cells, and how many rows have it.
std::pair<std::size_t, std::size_t> usual_width(const std::vector<std::size_t>& widths) {
  std::map<std::size_t, std::size_t, std::greater<>> counts;
  for (const std::size_t width : widths) ++counts[width];
  return counts.empty() ? std::pair<std::size_t, std::size_t>()
                        : std::pair<std::size_t, std::size_t>(*std::ranges::max_element(
                              counts, {}, [](const auto& entry) { return entry.second; }));
}

/// The one that cuts the most rows alike. A comma is last, since it may also be in each number.
char find_delimiter(std::string_view text) {
  constexpr std::size_t kSample = 200;
  std::pair<std::size_t, char> best{0, ','};
  for (const char delimiter : {'\t', ';', '|', ','}) {
    try {
      const auto [width, rows] = usual_width(Splitter(text, delimiter, 1).widths(kSample));
      if (width > 1 && rows > best.first) best = {rows, delimiter};
    } catch (const Error&) {
      continue;  // its quotes do not fit this delimiter
    }
  }
  return best.second;
}

std::size_t filled(const Row& row) { return row.cells.size() - std::ranges::count(row.cells, ""); }
bool is_word(const std::string& cell) { return !is_missing(cell) && !is_number(cell); }

/// Cells at the right that are empty in every row come from a delimiter at the end of each line.
void drop_empty_columns(Rows& rows) {
  std::size_t width = 0;
  for (const Row& row : rows) {
    const auto last =
        std::find_if_not(row.cells.rbegin(), row.cells.rend(), std::mem_fn(&std::string::empty));
    width = std::max<std::size_t>(width, row.cells.rend() - last);
  }
  for (Row& row : rows) row.cells.resize(std::min(row.cells.size(), width));
}

/// A title starts with words, and leaves at least half of the columns empty.
void drop_titles(Rows& rows, std::size_t width) {
  const auto is_title = [&](const Row& row) {
    return is_word(row.cells[0]) &&
           (row.cells.size() != width || (2 * filled(row) <= width && width > 1));
  };
  const auto first = std::ranges::find_if_not(rows, is_title);
  if (first == rows.begin() || first == rows.end()) return;
  require(std::ranges::none_of(first->cells, is_number),
          "line {} does not have {} filled cells, and is neither a header nor a title above one; "
          "to pass over it, set skip_lines",
          std::prev(first)->line, width);
  rows.erase(rows.begin(), first);
}

bool has_header(const Rows& rows) {
  const std::vector<std::string>& first = rows[0].cells;
  if (std::ranges::none_of(first, is_number)) return true;
  bool counts_up = first.size() > 2;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const auto is_numeric = [i](const Row& row) { return !is_word(row.cells[i]); };
    if (is_word(first[i]) && rows.size() > 1 &&
        std::all_of(rows.begin() + 1, rows.end(), is_numeric))
      return true;
    counts_up = counts_up && (first[i] == std::to_string(i) || first[i] == std::to_string(i + 1));
  }
  require(!counts_up, "line {} may be a header or a row of numbers; set the option header",
          rows[0].line);
  return false;
}

void check_last(const Row& last) {
  for (const char* word : {"total", "totals", "grand total", "sum", "average", "mean"}) {
    require(lower_case(last.cells[0]) != word,
            "line {} looks like a row of totals; set skip_last to 1 to pass over it, or to 0 to "
            "keep it",
            last.line);
  }
}

Rows rows_in(std::string_view text, CsvOptions& options) {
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
  if (!options.delimiter) options.delimiter = find_delimiter(text);
  const unsigned char delimiter = *options.delimiter;
  require(delimiter != '\n' && delimiter != '"' && delimiter < 0x80,
          "a delimiter must be ASCII, and neither a quote nor a line's end");
  Rows rows = Splitter(text, *options.delimiter, line).rows();
  rows.resize(rows.size() - std::min<std::size_t>(options.skip_last.value_or(0), rows.size()));
  drop_empty_columns(rows);
  std::vector<std::size_t> widths;
  for (const Row& row : rows) widths.push_back(row.cells.size());
  const std::size_t width = usual_width(widths).first;
  if (!options.skip_lines) drop_titles(rows, width);
  require(!rows.empty(), "it has no rows");
  for (const Row& row : rows) {
    require(row.cells.size() == width, "line {} has {} cells, where the table has {}", row.line,
            row.cells.size(), width);
  }
  if (!options.skip_last) check_last(rows.back());
  return rows;
}

}  // namespace

Table::Table(std::string path, const CsvOptions& options)
    : path_(std::move(path)), options_(options) {
  reading(path_, [&] {
    require(options.decimal.value_or('.') == '.' || options.decimal == ',',
            "the decimal mark must be '.' or ','");
    require(options.skip_lines.value_or(0) >= 0 && options.skip_last.value_or(0) >= 0,
            "skip_lines and skip_last cannot be negative");
    rows_ = rows_in(read_utf8(path_), options_);
    if (options.header ? *options.header : has_header(rows_)) {
      columns_ = rows_.front().cells;
      rows_.erase(rows_.begin());
      require(!rows_.empty(), "it has a header and no rows");
      const auto again = std::ranges::find(rows_, columns_, &Row::cells);
      if (again != rows_.end()) fail("line {} repeats the header", again->line);
    }
    while (columns_.size() < rows_[0].cells.size())
      columns_.push_back(std::to_string(columns_.size() + 1));
    for (std::size_t i = 0; i < columns_.size(); ++i) indices_.emplace(columns_[i], i);
    decimals_ = decimals();
  });
}

}  // namespace freshet::data
