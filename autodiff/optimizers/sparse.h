// Gradients of tables that a step only looks rows up in.
#pragma once

#include <freshet/primitive.h>

#include <optional>

namespace freshet::internal {

/// A gradient, whole or as the rows that are not zero.
struct Slope {
  /// `gradient` as rows, if its graph shows them and the table has at least `fewest`.
  static Slope of(const Value& gradient, std::int64_t fewest = kLargeTable);
  /// One row for each index. Equal indices have equal rows.
  Value rows() const;

  /// The fewest rows for which finding equal indices pays.
  static constexpr std::int64_t kLargeTable = 1024;

  /// The whole gradient; or each distinct row once, and then zeros.
  Value values;
  /// Empty if it is whole. The table's row for each look-up, and where that is among `values`.
  Value indices{};
  Value places{};
};

/// `table` with those rows replaced. Something that this needs must have checked the indices, so
/// that it cannot fail, and can change a variable in place.
Value write_rows(const Value& table, const Value& indices, const Value& rows);
const Primitive& write_rows_record();

}  // namespace freshet::internal
