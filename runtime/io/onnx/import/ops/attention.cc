// Attention and rotary positions.
#include "ops/defs/products/attention.h"

#include <cmath>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

/// [batch, count, heads, width], of ONNX's [batch, heads, count, width].
Layout heads_inside() { return {0, 2, 1, 3}; }

/// An input as [batch, heads, count, width].
Term in_heads(C c, std::size_t input, std::string_view heads) {
  const Term& x = c[input];
  if (x.rank() == 4) return x;
  require(x.rank() == 3, "it takes three or four axes, not {}", x.shape());
  const Sizes sizes = x.dims();
  const std::int64_t count = c.integer(heads);
  return {reshape(x.plain(), {sizes[0], sizes[1], count,
                              c.size(size_value(c.graph(), sizes[2], heads) / count)}),
          heads_inside()};
}

/// Back in the form of input 0.
Term as_given(C c, const Term& y) {
  return c[0].rank() == 4 ? y : flatten(y.in(heads_inside()), 2);
}

/// Each head of `x` once for each of those of `queries` that it serves.
Term for_each_head(C c, const Term& x, const Term& queries) {
  const Size own = x.dims()[1];
  const Size wanted = queries.dims()[1];
  if (same_size(own, wanted) || is_number(own, 1)) return x;
  const Value group =
      size_value(c.graph(), wanted, "Attention") / size_value(c.graph(), own, "Attention");
  return x.with(gather(x.stored, range(c.graph(), wanted, i64) / group, x.place(1)));
}

Value both(const Value& mask, const Value& more) { return mask.defined() ? mask && more : more; }

/// The keys that causality, the window and the examples' lengths leave; empty if all.
Value allowed(C c, const Value& queries, const Value& keys) {
  Graph& graph = c.graph();
  const Value places = range(graph, c.size(keys), i64);
  const Value lengths = c.has(6) ? between_ones(c.plain(6), 0, 3) : Value();
  Value own = expand_dims(range(graph, c.size(queries), i64), 1);
  if (c.has(4)) own += size_value(graph, c[4].dims()[c[4].axis(2)], "Attention");
  if (c.has(6)) own += lengths - queries;
  Value seen = c.has(6) ? places < lengths : Value();
  if (c.flag("is_causal")) seen = both(seen, places <= own);
  if (const std::int64_t left = c.integer("left_window_size", -1); left >= 0)
    seen = both(seen, own - places <= left);
  if (const std::int64_t right = c.integer("right_window_size", -1); right >= 0)
    seen = both(seen, places - own <= right);
  return seen;
}

/// It hides the keys that it is too short for.
Value mask_of(C c, const Value& keys) {
  const Value mask = c.plain(3);
  Widths widths(mask.rank(), {0, 0});
  if (mask.rank() > 0) widths.back().second = c.size(maximum(keys - dim(mask, -1, i64), 0));
  return mask.dtype() == boolean ? pad(mask, widths) : pad(mask, widths, -INFINITY);
}

Terms attention(C c) {
  const Term queries = in_heads(c, 0, "q_num_heads");
  Terms results{{}, in_heads(c, 1, "kv_num_heads"), in_heads(c, 2, "kv_num_heads")};
  for (const std::size_t i : {1, 2}) {
    if (c.has(3 + i)) results[i] = concat({c.plain(3 + i), results[i].plain()}, 2);
  }
  Attention all{queries, for_each_head(c, results[1], queries),
                for_each_head(c, results[2], queries)};
  if (const auto* scale = c.find<double>("scale")) all.scale = *scale;
  const Value count = dim(all.keys.stored, all.keys.place(2), i64);
  all.seen = allowed(c, dim(queries.stored, queries.place(2), i64), count);
  Value bias = c.has(3) ? mask_of(c, count) : Value();
  if (bias.defined() && bias.dtype() == boolean) all.seen = both(all.seen, std::exchange(bias, {}));
  const Value seen = all.seen;
  const double cap = c.real("softcap", 0);
  // The products, those capped, those masked, the weights and the result.
  const auto stages = [&] {
    const Value q = in_f32_if_half(queries.plain());
    const Value products = matmul(q, cast(all.keys.plain(), q.dtype()), {.transpose_b = true}) *
                           (all.scale ? Operand(*all.scale) : rsqrt(dim(q, -1, q.dtype())));
    const Value capped = cap > 0 ? tanh(products / cap) * cap : products;
    Value masked = bias.defined() ? capped + cast(bias, capped.dtype()) : capped;
    if (seen.defined()) masked = select(seen, masked, -INFINITY);
    const Value is_blind = max(masked, -1, true) == -INFINITY;
    const Value weights = select(is_blind, 0, softmax(select(is_blind, 0, masked)));
    return Values{products, capped, masked, weights,
                  matmul(weights, cast(all.values.plain(), weights.dtype()))};
  };
  if (c.gives(3) || cap > 0 || (bias.defined() && c[3].is_learned)) {
    const std::int64_t mode = c.integer("qk_matmul_output_mode", 0);
    require(mode >= 0 && mode <= 3, "its qk_matmul_output_mode cannot be {}", mode);
    const Values each = stages();
    results[0] = cast(each.back(), queries.dtype());
    results.emplace_back(cast(each[mode], queries.dtype()));
  } else {
    if (bias.defined()) all.hide(bias);
    results[0] = all.result([&] { return cast(stages().back(), queries.dtype()); });
  }
  results[0] = as_given(c, results[0]);
  return results;
}

Terms rotary(C c) {
  const Value x = in_heads(c, 0, "num_heads").in(heads_inside());
  const auto table = [&](std::size_t input) {
    return expand_dims(c.has(3) ? gather(c.setting(input), c.plain(3)) : c.setting(input), 2);
  };
  const Value cosines = table(1);
  const Value sines = table(2);
  const Size half = dim(cosines, -1, i64);
  const Size width = c.size(dim(cosines, -1, i64) * 2);
  const bool alternate = c.flag("interleaved");
  const Value a = slice(x, -1, alternate ? Range{0, width, 2} : Range{0, half});
  const Value b = slice(x, -1, alternate ? Range{1, width, 2} : Range{half, width});
  const Value turned = flatten(
      stack({(cosines * a) - (sines * b), (sines * a) + (cosines * b)}, alternate ? 4 : 3), 3);
  return as_given(c, {concat({turned, slice(x, -1, {width})}, -1), heads_inside()});
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"Attention", "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap softmax_precision", attention},
    {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary},
});
// clang-format on

}  // namespace

void Attention::hide(const Value& bias) {
  // The first hides a key whatever the scores are; the second, if those stay within `kSmallScore`.
  constexpr double kHuge = -1e30;
  constexpr double kLarge = -9999;
  constexpr double kSmallScore = 4900;
  const Value shown = bias == 0;
  seen = both(seen, shown);
  // Counts are added up over replicas, where `all` would gather.
  const auto are_below = [&](double limit) {
    return sum(!shown && !(in_f32_if_half(bias) < limit)) == 0;
  };
  const auto are_small = [&] {
    const Value width = dim(queries.stored, queries.place(-1), f32);
    const Value most = sqrt(kSmallScore / (scale ? width * std::abs(*scale) : sqrt(width)));
    return are_below(kLarge) &&
           sum(abs(cast(queries.stored, f32)) > most) + sum(abs(cast(keys.stored, f32)) > most) ==
               0;
  };
  need(freshet::cond(are_below(kHuge), [&] { return bias.graph().constant(true); }, are_small));
  // A mask may make the scores larger, by broadcasting.
  for (int axis = -2; axis >= -std::min(bias.rank(), queries.rank()); --axis) {
    if (bias.shape()[axis] != 1)
      need(dim(bias, axis, i64) <= dim(queries.stored, queries.place(axis), i64));
  }
}

Term Attention::result(const std::function<Term()>& spelled_out) const {
  const int rank = queries.rank();
  const bool has_heads_inside = queries.layout == heads_inside();
  const Layout layout = has_heads_inside ? heads_inside() : plain_layout(rank);
  const Value mask = seen.defined() ? between_ones(seen, rank - seen.rank(), 0) : seen;
  const auto composite = [&] {
    return attend(queries.in(layout), keys.in(layout), values.in(layout), mask,
                  {.axis = has_heads_inside ? 1 : rank - 2, .scale = scale});
  };
  if (!fits.defined()) return {composite(), layout};
  // A query that sees nothing gives what the model makes of its penalties.
  return {freshet::cond(mask.defined() ? fits && sum(!any(mask, -1)) == 0 : fits, composite,
                        [&] { return spelled_out().in(layout); }),
          layout};
}

Translators attention_ops() { return kOps; }

}  // namespace freshet::internal::onnx
