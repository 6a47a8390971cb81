// Tables in CSV files, as people and spreadsheets save them.
#pragma once

#include <freshet/tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace freshet::internal {
struct TableState;
}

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
  /// Whether a cell that starts with a quote is quoted, as in RFC 4180.
  std::optional<bool> quotes{};
  /// Whether every spelling is a class of its own, such as "1.1" and "1.10", "Yes" and "yes", or
  /// "NA".
  bool exact_classes = false;
};

struct Classes {
  /// In order: numerically if all are numbers. A label is a position here.
  std::vector<std::string> names;
  Tensor labels;
};

/// Errors name the file, the line and the column. A column is found by its name as it is spelt, or
/// else whatever its case and its kinds of space.
class Table {
 public:
  /// The file is text as `read_text` takes it.
  explicit Table(std::string path, const CsvOptions& options = {});

  const std::vector<std::string>& columns() const;
  /// The column's position among those.
  std::size_t index_of(const std::string& column) const;
  std::int64_t rows() const;
  /// [rows, columns], of f32 or another float dtype.
  Tensor numbers(const std::vector<std::string>& columns, DType dtype = f32) const;
  /// An i32 for each row.
  Classes classes(const std::string& column) const;
  /// The cells, without the spaces around them.
  std::vector<std::string> texts(const std::string& column) const;

 private:
  const internal::TableState& state() const;

  std::shared_ptr<const internal::TableState> state_;
};

}  // namespace freshet::data
