// Ops that move elements by index.
#include <freshet/scan.h>

#include <algorithm>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

Terms gathered(C c) {
  const std::optional<Tensor> known = c.known(1);
  const Term x = c[1].rank() > 1 ? c.plain(0) : c[0];
  const int place = x.place(c.integer("axis", 0));
  const bool is_plain = known && std::ranges::all_of(known->to_vector<std::int64_t>(),
                                                     [](std::int64_t i) { return i >= 0; });
  const Value taken = gather(
      x.stored, is_plain ? c.plain(1) : from_end(c.plain(1), dim(x.stored, place, i64)), place);
  return c[1].rank() > 1    ? Term(taken)
         : c[1].rank() == 1 ? x.with(taken)
                            : x.without(taken, {place});
}

/// Positions in the leading axes of `x`, as one axis. One that is outside its own axis gives -1,
/// which is an error wherever it is used.
Value flat_positions(const Value& x, const Values& coordinates) {
  Value flat = x.graph().constant(std::int64_t{0});
  Value inside = x.graph().constant(true);
  for (int axis = 0; const Value& given : coordinates) {
    const Value size = dim(x, axis++, i64);
    const Value own = from_end(given, size);
    flat = (flat * size) + own;
    inside = inside && own >= 0 && own < size;
  }
  return select(inside, flat, -1);
}

/// Each element's own position along an axis of `like`, shaped to broadcast in that rank.
Value positions_along(const Value& like, int axis, int rank) {
  return between_ones(range(like.graph(), dim(like, axis, i64), i64), 0, rank - axis - 1);
}

Values element_coordinates(C c) {
  const Value indices = c.plain(1);
  require(indices.rank() == c[0].rank(), "the indices {} need as many axes as the array {}",
          indices.shape(), c[0].shape());
  Values all;
  for (int axis = 0; axis < indices.rank(); ++axis)
    all.push_back(positions_along(indices, axis, indices.rank()));
  all[c[0].axis(c.integer("axis", 0))] = indices;
  return all;
}

Values tuple_coordinates(C c) {
  const Value indices = c.plain(1);
  const std::int64_t batch = c.integer("batch_dims", 0);
  const std::int64_t count = indices.shape()[c[1].axis(-1)];
  require(count >= 0 && batch >= 0 && batch < indices.rank() && batch + count <= c[0].rank(),
          "the indices {} do not fit the array {}", indices.shape(), c[0].shape());
  Values all;
  for (int axis = 0; axis < batch; ++axis)
    all.push_back(positions_along(indices, axis, indices.rank() - 1));
  for (std::int64_t i = 0; i < count; ++i) all.push_back(gather(indices, i, -1));
  return all;
}

template <Values (*Coordinates)(C)>
std::pair<Value, Value> rows_and_positions(C c) {
  const Value x = c.plain(0);
  const Values coordinates = Coordinates(c);
  Sizes sizes = c[1].dims();
  if (Coordinates == tuple_coordinates) sizes.pop_back();
  return {as_rows(x, static_cast<int>(coordinates.size())),
          broadcast_to(flat_positions(x, coordinates), sizes)};
}

template <Values (*Coordinates)(C)>
Terms picked(C c) {
  const auto [rows, positions] = rows_and_positions<Coordinates>(c);
  return gather(rows, positions);
}

template <Values (*Coordinates)(C)>
Terms scattered(C c) {
  const auto [rows, positions] = rows_and_positions<Coordinates>(c);
  const Value updates = c.plain(2);
  const std::string_view how = c.choice("reduction", {"none", "add", "mean", "mul", "max", "min"});
  const bool are_bools = rows.dtype() == boolean;
  Value result;
  if (how == "none") {
    result = scatter(rows, positions, updates);
  } else if (how == "add" && !are_bools) {
    result = scatter_add(rows, positions, updates);
  } else if (how == "mean") {
    const DType wide = is_float(rows.dtype()) ? f64 : i64;
    require(rows.dtype() != i64 && !are_bools, "it cannot take a mean of {}", rows.dtype());
    const Value total = scatter_add(cast(rows, wide), positions, cast(updates, wide));
    const Value count = scatter_add(ones_like(total), positions, 1);
    result = cast(wide == f64 ? total / count : floor_divide(total, count), rows.dtype());
  } else {
    const auto fold =
        are_bools ? (how == "mul" || how == "min" ? operator&& : operator||) : how == "mul"
        ? operator* : how == "max" ? maximum : minimum;
    const auto step = [&](const Values& state, const Values& each) {
      return Scanned{{scatter(state[0], each[0], fold(gather(state[0], each[0]), each[1]))}};
    };
    result =
        scan(step, {flatten(positions, 0), as_rows(updates, positions.rank())}, {rows}).state[0];
  }
  return reshape(result, c[0].dims());
}

/// Writes each example's updates into its cache, from its own position on.
Terms cache_update(C c) {
  const int axis = c[0].axis(c.integer("axis", -2));
  require(axis > 0, "its axis cannot be the batch's");
  const Value cache = move_axis(c.plain(0), axis, 1);
  const Value updates = move_axis(c.plain(1), axis, 1);
  const Value starts = c.has(2) ? c.plain(2) : zeros(c.graph(), {dim(cache, 0, i64)}, i64);
  Value places = expand_dims(starts, 1) + positions_along(updates, 1, 2);
  if (c.choice("mode", {"linear", "circular"}) == "circular") places = places % dim(cache, 1, i64);
  const Value positions = flat_positions(cache, {positions_along(cache, 0, 2), places});
  return move_axis(reshape(scatter(as_rows(cache, 2), positions, updates), dims(cache)), 1, axis);
}

Terms top(C c) {
  const Term& x = c[0];
  const int place = x.place(c.integer("axis", -1));
  const Size k = c.has(1) ? c.size(c.plain(1)) : c.integer("k");
  const bool largest = c.flag("largest", true);
  const Value indices =
      largest && !k.value.defined()
          ? top_k(x.stored, k.number, place).indices
          : slice_at(argsort(x.stored, place, largest ? Order::descending : Order::ascending),
                     place, 0, k);
  return {x.with(take_along_axis(x.stored, indices, place)), x.with(indices)};
}

Terms non_zero(C c) {
  const Value x = c.plain(0);
  Value rest = true_positions(flatten(cast(x, boolean), 0));
  Values rows{zeros(c.graph(), {0, dim(rest, 0, i64)}, i64)};
  for (int axis = x.rank(); axis-- > 0; rest /= maximum(dim(x, axis, i64), 1))
    rows.insert(rows.begin(), expand_dims(rest % maximum(dim(x, axis, i64), 1), 0));
  return concat(rows, 0);
}

Terms compressed(C c) {
  const auto* axis = c.find<std::int64_t>("axis");
  const Term x = axis != nullptr ? c[0] : flatten(c.plain(0), 0);
  return x.with(gather(x.stored, true_positions(c.plain(1)), x.place(axis != nullptr ? *axis : 0)));
}

Terms reversed_sequences(C c) {
  const int batch = c[0].axis(c.integer("batch_axis", 1));
  const Value x = move_axis(c.plain(0), batch, 0);
  const Value time = positions_along(x, 1, 2);
  const Value lengths = expand_dims(c.plain(1), 1);
  const Value from = select(time < lengths, lengths - 1 - time, time);
  return move_axis(gather(as_rows(x, 2), flat_positions(x, {positions_along(x, 0, 2), from})), 0,
                   batch);
}

Terms grouped_product(C c) {
  const Value chosen = c.plain(2);
  const Value rows = c.plain(0);
  const Value y = squeeze(matmul(expand_dims(expand_dims(rows, 1), 1), gather(c.plain(1), chosen),
                                 {.transpose_b = c.flag("transB")}),
                          2);
  return c.has(3) ? y + gather(c.plain(3), chosen) : y;
}

constexpr std::array kOps = std::to_array<Translator>({
    {"Compress", "axis", compressed},
    {"Gather", "axis", gathered},
    {"GatherElements", "axis", picked<element_coordinates>},
    {"GatherND", "batch_dims", picked<tuple_coordinates>},
    {"NonZero", "", non_zero},
    {"ReverseSequence", "batch_axis time_axis", reversed_sequences},
    {"Scatter", "axis", scattered<element_coordinates>},
    {"ScatterElements", "axis reduction", scattered<element_coordinates>},
    {"ScatterND", "reduction", scattered<tuple_coordinates>},
    {"TensorScatter", "axis mode", cache_update},
    {"TopK", "axis k largest sorted", top},
    {"GroupedMatMul", "transB", grouped_product},
});

}  // namespace

Value true_positions(const Value& flags) {
  return slice_at(argsort(cast(flags, u8), 0, Order::descending), 0, 0, sum(flags));
}

Value as_rows(const Value& x, int count) {
  require(count <= x.rank(), "it needs at least {} axes, not {}", count, x.shape());
  Sizes sizes = dims(x);
  sizes.erase(sizes.begin(), sizes.begin() + count);
  sizes.insert(sizes.begin(), count_along(x, axis_range(0, count), i64));
  return reshape(x, sizes);
}

Translators indexing_ops() { return kOps; }

}  // namespace freshet::internal::onnx
