// A table's columns as tensors. Each column is read by its own cells alone.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"
#include "runtime/data/tables/cells.h"
#include "runtime/data/tables/csv.h"

namespace freshet::data {

using namespace internal;

namespace {

std::size_t find_column(const TableState& table, const std::string& name) {
  const auto [first, last] = table.indices.equal_range(folded(name));
  std::vector<std::size_t> alike;
  std::vector<std::size_t> same;
  for (auto entry = first; entry != last; ++entry) {
    alike.push_back(entry->second);
    if (composed(table.columns[entry->second]) == composed(name)) same.push_back(entry->second);
  }
  const std::vector<std::size_t>& found = same.empty() ? alike : same;
  if (found.size() == 1) return found[0];
  constexpr std::size_t kListed = 50;
  std::string names;
  for (std::size_t i = 0; i < std::min(table.columns.size(), kListed); ++i)
    names += message(" \"{}\"", excerpt(table.columns[i]));
  fail("it has {} columns called \"{}\"; its columns are{}{}", found.size(), excerpt(name), names,
       table.columns.size() > kListed ? " ..." : "");
}

class Column {
 public:
  Column(const TableState& table, const std::string& name)
      : table_(table), index_(find_column(table, name)) {}

  std::string_view at(const Row& row) const { return table_.grid.at(row, index_); }

  std::size_t index() const { return index_; }

  /// `cell` is its own in that row.
  double number_at(const Row& row, std::string_view cell, DType dtype) {
    if (is_missing(cell)) {
      if (!table_.options.missing)
        refuse(row, "is no value; fill it in, or set the option missing");
      return *table_.options.missing;
    }
    const std::optional<double> value = number_in(cell, decimal().value_or('.'));
    if (!value)
      refuse(row, is_number(cell) ? "has another decimal mark than the rest" : "is not a number");
    const bool is_plain = table_.options.delimiter != ';' && cell.find(',') == std::string::npos;
    if (!decimal() && !is_plain && value != number_in(cell, ','))
      refuse(row, "may have a decimal mark or a thousands separator; set the option decimal");
    constexpr double kLargestInAll = 65504;
    constexpr double kLargestInF32 = 3e38;
    if (std::abs(*value) > (dtype == f16 ? kLargestInAll : kLargestInF32) &&
        !std::isfinite(Tensor(*value).to(dtype).item<double>()))
      refuse(row, message("is too large for {}", dtype));
    return *value;
  }

  Classes classes() {
    const std::vector<Row>& rows = table_.grid.rows;
    const Tensor labels = uninitialized(i32, {std::ssize(rows)});
    const std::span<std::int32_t> each(raw<std::int32_t>(labels), rows.size());
    // First each spelling gets a number, in the order in which they come.
    std::unordered_map<std::string_view, std::int32_t> numbers;
    std::vector<const Row*> firsts;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const auto [entry, is_new] = numbers.try_emplace(at(rows[i]), firsts.size());
      if (is_new) firsts.push_back(&rows[i]);
      each[i] = entry->second;
    }
    Classes result{{}, labels};
    const std::vector<std::int32_t> label_of = name_classes(firsts, result.names);
    for (std::int32_t& label : each) label = label_of[label];
    return result;
  }

 private:
  /// What orders a class: its number, and its text.
  using Key = std::pair<double, std::string>;

  [[noreturn]] void refuse(const Row& row, const std::string& why) const {
    fail("line {}, column \"{}\": \"{}\" {}", row.line, excerpt(table_.columns[index_]),
         excerpt(at(row)), why);
  }

  /// The mark that the first cell to tell shows.
  std::optional<char> decimal() {
    for (; !decimal_ && looked_at_ < table_.grid.rows.size(); ++looked_at_) {
      const std::string_view cell = at(table_.grid.rows[looked_at_]);
      if (cell.find_first_of(".,") == std::string::npos) continue;
      const bool with_point = number_in(cell, '.').has_value();
      if (with_point != number_in(cell, ',').has_value()) decimal_ = with_point ? '.' : ',';
    }
    return decimal_;
  }

  /// Spellings that agree in this are one class. It forgets how accents are stored, and in a column
  /// of whole numbers, the zeros that a spreadsheet puts after their point.
  std::vector<Key> keys_of(const std::vector<const Row*>& firsts) {
    const char mark = decimal().value_or('.');
    std::vector<Key> keys;
    keys.reserve(firsts.size());
    for (const Row* row : firsts)
      keys.emplace_back(number_in(at(*row), mark).value_or(NAN), composed(at(*row)));
    const bool are_numbers =
        std::ranges::none_of(keys, [](const Key& key) { return std::isnan(key.first); });
    const bool are_whole = std::ranges::all_of(
        keys, [](const Key& key) { return key.first == std::floor(key.first); });
    for (auto& [number, text] : keys) {
      if (!are_numbers) number = 0;
      if (!are_whole || table_.options.exact_classes) continue;
      if (const std::size_t end = text.find_last_not_of('0');
          end != std::string::npos && text[end] == mark)
        text.resize(end);
    }
    return keys;
  }

  /// Gives the label of each spelling.
  std::vector<std::int32_t> name_classes(const std::vector<const Row*>& firsts,
                                         std::vector<std::string>& names) {
    const std::vector<Key> keys = keys_of(firsts);
    if (!table_.options.exact_classes) require_distinct(firsts, keys);
    std::map<std::tuple<double, std::string, std::string>, std::vector<std::size_t>> spellings;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (keys[i].second.empty()) refuse(*firsts[i], "is no class; fill it in, or remove the row");
      spellings[{keys[i].first, lower_case(keys[i].second), keys[i].second}].push_back(i);
    }
    std::vector<std::int32_t> labels(keys.size());
    for (const auto& [key, each] : spellings) {
      for (const std::size_t i : each) labels[i] = static_cast<std::int32_t>(names.size());
      names.push_back(composed(at(*firsts[each[0]])));
    }
    return labels;
  }

  /// Spellings that are nearly the same may be two classes or one.
  void require_distinct(const std::vector<const Row*>& firsts, const std::vector<Key>& keys) {
    constexpr double kExact = 0x1p53;
    constexpr std::string_view kWayOut =
        "mend it, or if it is a class of its own, set the option exact_classes";
    const char mark = decimal().value_or('.');
    const bool are_numbers = std::ranges::all_of(
        keys, [&](const Key& key) { return number_in(key.second, mark).has_value(); });
    std::map<Key, std::string_view> seen;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const auto& [number, text] = keys[i];
      if (is_missing(text) && text != "-") refuse(*firsts[i], message("is no class; {}", kWayOut));
      const bool by_value = are_numbers && std::abs(number) < kExact;
      const std::string_view other =
          seen.try_emplace({number, by_value ? "" : folded(text)}, text).first->second;
      if (other == text) continue;
      refuse(*firsts[i],
             message("differs from the class \"{}\" only in {}; {}", excerpt(other),
                     by_value ? "how the number is written" : "case or kind of space", kWayOut));
    }
  }

  const TableState& table_;
  std::size_t index_;
  std::optional<char> decimal_ = table_.options.decimal;
  std::size_t looked_at_ = 0;
};

}  // namespace

const TableState& Table::state() const {
  require(state_ != nullptr, "this Table has been moved from");
  return *state_;
}

const std::vector<std::string>& Table::columns() const { return state().columns; }
std::int64_t Table::rows() const { return std::ssize(state().grid.rows); }

std::size_t Table::index_of(const std::string& column) const {
  return reading(state().path, [&] { return find_column(state(), column); });
}

Tensor Table::numbers(const std::vector<std::string>& columns, DType dtype) const {
  require(is_float(dtype), "a table's numbers are read as floats, not as {}", dtype);
  return reading(state().path, [&] {
    std::vector<Column> chosen;
    chosen.reserve(columns.size());
    for (const std::string& name : columns) chosen.emplace_back(state(), name);
    Tensor result = uninitialized(dtype, {rows(), std::ssize(columns)});
    const Converter convert = converter(f64, dtype);
    std::vector<double> values(chosen.size());
    auto* next = raw<std::byte>(result);
    for (const Row& row : state().grid.rows) {
      std::string_view cell;
      for (std::size_t i = 0; i < chosen.size(); ++i) {
        const std::size_t index = chosen[i].index();
        const bool follows = i > 0 && index == chosen[i - 1].index() + 1 && index < row.used;
        cell = follows ? Cells::after(cell) : chosen[i].at(row);
        const std::optional<double> whole = small_whole_number(cell);
        values[i] = whole ? *whole : chosen[i].number_at(row, cell, dtype);
      }
      convert(values.data(), next, std::ssize(values));
      next += values.size() * size_of(dtype);
    }
    return result;
  });
}

std::vector<std::string> Table::texts(const std::string& column) const {
  return reading(state().path, [&] {
    const Column chosen(state(), column);
    std::vector<std::string> cells;
    cells.reserve(state().grid.rows.size());
    for (const Row& row : state().grid.rows) cells.emplace_back(chosen.at(row));
    return cells;
  });
}

Classes Table::classes(const std::string& column) const {
  return reading(state().path, [&] { return Column(state(), column).classes(); });
}

}  // namespace freshet::data
