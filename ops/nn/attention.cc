// Attention.
#include <freshet/array.h>
#include <freshet/math.h>
#include <freshet/nn.h>

#include <algorithm>
#include <limits>

#include "core/tensor/shapes.h"
#include "ops/defs/internal.h"
#include "ops/defs/registry.h"
#include "ops/nn/layer.h"

namespace freshet {

using namespace internal;

namespace {

/// The inputs are the queries, keys and values, and the mask if there is one.
Values decompose_attention(const Forward& f) {
  const Value& queries = f.inputs[0];
  const Value& values = f.inputs[2];
  const DType dtype = queries.dtype();
  // Scaling comes before the product, which could overflow f16.
  const Value scaled = queries * rsqrt(dim(queries, -1, dtype));
  const Value scores = cast(matmul(scaled, f.inputs[1], {.transpose_b = true}), state_dtype(dtype));
  if (f.inputs.size() == 3) return {matmul(cast(softmax(scores), dtype), values)};

  // A row of nothing but -inf would give NaN, in the gradient too.
  const Value& mask = f.inputs[3];
  const Value hidden = !mask && any(mask, -1, true);
  const Value weights = softmax(select(hidden, -std::numeric_limits<double>::infinity(), scores));
  // Padding that no query sees may hold anything.
  const Value seen = select(expand_dims(any(mask, -2), -1), values, 0);
  return {matmul(cast(select(mask, weights, 0), dtype), seen)};
}

const Primitive& attention_record() {
  static const Primitive record{.name = "attention", .decompose = decompose_attention};
  return record;
}

}  // namespace

Value nn::attention(const Arg& queries, const Arg& keys, const Arg& values,
                    const AttentionOptions& options) {
  const Check check(queries, "attention");
  check(is_float(queries.dtype()), "it takes floats, not {}; cast first", queries.dtype());
  check(std::min({queries.rank(), keys.rank(), values.rank()}) >= 2 &&
            queries.rank() == keys.rank() && compatible(queries.shape()[-1], keys.shape()[-1]) &&
            compatible(keys.shape()[-2], values.shape()[-2]),
        "it takes queries [..., m, width], keys [..., n, width] and values [..., n, any], not {}, "
        "{} and {}",
        queries.shape(), keys.shape(), values.shape());
  Values inputs{narrowed(queries), narrowed(keys), narrowed(values)};
  if (const Value& mask = options.mask; mask.defined()) {
    // Broadcasting would silently take the batch of a [batch, keys] mask for the queries.
    check(mask.dtype() == boolean && mask.rank() == queries.rank(),
          "the mask must be bools with all the axes of the scores {}, not {}; expand_dims adds one",
          queries.shape().with(-1, keys.shape()[-2]), port_of(mask).type());
    inputs.push_back(mask);
  }
  return apply_one(attention_record(), inputs);
}

Records internal::attention_records() { return {&attention_record()}; }

}  // namespace freshet
