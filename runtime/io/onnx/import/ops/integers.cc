// Bitwise and quantized ops, as arithmetic on integers.
#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

std::int64_t bits_of(const Value& x) {
  require(is_integer(x.dtype()), "it takes integers, not {}", x.dtype());
  return 8 * static_cast<std::int64_t>(size_of(x.dtype()));
}

/// 2 to each of these powers, from 0 to 63. The last wraps around.
Value two_to(const Value& powers) {
  std::vector<std::int64_t> table;
  for (unsigned i = 0; i < 64; ++i)
    table.push_back(static_cast<std::int64_t>(std::uint64_t{1} << i));
  return gather(powers.graph().constant(table), powers);
}

/// Of i64 values.
Value shifted_right(const Value& x, const Value& by) {
  return select(by < 63, floor_divide(x, two_to(minimum(by, 62))), -cast(x < 0, i64));
}

Terms shift(C c) {
  const bool left = c.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return combined({c[0], c[1]}, [&](const Values& v) {
    const Value x = cast(v[0], i64);
    const Value given = cast(v[1], i64);
    const Value fits = given >= 0 && given < bits_of(v[0]);
    const Value by = select(fits, given, 63);
    return cast(left ? select(fits, x * two_to(by), 0) : shifted_right(x, by), v[0].dtype());
  });
}

template <Value (*Logic)(const Operand&, const Operand&)>
Terms bitwise(C c) {
  return combined({c[0], c[1]}, [&](const Values& v) {
    if (v[0].dtype() == boolean) return Logic(v[0], v[1]);
    const Value places = range(c.graph(), bits_of(v[0]), i64);
    const auto bits = [&](const Value& x) {
      return shifted_right(expand_dims(cast(x, i64), -1), places) % 2 != 0;
    };
    return cast(sum(select(Logic(bits(v[0]), bits(v[1])), two_to(places), 0), -1), v[0].dtype());
  });
}

/// A scale or a zero point, for `x`: one in all, one for each position along an axis, or one for
/// each block of positions.
Value spread(C c, std::size_t input, const Value& x, DType dtype) {
  if (!c.has(input)) return zeros(c.graph(), {}, dtype);
  const Value own = cast(c.setting(input), dtype);
  if (own.shape().elements() == 1) return reshape(own, {});
  const int axis = Term(x).axis(c.integer("axis", 1));
  const std::int64_t block = c.integer("block_size", 0);
  if (block <= 0) return between_ones(own, 0, x.rank() - axis - 1);
  return gather(own, range(c.graph(), dim(x, axis, i64), i64) / block, axis);
}

Value saturated(const Value& x, const Value& zero, DType dtype) {
  require(dtype == u8 || dtype == i8, "it cannot quantize to {}", dtype);
  return cast(round(x) + zero, dtype);
}

Terms quantize(C c) {
  const Value x = c.plain(0);
  const std::int64_t code = c.integer("output_dtype", 0);
  const std::int64_t precision = c.integer("precision", 0);
  const DType scale = precision != 0 ? dtype_from(precision) : c.setting(1).dtype();
  return saturated(cast(cast(x, scale) / spread(c, 1, x, scale), f32), spread(c, 2, x, f32),
                   c.has(2)    ? c.setting(2).dtype()
                   : code != 0 ? dtype_from(code)
                               : u8);
}

Terms dequantize(C c) {
  const Value x = c.plain(0);
  const std::int64_t code = c.integer("output_dtype", 0);
  return cast((cast(x, f32) - spread(c, 2, x, f32)) * spread(c, 1, x, f32),
              code != 0 ? dtype_from(code) : c.setting(1).dtype());
}

Terms quantize_dynamically(C c) {
  const Value x = c[0].stored;
  const Value low = minimum(min(x), 0);
  const Value high = maximum(max(x), 0);
  const Value scale = select(high == low, 1, (high - low) / 255);
  const Value zero = round(clip(-low / scale, 0, 255));
  return {c[0].with(saturated(x / scale, zero, u8)), scale, cast(zero, u8)};
}

/// Of two matrices less their zero points, which may be one for each row or column.
Value integer_product(C c, std::size_t a, std::size_t a_zero, std::size_t b, std::size_t b_zero) {
  const auto centered = [&](std::size_t input, std::size_t zero) {
    Value x = cast(c.plain(input), i32);
    if (!c.has(zero)) return x;
    const Value point = cast(c.plain(zero), i32);
    return x - (input == a && point.rank() == 1 && x.rank() > 1 ? expand_dims(point, 1) : point);
  };
  return matmul(centered(a, a_zero), centered(b, b_zero));
}

Terms quantized_product(C c) {
  const auto scale = [&](std::size_t input) {
    const Value own = cast(c.setting(input), f32);
    return input != 4 && own.rank() == 1 && own.shape()[0] != 1 ? expand_dims(own, 1) : own;
  };
  return saturated(cast(integer_product(c, 0, 2, 3, 5), f32) * (scale(1) * scale(4) / scale(6)),
                   scale(7), c[7].dtype());
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"BitShift", "direction", shift},
    {"BitwiseAnd", "", bitwise<(operator&&)>},
    {"BitwiseNot", "", [](C c) -> Terms { return c[0].with(cast(-1 - cast(c[0].stored, i64), c[0].dtype())); }},
    {"BitwiseOr", "", bitwise<(operator||)>},
    {"BitwiseXor", "", bitwise<(operator!=)>},
    {"DequantizeLinear", "axis block_size output_dtype", dequantize},
    {"DynamicQuantizeLinear", "", quantize_dynamically},
    {"MatMulInteger", "", [](C c) -> Terms { return integer_product(c, 0, 2, 1, 3); }},
    {"QLinearMatMul", "", quantized_product},
    {"QuantizeLinear", "axis block_size output_dtype precision saturate", quantize},
});
// clang-format on

}  // namespace

Value floor_divide(const Value& a, const Value& b) {
  const Value rest = a % b;
  return (a / b) - cast(rest != 0 && (rest < 0) != (b < 0), a.dtype());
}

Translators integer_ops() { return kOps; }

}  // namespace freshet::internal::onnx
