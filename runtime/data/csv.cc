// Finding the table in a CSV file: its delimiter, its header and its rows.
#include <freshet/csv.h>
#include <freshet/data.h>

#include <algorithm>
#include <map>

#include "core/message.h"
#include "runtime/data/cells.h"

namespace freshet::data {

using namespace internal;

namespace {

using Row = Table::Row;
using Rows = std::vector<Row>;

/// Cuts text into rows and cells, as RFC 4180 says. Rows with nothing in them are left out.
class Splitter {
 public:
  Splitter(std::string_view text, char delimiter, std::int64_t line)
      : text_(text), ends_{delimiter, '\n'}, line_(line) {}

  Rows rows(std::size_t most) {
    Rows all;
    while (!text_.empty() && all.size() < most) {
      Row row{line_++, {}};
      for (bool more = true; more;) {
        row.cells.emplace_back(trimmed(cell(row.line)));
        more = text_.starts_with(ends_[0]);
        text_.remove_prefix(text_.empty() ? 0 : 1);
      }
      if (!std::ranges::all_of(row.cells, &std::string::empty)) all.push_back(std::move(row));
    }
    return all;
  }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = text_.substr(0, count);
    text_.remove_prefix(taken.size());
    return taken;
  }

  std::string cell(std::int64_t line) {
    if (ends_[0] != ' ') take(text_.find_first_not_of(' '));
    if (!text_.starts_with('"')) return std::string(take(text_.find_first_of(ends_)));
    std::string contents;
    for (take(1);; contents += take(1)) {
      contents += take(text_.find('"'));
      require(!take(1).empty(), "a quote that opens on line {} is never closed", line);
      if (!text_.starts_with('"')) break;
    }
    line_ += std::ranges::count(contents, '\n');
    require(trimmed(take(text_.find_first_of(ends_))).empty(),
            "line {} has text after a closing quote", line);
    return contents;
  }

  std::string_view text_;
  std::string ends_;
  std::int64_t line_;
};

/// The commonest number of cells, and how many rows have it.
std::pair<std::size_t, std::size_t> usual_width(const Rows& rows) {
  std::map<std::size_t, std::size_t, std::greater<>> counts;
  for (const Row& row : rows) ++counts[row.cells.size()];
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
      const auto [width, rows] = usual_width(Splitter(text, delimiter, 1).rows(kSample));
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
  Rows rows = Splitter(text, *options.delimiter, line).rows(SIZE_MAX);
  rows.resize(rows.size() -
              std::clamp<std::int64_t>(options.skip_last.value_or(0), 0, std::ssize(rows)));
  drop_empty_columns(rows);
  const std::size_t width = usual_width(rows).first;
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
  const std::string text = to_utf8(read_text(path_));
  try {
    require(options.decimal.value_or('.') == '.' || options.decimal == ',',
            "the decimal mark must be '.' or ','");
    require(options.delimiter != '\n' && options.delimiter != '"', "that cannot be a delimiter");
    rows_ = rows_in(text, options_);
    if (options.header ? *options.header : has_header(rows_)) {
      columns_ = rows_.front().cells;
      rows_.erase(rows_.begin());
      require(!rows_.empty(), "it has a header and no rows");
      const auto again = std::ranges::find(rows_, columns_, &Row::cells);
      if (again != rows_.end()) fail("line {} repeats the header", again->line);
    }
    while (columns_.size() < rows_[0].cells.size())
      columns_.push_back(std::to_string(columns_.size() + 1));
  } catch (const Error& error) {
    fail("cannot read \"{}\": {}", path_, error.what());
  }
}

}  // namespace freshet::data
