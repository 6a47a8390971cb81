// A table's columns as tensors.
#include <freshet/csv.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/data/cells.h"
#include "runtime/data/file.h"

namespace freshet::data {

using namespace internal;

template <class F>
auto Table::read(const F& function) const {
  require(!rows_.empty(), "this Table has been moved from");
  return reading(path_, function);
}

std::size_t Table::index_of(const std::string& column) const {
  const std::size_t count = indices_.count(column);
  if (count == 1) return indices_.find(column)->second;
  constexpr std::size_t kListed = 50;
  std::string names;
  for (std::size_t i = 0; i < std::min(columns_.size(), kListed); ++i)
    names += message(" \"{}\"", excerpt(columns_[i]));
  fail("it has {} columns called \"{}\"; its columns are{}{}", count, excerpt(column), names,
       columns_.size() > kListed ? " ..." : "");
}

void Table::refuse(const Row& row, std::size_t column, const std::string& why) const {
  fail("line {}, column \"{}\": \"{}\" {}", row.line, excerpt(columns_[column]),
       excerpt(row.cells[column]), why);
}

/// The mark that the first cell to tell shows.
std::optional<char> Table::decimal_of(std::size_t column) const {
  for (const Row& row : rows_) {
    if (row.cells[column].find_first_of(".,") == std::string::npos) continue;
    const bool with_point = number_in(row.cells[column], '.').has_value();
    if (with_point != number_in(row.cells[column], ',').has_value()) return with_point ? '.' : ',';
  }
  return {};
}

std::vector<std::optional<char>> Table::decimals() const {
  std::vector<std::optional<char>> marks(columns_.size(), options_.decimal);
  for (std::size_t i = 0; i < marks.size() && !options_.decimal; ++i) marks[i] = decimal_of(i);
  // A column that does not tell follows the others, if they agree.
  const bool has_point = std::ranges::count(marks, '.') > 0;
  if (has_point != (std::ranges::count(marks, ',') > 0))
    marks.assign(marks.size(), has_point ? '.' : ',');
  return marks;
}

double Table::number_at(const Row& row, std::size_t column, DType dtype) const {
  const std::optional<char> mark = decimals_[column];
  const std::string& cell = row.cells[column];
  if (is_missing(cell) && !options_.missing)
    refuse(row, column, "is no value; fill it in, or set the option missing");
  if (is_missing(cell)) return *options_.missing;
  const std::optional<double> value = number_in(cell, mark.value_or('.'));
  if (!value)
    refuse(row, column,
           is_number(cell) ? "has another decimal mark than the rest" : "is not a number");
  const bool is_plain = options_.delimiter != ';' && cell.find(',') == std::string::npos;
  if (!mark && !is_plain && value != number_in(cell, ','))
    refuse(row, column, "may have a decimal mark or a thousands separator; set the option decimal");
  constexpr double kLargestInAll = 65504;
  if (std::abs(*value) > kLargestInAll && !std::isfinite(Tensor(*value).to(dtype).item<double>()))
    refuse(row, column, message("is too large for {}", dtype));
  return *value;
}

Tensor Table::numbers(const std::vector<std::string>& columns, DType dtype) const {
  require(is_float(dtype), "a table's numbers are read as floats, not as {}", dtype);
  return read([&] {
    std::vector<std::size_t> indices;
    indices.reserve(columns.size());
    for (const std::string& column : columns) indices.push_back(index_of(column));
    std::vector<double> values;
    for (const Row& row : rows_) {
      for (const std::size_t column : indices) values.push_back(number_at(row, column, dtype));
    }
    return Tensor(values, {rows(), std::ssize(columns)}).to(dtype);
  });
}

std::vector<std::string> Table::texts(const std::string& column) const {
  return read([&] {
    const std::size_t index = index_of(column);
    std::vector<std::string> cells;
    cells.reserve(rows_.size());
    for (const Row& row : rows_) cells.push_back(row.cells[index]);
    return cells;
  });
}

Classes Table::classes(const std::string& column) const {
  return read([&] { return classes_in(index_of(column)); });
}

Classes Table::classes_in(std::size_t index) const {
  const char mark = options_.decimal.value_or(decimal_of(index).value_or('.'));
  const bool are_numbers = std::ranges::all_of(
      rows_, [&](const Row& row) { return number_in(row.cells[index], mark).has_value(); });
  const auto key_of = [&](const std::string& cell) {
    return are_numbers ? std::pair(*number_in(cell, mark), std::string())
                       : std::pair(0.0, folded(cell));
  };
  std::map<std::pair<double, std::string>, std::pair<std::string, std::int32_t>> found;
  for (const Row& row : rows_) {
    const std::string& cell = row.cells[index];
    if (cell.empty() || (is_missing(cell) && cell != "-"))
      refuse(row, index, "is no class; fill it in, or remove the row");
    const std::string& first = found.try_emplace(key_of(cell), cell, 0).first->second.first;
    if (!are_numbers && first != cell)
      refuse(
          row, index,
          message("differs from the class \"{}\" only in case or kind of space", excerpt(first)));
  }
  Classes result;
  for (auto& [key, entry] : found) {
    entry.second = static_cast<std::int32_t>(result.names.size());
    result.names.push_back(entry.first);
  }
  std::vector<std::int32_t> labels;
  labels.reserve(rows_.size());
  for (const Row& row : rows_) labels.push_back(found.at(key_of(row.cells[index])).second);
  result.labels = labels;
  return result;
}

}  // namespace freshet::data
