// Finding the table among a CSV file's rows. No row of it is ever dropped: what might be one is an
// error.
#include "runtime/data/tables/csv.h"

#include <algorithm>

#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"
#include "runtime/data/readers/text.h"
#include "runtime/data/tables/cells.h"

namespace freshet::data {

using namespace internal;

namespace {

bool is_blank(const Row& row) { return row.used == 0; }

/// Cells at the right that are empty in every row come from a delimiter at the end of each line.
std::size_t width_of(std::vector<Row>& rows) {
  std::uint32_t most = 0;
  for (const Row& row : rows) most = std::max(most, row.used);
  std::vector<std::size_t> widths;
  for (Row& row : rows) {
    row.width = std::min(row.width, most);
    if (!is_blank(row)) widths.push_back(row.width);
  }
  return usual_width(widths).first;
}

/// Inside the table, a blank row may also be one whose values are all missing.
void drop_blank_rows(std::vector<Row>& rows, std::size_t width, const CsvOptions& options) {
  while (!rows.empty() && is_blank(rows.back())) rows.pop_back();
  rows.erase(rows.begin(), std::ranges::find_if_not(rows, is_blank));
  const auto blank = std::ranges::find_if(rows, is_blank);
  if (width == 1 && !options.missing && blank != rows.end())
    fail(
        "line {} is empty, which in a table of one column may be a missing value; remove it, or "
        "set the option missing",
        blank->line);
  std::erase_if(rows, [&](const Row& row) {
    return is_blank(row) && (!options.missing || row.width != width);
  });
}

/// A title starts with words, and leaves at least half of the columns empty. It counts as one only
/// above a header, or else it might be a row. Gives whether there were any.
bool drop_titles(Grid& grid, std::size_t width, const CsvOptions& options) {
  const auto filled = [&](const Row& row) {
    std::size_t count = 0;
    for (std::size_t i = 0; i < row.used; ++i) count += grid.at(row, i).empty() ? 0 : 1;
    return count;
  };
  const auto is_title = [&](const Row& row) {
    const std::string_view start = grid.at(row, 0);
    return !is_missing(start) && !is_number(start) &&
           (row.width != width || (2 * filled(row) <= width && width > 1));
  };
  std::vector<Row>& rows = grid.rows;
  const auto first = std::ranges::find_if_not(
      rows, [&](const Row& row) { return is_title(row) || is_blank(row); });
  if (first == rows.begin() || first == rows.end()) return false;
  // A line with no delimiter is no row of this table, whatever comes under it.
  const bool are_lines =
      std::all_of(rows.begin(), first, [](const Row& row) { return row.width == 1; });
  require(options.header != false && has_header(grid, {first, rows.end()}, width, are_lines),
          "line {} does not have {} filled cells, and may be a title, a header or a row; set "
          "skip_lines to the number of lines above the table",
          std::prev(first)->line, width);
  rows.erase(rows.begin(), first);
  return true;
}

void check_last(const Grid& grid) {
  const std::string_view cell = grid.at(grid.rows.back(), 0);
  const std::string start = folded(cell.substr(0, cell.find_last_not_of(": ") + 1));
  const auto starts_so = [&](const Row& row) { return grid.at(row, 0) == cell; };
  for (const char* word : {"total", "totals", "grand total", "sum", "average", "mean"}) {
    // A word that other rows have too is a class.
    require(start != word || std::ranges::count_if(grid.rows, starts_so) > 1,
            "line {} looks like a row of totals; set skip_last to 1 to pass over it, or to 0 to "
            "keep it",
            grid.rows.back().line);
  }
}

void take_header(TableState& table, std::size_t width) {
  std::vector<Row>& rows = table.grid.rows;
  for (std::size_t i = 0; i < width; ++i) table.columns.emplace_back(table.grid.at(rows[0], i));
  require(rows.size() > 1, "it has a header and no rows");
  for (const Row& row : std::span(rows).subspan(1))
    require(!table.grid.are_equal(row, rows[0]), "line {} repeats the header", row.line);
  rows.erase(rows.begin());
}

void find_table(TableState& table) {
  const CsvOptions& options = table.options;
  Grid& grid = table.grid;
  std::vector<Row>& rows = grid.rows;
  for (std::int64_t left = options.skip_last.value_or(0); left > 0 && !rows.empty();
       rows.pop_back())
    left -= is_blank(rows.back()) ? 0 : 1;
  const std::size_t width = width_of(rows);
  drop_blank_rows(rows, width, options);
  require(!rows.empty(), "it has no rows");
  const bool has_titles = !options.skip_lines && drop_titles(grid, width, options);
  for (const Row& row : rows) {
    require(row.width == width, "line {} has {} cells, where the table has {}", row.line, row.width,
            width);
  }
  if (!options.skip_last) check_last(grid);
  if (options.header ? *options.header : has_titles || has_header(grid, rows, width, true))
    take_header(table, width);
  while (table.columns.size() < width)
    table.columns.push_back(std::to_string(table.columns.size() + 1));
  for (std::size_t i = 0; i < width; ++i) table.indices.emplace(folded(table.columns[i]), i);
}

}  // namespace

Table::Table(std::string path, const CsvOptions& options) {
  const auto table = std::make_shared<TableState>(TableState{std::move(path), options});
  reading(table->path, [&] {
    require(options.decimal.value_or('.') == '.' || options.decimal == ',',
            "the decimal mark must be '.' or ','");
    require(options.skip_lines.value_or(0) >= 0 && options.skip_last.value_or(0) >= 0,
            "skip_lines and skip_last cannot be negative");
    table->grid = cut(read_utf8(table->path), table->options);
    find_table(*table);
  });
  state_ = table;
}

}  // namespace freshet::data
