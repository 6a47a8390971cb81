// Tables in CSV files, as people and spreadsheets save them.
#pragma once

#include <freshet/tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace freshet::data {

/// What is not given is worked out from the file, or is an error if the file is ambiguous.
struct CsvOptions {
  std::optional<char> delimiter{};
  /// '.' or ','.
  std::optional<char> decimal{};
  /// Whether the first row of the table names the columns. If not, they are "1", "2" and so on.
  std::optional<bool> header{};
  /// The lines above the table, and the rows that are no part of it at its end.
  std::optional<std::int64_t> skip_lines{};
  std::optional<std::int64_t> skip_last{};
  /// The number for an empty cell or "NA", which is otherwise an error.
  std::optional<double> missing{};
};

struct Classes {
  /// In order: numerically if all are numbers. A label is a position here.
  std::vector<std::string> names;
  Tensor labels;
};

/// Errors name the file, the line and the column.
class Table {
 public:
  /// The file is text as `read_text` takes it.
  explicit Table(std::string path, const CsvOptions& options = {});

  const std::vector<std::string>& columns() const { return columns_; }
  std::int64_t rows() const { return std::ssize(rows_); }
  /// [rows, columns], of f32 or another float dtype.
  Tensor numbers(const std::vector<std::string>& columns, DType dtype = f32) const;
  /// An i32 for each row.
  Classes classes(const std::string& column) const;
  /// The cells, without the spaces around them.
  std::vector<std::string> texts(const std::string& column) const;

  struct Row {
    std::int64_t line;
    std::vector<std::string> cells;
  };

 private:
  template <class F>
  auto read(const F& function) const;
  std::size_t index_of(const std::string& column) const;
  std::optional<char> decimal_of(std::size_t column) const;
  std::vector<std::optional<char>> decimals() const;
  double number_at(const Row& row, std::size_t column, DType dtype) const;
  Classes classes_in(std::size_t index) const;
  [[noreturn]] void refuse(const Row& row, std::size_t column, const std::string& why) const;

  std::string path_;
  CsvOptions options_;
  std::vector<std::string> columns_;
  std::multimap<std::string, std::size_t> indices_;
  std::vector<Row> rows_;
  std::vector<std::optional<char>> decimals_;
};

}  // namespace freshet::data
