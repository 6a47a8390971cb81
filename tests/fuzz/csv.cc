// Fuzzes the CSV reader, and the text reader under it. The first byte picks the options.
#include <freshet/csv.h>
#include <freshet/data.h>

#include <algorithm>
#include <cmath>

#include "tests/fuzz/harness.h"

namespace {

using fr::data::Table;

fr::data::CsvOptions options_for(unsigned char bits) {
  fr::data::CsvOptions options;
  if ((bits & 1U) != 0) options.missing = 0;
  if ((bits & 2U) != 0) options.decimal = ',';
  if ((bits & 4U) != 0) options.skip_lines = 1;
  if ((bits & 8U) != 0) options.skip_last = 1;
  if ((bits & 16U) != 0) options.delimiter = ' ';
  if ((bits & 32U) != 0) options.header = (bits & 64U) != 0;
  return options;
}

/// As a table of its own, in quotes, which must read back the same.
void check_round_trip(const std::vector<std::string>& cells) {
  std::string text;
  for (const std::string& cell : cells) {
    text += "x,\"";
    for (const char c : cell) text.append(c == '"' ? 2 : 1, c);
    text += "\",x\n";
  }
  const Table again(
      file_with(text),
      {.delimiter = ',', .header = false, .skip_lines = 0, .skip_last = 0, .quotes = true});
  check(again.texts("2") == cells, "quoted cells read back the same");
}

void check_column(const Table& table, const std::string& column) {
  succeeds([&] {
    const fr::Tensor numbers = table.numbers({column});
    check(numbers.shape() == fr::Shape{table.rows(), 1}, "each row has a number");
    for (const float number : numbers.data<float>()) check(std::isfinite(number), "it is finite");
  });
  succeeds([&] {
    const auto [names, labels] = table.classes(column);
    check(labels.size() == table.rows(), "each row has a label");
    check(std::ranges::max(labels.data<std::int32_t>()) + 1 == std::ssize(names),
          "the labels count the classes");
  });
}

}  // namespace

void fuzz(std::string_view input) {
  if (input.empty()) return;
  const std::string& path = file_with(input.substr(1));
  std::u32string text;
  if (!succeeds([&] { text = fr::data::read_text(path); })) return;
  check(fr::data::from_utf8(fr::data::to_utf8(text)) == text, "UTF-8 keeps every character");
  std::vector<std::string> cells;
  succeeds([&] {
    const Table table(path, options_for(input[0]));
    check(table.rows() > 0 && !table.columns().empty(), "a table is not empty");
    check_column(table, table.columns().front());
    check_column(table, table.columns().back());
    cells = table.texts(table.columns().back());
  });
  if (!cells.empty()) check_round_trip(cells);
}
