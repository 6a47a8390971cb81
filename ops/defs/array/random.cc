// Random values and initializers.
#include "ops/defs/array/random.h"

#include <freshet/random.h>

#include <cmath>

#include "ops/defs/internal.h"
#include "ops/defs/kernels.h"
#include "ops/defs/registry.h"

namespace freshet {

using namespace internal;

namespace {

RandomDraw draw_of(const Signature& s) {
  const auto& [dtype, normal, sharding, shard] = s.get<Distribution>();
  return RandomDraw::of(normal, s.shape(1), sharding, shard);
}

MaybeSharding shard_random(const Splits& s) {
  const auto attributes = [whole = s.get<Distribution>(), sharding = s.sharding()](Shard shard) {
    return Distribution{whole.dtype, whole.normal, sharding, shard};
  };
  return OpSharding{{{}, s.sharding()}, {s.sharding()}, attributes};
}

/// A pure function of a key and a shape.
const Primitive& random_record() {
  static const Primitive record{
      .name = "random",
      .attributes = Distribution{},
      .infer =
          [](const Signature& s) {
            const DType dtype = s.get<Distribution>().dtype;
            require(is_float(dtype), "it gives floats, not {}", dtype);
            require_type(s, 0, {i64});
            return Types{{dtype, s.shape(1)}};
          },
      .split = shard_random,
      .cpu = cpu::in_f32([](const Signature& s) { return cpu::random(s.outputs[0], draw_of(s)); }),
      .cuda = FRESHET_IF_CUDA(
          [](const Signature& s) { return cuda::random(s.outputs[0], draw_of(s)); }),
      .cost = [](const Signature& s) { return 2 * static_cast<double>(s.shape(1).elements()); },
      .traits = {.no_gradient = true, .takes_host_scalars = true}};
  return record;
}

Value draw(Graph& graph, const Sizes& sizes, Distribution distribution) {
  return apply_one(random_record(), {random_key(graph), make_shape(graph, sizes)}, distribution);
}

/// The inputs that feed one output, and the outputs that one input feeds; at least 1.
std::pair<double, double> fans(const Shape& shape) {
  const int rank = shape.rank();
  const std::int64_t window = rank > 2 ? shape.axes(0, rank - 2).elements() : 1;
  const auto fan = [&](int axis) {
    return std::max(1.0, static_cast<double>(rank == 0 ? 1 : window * shape[std::max(axis, 0)]));
  };
  return {fan(rank - 2), fan(rank - 1)};
}

}  // namespace

Value internal::uniform_from(const Value& key, const Value& shape) {
  return apply_one(random_record(), {key, shape}, Distribution{f32, false});
}

Value random_uniform(Graph& graph, const Sizes& sizes, DType dtype, Site /*site*/) {
  return draw(graph, sizes, {dtype, false});
}

Value random_normal(Graph& graph, const Sizes& sizes, DType dtype, Site /*site*/) {
  return draw(graph, sizes, {dtype, true});
}

Value random_categorical(const Arg& logits) {
  // The largest of the logits plus Gumbel noise has the softmax's distribution.
  const Value noise = log(-log(random_uniform(logits.graph(), dims(logits), f64)));
  return argmax(cast(logits, f64) - noise);
}

namespace init {

Initializer constant(double value) {
  return [value](Graph& graph, const Shape& shape, DType dtype) {
    return full(graph, shape, value, dtype);
  };
}

Initializer zeros() { return constant(0); }
Initializer ones() { return constant(1); }

Initializer uniform(double low, double high) {
  return [low, high](Graph& graph, const Shape& shape, DType dtype) {
    return (random_uniform(graph, shape, dtype) * (high - low)) + low;
  };
}

Initializer normal(double deviation, double mean) {
  return [deviation, mean](Graph& graph, const Shape& shape, DType dtype) {
    return (random_normal(graph, shape, dtype) * deviation) + mean;
  };
}

Initializer glorot_uniform() {
  return [](Graph& graph, const Shape& shape, DType dtype) {
    const auto [in, out] = fans(shape);
    const double limit = std::sqrt(6 / (in + out));
    return uniform(-limit, limit)(graph, shape, dtype);
  };
}

Initializer he_normal() {
  return [](Graph& graph, const Shape& shape, DType dtype) {
    return normal(std::sqrt(2 / fans(shape).first))(graph, shape, dtype);
  };
}

}  // namespace init
Records internal::random_records() { return {&random_record()}; }

}  // namespace freshet
