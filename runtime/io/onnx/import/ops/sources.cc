// Ops that make arrays from shapes and numbers.
#include <numbers>

#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

Terms constant(C c) {
  Graph& graph = c.graph();
  if (const auto* one = c.find<double>("value_float")) return graph.constant(Tensor(*one).to(f32));
  if (const auto* one = c.find<std::int64_t>("value_int")) return graph.constant(*one);
  if (const auto* all = c.find<Ints>("value_ints")) return graph.constant(*all);
  if (const auto* all = c.find<std::vector<double>>("value_floats"))
    return graph.constant(Tensor(*all).to(f32));
  return graph.constant(c.get<Tensor>("value"));
}

Terms shape(C c) {
  const Sizes sizes = c.like(0).dims();
  const auto bound = [&](std::string_view name, std::int64_t otherwise) {
    const std::int64_t given = c.integer(name, otherwise);
    return std::clamp<std::int64_t>(given < 0 ? given + std::ssize(sizes) : given, 0,
                                    std::ssize(sizes));
  };
  Values parts{c.graph().constant(Ints())};
  for (std::int64_t i = bound("start", 0); i < bound("end", std::ssize(sizes)); ++i)
    parts.push_back(reshape(size_value(c.graph(), sizes[i], "Shape"), {1}));
  return concat(parts, 0);
}

Terms counting(C c) {
  const DType dtype = c.setting(0).dtype();
  const DType wide = is_float(dtype) ? f64 : i64;
  const auto scalar = [&](std::size_t input) { return cast(reshape(c.setting(input), {}), wide); };
  const Value start = scalar(0);
  const Value step = scalar(2);
  const bool from_zero = wide == i64 && is_number(c.size(start), 0) && is_number(c.size(step), 1);
  // A size of the batch stays one, so that each replica counts its own rows.
  if (from_zero && c.facts().are_sizes(scalar(1)) && c.size(scalar(1)).number >= 0)
    return range(c.graph(), c.size(scalar(1)), dtype);
  const Value steps =
      wide == f64 ? ceil((scalar(1) - start) / step) : -floor_divide(start - scalar(1), step);
  return cast(start + (range(c.graph(), c.size(maximum(steps, 0)), wide) * step), dtype);
}

DType dtype_in(C c, std::string_view name, DType otherwise) {
  return dtype_from(c.integer(name, code_of(otherwise)));
}

Terms eye(C c) {
  require(c[0].rank() == 2, "it takes a matrix, not {}", c[0].shape());
  const Sizes sizes = c[0].dims();
  return one_hot(range(c.graph(), sizes[0], i64) + c.integer("k", 0), sizes[1],
                 dtype_in(c, "dtype", c[0].dtype()));
}

Terms one_hot_of(C c) {
  const Value depth = reshape(cast(c.setting(1), i64), {});
  const Value hot = one_hot(from_end(cast(c.plain(0), i64), depth), c.size(depth), boolean);
  const Value values = c.setting(2);
  return move_axis(select(hot, gather(values, 1), gather(values, 0)), -1,
                   Term(hot).axis(c.integer("axis", -1)));
}

template <bool IsNormal>
Terms random(C c) {
  const Sizes sizes = c.has(0) ? c[0].dims() : Sizes(c.get<Ints>("shape"));
  const DType dtype = dtype_in(c, "dtype", c.has(0) ? c[0].dtype() : f32);
  if (IsNormal)
    return (random_normal(c.graph(), sizes, dtype) * c.real("scale", 1)) + c.real("mean", 0);
  const double low = c.real("low", 0);
  return (random_uniform(c.graph(), sizes, dtype) * (c.real("high", 1) - low)) + low;
}

Terms bernoulli(C c) {
  const Value& chances = c[0].stored;
  return c[0].with(cast(random_uniform(c.graph(), dims(chances), f64) < cast(chances, f64),
                        dtype_in(c, "dtype", c[0].dtype())));
}

/// A sum of cosines.
Terms window(C c, double mean, double first, double second) {
  const Value size = reshape(cast(c.setting(0), f64), {});
  const Value angles = range(c.graph(), c.size(size), f64) * (2 * std::numbers::pi) /
                       (c.flag("periodic", true) ? size : size - 1);
  return cast(mean - (cos(angles) * first) + (cos(angles * 2) * second),
              dtype_in(c, "output_datatype", f32));
}

Terms hamming(C c) {
  const double mean = c.opset < 29 ? 25.0 / 46 : 0.54;
  return window(c, c.real("alpha", mean), c.real("beta", 1 - mean), 0);
}

Terms filled(C c) {
  const Value value = c.graph().constant(c.get<Tensor>("value", Tensor(0.0F)).reshaped({}));
  return broadcast_to(value, c.sizes(0));
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"Bernoulli", "dtype seed", bernoulli},
    {"BlackmanWindow", "output_datatype periodic", [](C c) { return window(c, 0.42, 0.5, 0.08); }},
    {"Constant", "value value_float value_floats value_int value_ints", constant},
    {"ConstantOfShape", "value", filled},
    {"EyeLike", "dtype k", eye},
    {"HammingWindow", "alpha beta output_datatype periodic", hamming},
    {"HannWindow", "output_datatype periodic", [](C c) { return window(c, 0.5, 0.5, 0); }},
    {"OneHot", "axis", one_hot_of},
    {"RandomNormal", "dtype mean scale seed shape", random<true>},
    {"RandomNormalLike", "dtype mean scale seed", random<true>},
    {"RandomUniform", "dtype high low seed shape", random<false>},
    {"RandomUniformLike", "dtype high low seed", random<false>},
    {"Range", "stash_type", counting},
    {"Shape", "start end", shape},
    {"Size", "", [](C c) -> Terms { return count_along(c[0].stored, c[0].layout, i64); }},
});
// clang-format on

}  // namespace

Translators source_ops() { return kOps; }

}  // namespace freshet::internal::onnx
