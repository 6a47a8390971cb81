// The table of op cases. A row only says what to build and what that should give; op_test.cc runs
// every check on every row.
#pragma once

#include <freshet/freshet.h>

#include <optional>

#include "tests/ops/reference.h"

namespace op_table {

namespace fr = freshet;
namespace ref = reference;

/// Distinct values spread over (low, high), or whole numbers in [low, high), or those given.
struct Input {
  ref::Index shape;
  double low = -2;
  double high = 2;
  /// By default, each float dtype in turn.
  std::optional<fr::DType> dtype{};
  std::vector<double> values{};
};

inline Input real(ref::Index shape) { return {std::move(shape)}; }
inline Input positive(ref::Index shape) { return {std::move(shape), 0.5, 2.5}; }
inline Input integer(ref::Index shape, double low, double high, fr::DType dtype = fr::i32) {
  return {std::move(shape), low, high, dtype};
}
inline Input flags(ref::Index shape) { return integer(std::move(shape), 0, 2, fr::boolean); }
/// Its gradient is not checked, so the values may be special or sit on a kink.
inline Input exactly(std::vector<double> values) {
  return {.shape = {std::ssize(values)}, .values = std::move(values)};
}

using In = const fr::Values&;
using Ref = const ref::Arrays&;
using At = const ref::Index&;
using Build = std::function<fr::Value(In)>;

struct Row {
  std::string name;
  std::vector<Input> inputs;
  Build build;
  ref::Function expected;
};

/// Building or running it must fail, with `message` in the error.
struct BadRow {
  std::string name;
  std::vector<Input> inputs;
  Build build;
  std::string message;
};

struct Table {
  std::vector<Row> rows;
  std::vector<BadRow> bad_rows;

  void add(std::string name, std::vector<Input> inputs, Build build, ref::Function expected);
  void reject(std::string name, std::vector<Input> inputs, Build build, std::string message);
};

const Table& table();
fr::Tensor make_tensor(const Input& input, fr::DType float_dtype, unsigned seed);

void add_elementwise_rows(Table& t);
void add_array_rows(Table& t);
void add_reduction_rows(Table& t);
void add_product_rows(Table& t);
void add_order_rows(Table& t);
void add_pattern_rows(Table& t);
void add_volume_rows(Table& t);
void add_sequence_rows(Table& t);

}  // namespace op_table
