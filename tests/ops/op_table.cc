// Gathers the rows, and makes their inputs.
#include "tests/ops/op_table.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace op_table {

void Table::add(std::string name, std::vector<Input> inputs, Build build, ref::Function expected) {
  rows.push_back({std::move(name), std::move(inputs), std::move(build), std::move(expected)});
}

void Table::reject(std::string name, std::vector<Input> inputs, Build build, std::string message) {
  bad_rows.push_back({std::move(name), std::move(inputs), std::move(build), std::move(message)});
}

const Table& table() {
  static const Table all = [] {
    Table t;
    for (const auto add :
         {add_elementwise_rows, add_array_rows, add_reduction_rows, add_product_rows,
          add_order_rows, add_pattern_rows, add_volume_rows, add_sequence_rows})
      add(t);
    return t;
  }();
  return all;
}

fr::Tensor make_tensor(const Input& input, fr::DType float_dtype, unsigned seed) {
  const fr::Shape shape(input.shape);
  const fr::DType dtype = input.dtype.value_or(float_dtype);
  if (!input.values.empty()) return fr::Tensor(input.values).to(dtype);
  std::mt19937 random(seed);
  std::vector<double> values(shape.elements());
  const double spacing = (input.high - input.low) / static_cast<double>(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double fraction = std::uniform_real_distribution(0.0, 1.0)(random);
    values[i] = input.dtype
                    ? std::floor(input.low + (fraction * (input.high - input.low)))
                    : input.low + ((static_cast<double>(i) + 0.3 + (0.4 * fraction)) * spacing);
  }
  std::ranges::shuffle(values, random);
  return fr::Tensor(values, shape).to(dtype);
}

}  // namespace op_table
