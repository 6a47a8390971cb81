// Norms.
#include "core/build/scopes.h"
#include "ops/nn/layer.h"
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

double epsilon_of(C c) { return c.real("epsilon", 1e-5); }
Value wide_input(C c, std::size_t input, const Value& like) {
  return cast(c.plain(input), like.dtype());
}

Terms batch_normalization(C c) {
  require(c.flag("spatial", true), "statistics for each position are not supported");
  const Layout layout = c[0].rank() > 1 ? channels_last(c[0].rank()) : Layout{0};
  const Value x = in_f32_if_half(c[0].in(layout));
  const Value gamma = wide_input(c, 1, x);
  const Value beta = wide_input(c, 2, x);
  // The layer updates the statistics if they are variables of its dtype.
  std::vector<Variable> statistics;
  for (const std::size_t input : {3, 4}) {
    Weight* weight = c.has(input) ? c.inputs[input].weight : nullptr;
    if (weight != nullptr) weight->trainable = false;
    if (c[input].weight != nullptr && weight->is_variable && weight->variable.dtype() == x.dtype())
      statistics.push_back(weight->variable);
  }
  const Weight* scale = c[1].weight;
  const bool frozen =
      scale != nullptr && scale->is_variable && is_frozen(graph_of(x), scale->variable.name());
  const bool in_training = c.flag("training_mode") || (c.opset < 14 && c.gives(1));
  const nn::Training training = frozen ? false : c.importer.training.value_or(in_training);
  const double decay = c.real("momentum", 0.9);
  const Axes rows = axis_range(0, x.rank() - 1);
  const auto with_moments = [&](const Value& mean, const Value& variance) {
    return ((x - mean) * (gamma * rsqrt(variance + epsilon_of(c)))) + beta;
  };
  const Value old_mean = wide_input(c, 3, x);
  const Value old_variance = wide_input(c, 4, x);
  Value y;
  if (statistics.size() == 2) {
    const std::string& name = statistics[0].name();
    const auto scope = c.graph().scope("/" + name.substr(0, name.find_last_of("./")));
    y = batch_norm(x, {gamma, beta, statistics[0], statistics[1]}, training,
                   {.decay = decay, .epsilon = epsilon_of(c)});
  } else {
    y = by_mode(
        training, [&] { return with_moments(mean(x, rows), variance(x, rows)); },
        [&] { return with_moments(old_mean, old_variance); });
  }
  const Term result(cast(y, c[0].dtype()), layout);
  if (!c.gives(1) && !c.gives(2)) return result;
  const auto moved = [&](const Value& old, const Value& now) {
    return cast((old * decay) + (now * (1 - decay)), c[3].dtype());
  };
  return {result, moved(old_mean, mean(x, rows)), moved(old_variance, variance(x, rows))};
}

template <bool Centers>
Terms layer_normalization(C c) {
  const Term& x = c[0];
  const int first = x.axis(c.integer("axis", -1));
  const Shape rows = x.shape().axes(first, x.rank());
  const auto fits = [&](std::size_t input) {
    return !c.has(input) || (c[input].shape() == rows && rows.known());
  };
  Terms results;
  if (fits(1) && fits(2)) {
    results = normalized(x, first, x.rank() - 1, flatten(c.plain(1), 0),
                         c.has(2) ? flatten(c.plain(2), 0) : Value(), epsilon_of(c), Centers);
  } else {
    const Value y =
        normalized(x, first, x.rank() - 1, {}, {}, epsilon_of(c), Centers).plain() * c.plain(1);
    results = c.has(2) ? y + c.plain(2) : y;
  }
  if (!c.gives(1) && !c.gives(2)) return results;
  const Value wide = cast(x.plain(), dtype_from(c.integer("stash_type", 1)));
  const Axes axes = axis_range(first, x.rank());
  return {results[0], mean(wide, axes, true), rsqrt(variance(wide, axes, true) + epsilon_of(c))};
}

Terms group_normalization(C c) {
  const std::int64_t channels = c[0].shape()[c[0].axis(1)];
  const std::int64_t groups =
      c.integer("num_groups", channels < 0 ? c[1].shape().elements() : channels);
  const Term unit =
      normalized_groups(c[0].with(in_f32_if_half(c[0].stored)), groups, epsilon_of(c));
  const auto for_channels = [&](std::size_t input) {
    Value given = wide_input(c, input, unit.stored);
    if (c.operation.op != "GroupNormalization" || c.opset >= 21) return given;
    // Before that opset there is one for each group.
    const Value count = dim(unit.stored, -1, i64);
    return gather(given, range(c.graph(), count, i64) / (count / dim(given, 0, i64)));
  };
  return unit.with(cast((unit.stored * for_channels(1)) + for_channels(2), c[0].dtype()));
}

Terms lp_normalization(C c) {
  const Value& x = c[0].stored;
  const int place = c[0].place(c.integer("axis", -1));
  const std::int64_t power = c.integer("p", 2);
  require(power == 1 || power == 2, "its p must be 1 or 2");
  return c[0].with(
      divide_no_nan(x, power == 1 ? sum(abs(x), place, true) : sqrt(sum(x * x, place, true))));
}

Terms mean_variance_normalization(C c) {
  std::vector<int> places;
  for (const std::int64_t axis : c.get<Ints>("axes", Ints{0, 2, 3}))
    places.push_back(c[0].place(axis));
  const Value& x = c[0].stored;
  return c[0].with((x - mean(x, places, true)) /
                   (sqrt(variance(x, places, true)) + c.real("epsilon", 1e-9)));
}

Terms local_response(C c) {
  const Layout layout = channels_last(c[0].rank());
  const Value x = in_f32_if_half(c[0].in(layout));
  const std::int64_t size = c.integer("size");
  const Value lines = reshape(x * x, {-1, dim(x, -1, i64), 1});
  const Value means =
      avg_pool1d(lines, size, {.strides = 1, .padding = Padding::same, .count_padding = true});
  const Value base = (reshape(means, dims(x)) * c.real("alpha", 1e-4)) + c.real("bias", 1);
  return Term(cast(x / pow(base, c.real("beta", 0.75)), c[0].dtype()), layout);
}

constexpr std::array kOps = std::to_array<Translator>({
    {"BatchNormalization", "epsilon momentum spatial training_mode", batch_normalization},
    {"GroupNormalization", "epsilon num_groups stash_type", group_normalization},
    {"InstanceNormalization", "epsilon", group_normalization},
    {"LRN", "alpha beta bias size", local_response},
    {"LayerNormalization", "axis epsilon stash_type", layer_normalization<true>},
    {"LpNormalization", "axis p", lp_normalization},
    {"MeanVarianceNormalization", "axes epsilon", mean_variance_normalization},
    {"RMSNormalization", "axis epsilon stash_type", layer_normalization<false>},
});

}  // namespace

Term normalized(const Term& x, int first, int last, const Value& gamma, const Value& beta,
                double epsilon, bool centers) {
  Layout layout = x.layout;
  for (int axis = first; axis <= last; ++axis) layout = with_last(layout, axis);
  const Value wide = in_f32_if_half(x.in(layout));
  const Check check(wide, "a norm");
  check.floats(wide);
  const Value rows = first == last ? wide : flatten(wide, x.rank() - 1 - last + first);
  const Sizes width{dim(rows, -1, i64)};
  const auto vector = [&](const Value& given, int otherwise) {
    return given.defined() ? cast(given, wide.dtype())
                           : full(wide.graph(), width, otherwise, wide.dtype());
  };
  const Value y = row_norm(rows, vector(gamma, 1), vector(beta, 0), epsilon, centers);
  return {cast(first == last ? y : reshape(y, dims(wide)), x.dtype()), layout};
}

Term normalized_groups(const Term& x, std::int64_t groups, double epsilon) {
  const Layout layout = channels_last(x.rank());
  return {cast(normalize_groups(in_f32_if_half(x.in(layout)), groups, epsilon), x.dtype()), layout};
}

Translators norm_ops() { return kOps; }

}  // namespace freshet::internal::onnx
