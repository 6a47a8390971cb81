// Attention layers: heads, rotary positions and the key-value cache.
#include "ops/defs/products/attention.h"

#include <cmath>

#include "ops/nn/layer.h"

namespace freshet::nn {

using namespace internal;

namespace {

Value attend_along(int axis, const Value& queries, const Value& keys, const Value& values,
                   const AttentionOptions& options, const Check& check) {
  check(options.dropout >= 0 && options.dropout < 1,
        "the dropout must be at least 0 and below 1, not {}", options.dropout);
  const auto with_rate = [&](double rate) {
    return attend(queries, keys, values, options.mask, {axis, options.causal, rate, options.scale});
  };
  if (options.dropout == 0) return with_rate(0);
  return by_mode(
      options.training, [&] { return with_rate(options.dropout); }, [&] { return with_rate(0); });
}

/// `x` with an axis cut into `count` parts, as two axes.
Value parted(const Value& x, int axis, std::int64_t count, const Check& check) {
  const std::int64_t size = x.shape()[axis];
  check(size < 0 || size % count == 0, "{} does not divide into {} heads", x.shape(), count);
  Sizes sizes = dims(x);
  sizes[axis] = size < 0 ? Size(dim(x, axis, i64) / count) : Size(size / count);
  sizes.insert(sizes.begin() + axis, count);
  return reshape(x, sizes);
}

Value both(const Value& mask, const Value& more) { return mask.defined() ? mask && more : more; }

/// Gives which places of the cache each query may see.
Value append(KeyValueCache& cache, const Value& keys, const Value& values, const Value& queries,
             bool causal) {
  Graph& graph = keys.graph();
  if (!cache.length.defined()) cache.length = graph.constant(std::int64_t{0});
  const Value start = cache.length;
  cache.length = start + dim(keys, 1, start.dtype());
  const Value fits =
      assert_that(cast(cache.length, i64) <= size_value(graph, cache.capacity, "a cache"),
                  "the key-value cache is full");
  for (const auto& [held, fresh] : {std::pair(&cache.keys, keys), {&cache.values, values}}) {
    Sizes sizes = dims(fresh);
    sizes[1] = cache.capacity;
    *held = update_at(held->defined() ? *held : zeros(graph, sizes, fresh.dtype()), 1,
                      with_dependencies({fits}, start), fresh);
  }
  const Value places = range(graph, dim(cache.keys, 1, i64), start.dtype());
  if (!causal) return places < cache.length;
  const Value count = dim(queries, 1, start.dtype());
  return places <= expand_dims(range(graph, count, start.dtype()) + (cache.length - count), 1);
}

}  // namespace

Value attention(const Arg& queries, const Arg& keys, const Arg& values,
                const AttentionOptions& options) {
  const Check check(queries, "attention");
  check.floats(queries);
  if (const Value& mask = options.mask;
      mask.defined() && std::min(queries.rank(), keys.rank()) >= 2) {
    // Broadcasting would silently take the batch of a [batch, keys] mask for the queries.
    check(mask.dtype() == boolean && mask.rank() == queries.rank(),
          "the mask must be bools with all the axes of the scores {}, not {}; expand_dims adds one",
          queries.shape().with(-1, keys.shape()[-2]), port_of(mask).type());
  }
  Values operands{queries, keys, values, options.mask};
  if (options.mask.defined() && queries.rank() >= 2 && queries.shape()[-2] == 1 &&
      options.mask.shape()[-2] != 1) {
    Sizes sizes = dims(queries);
    sizes[queries.rank() - 2] = dim(options.mask, -2, i64);
    operands[0] = broadcast_to(queries, sizes);
  }
  // The values alone may have fewer or more leading axes than the others.
  const int rank = std::max(queries.rank(), values.rank());
  for (Value& x : operands) {
    while (x.defined() && x.rank() >= 2 && x.rank() < rank && queries.rank() == keys.rank())
      x = expand_dims(x, 0);
  }
  AttentionOptions how = options;
  how.mask = operands[3];
  return attend_along(rank - 2, operands[0], operands[1], operands[2], how, check);
}

Value rotary_angles(const Arg& positions, std::int64_t width, double base) {
  Check(positions, "rotary_angles")(
      width > 0 && width % 2 == 0 && base > 0,
      "the width ({}) must be even, and it and the base ({}) positive", width, base);
  std::vector<double> frequencies;
  for (std::int64_t i = 0; i < width; i += 2)
    frequencies.push_back(std::pow(base, -static_cast<double>(i) / static_cast<double>(width)));
  return expand_dims(cast(positions, f64), -1) * positions.graph().constant(frequencies);
}

Value rotary(const Arg& x, const Arg& angles) {
  Check(x, "rotary")(x.rank() == 4 && angles.rank() == 3,
                     "it takes [batch, count, heads, width] and angles of [batch or 1, count, "
                     "width / 2], not {} and {}",
                     x.shape(), angles.shape());
  const Value cosines = cast(cos(expand_dims(angles, 2)), x.dtype());
  const Value sines = cast(sin(expand_dims(angles, 2)), x.dtype());
  const Values halves = split(x, 2, -1);
  return concat(
      {(halves[0] * cosines) - (halves[1] * sines), (halves[1] * cosines) + (halves[0] * sines)},
      -1);
}

// Heads stay where they are: [batch, count, key heads, group, width].
Value attend_heads(const Arg& queries, const Arg& keys, const Arg& values,
                   const HeadOptions& options) {
  const Check check(queries, "attend_heads");
  const std::int64_t key_heads = options.key_heads.value_or(options.heads);
  check(key_heads > 0 && options.heads > 0 && options.heads % key_heads == 0,
        "{} heads cannot share {} key heads", options.heads, key_heads);
  check(queries.rank() == 3 && keys.rank() == 3 && values.rank() == 3,
        "it takes arrays of [batch, count, heads · width], not {}, {} and {}", queries.shape(),
        keys.shape(), values.shape());
  const auto headed = [&](const Value& x, std::int64_t heads) {
    const Value cut = parted(narrowed(x), 2, heads, check);
    return options.angles.defined() ? rotary(cut, options.angles) : cut;
  };
  Value k = headed(keys, key_heads);
  Value v = parted(narrowed(values), 2, key_heads, check);
  AttentionOptions how = options.attention;
  if (how.mask.defined()) {
    check(how.mask.dtype() == boolean && how.mask.rank() == 4,
          "the mask must be bools of [batch, heads, queries, keys], with 1 for any size to repeat, "
          "not {}",
          port_of(how.mask).type());
    Sizes sizes = dims(how.mask);
    sizes[1] = how.mask.shape()[1] == 1 ? 1 : options.heads;
    how.mask =
        parted(broadcast_to(how.mask, sizes), 1, std::min(sizes[1].number, key_heads), check);
  }
  if (const Value& present = options.present; present.defined()) {
    check(present.dtype() == boolean && present.rank() == 2,
          "`present` must be bools of [batch, keys], not {}", port_of(present).type());
    how.mask =
        both(how.mask, reshape(present, {dim(present, 0, i64), 1, 1, 1, dim(present, 1, i64)}));
  }
  if (options.cache != nullptr) {
    how.mask =
        both(how.mask, append(*options.cache, k, v, queries, std::exchange(how.causal, false)));
    while (how.mask.rank() < 5) how.mask = expand_dims(how.mask, 0);
    k = options.cache->keys;
    v = options.cache->values;
  }
  const Value q = parted(headed(queries, options.heads), 2, key_heads, check);
  return flatten(attend_along(1, q, expand_dims(k, 3), expand_dims(v, 3), how, check), 2);
}

Value multi_head_attention(const Arg& x, const HeadOptions& heads,
                           const MultiHeadOptions& options) {
  const Check check(x, "multi_head_attention");
  const auto scope = x.graph().layer_scope("attention", options.name);
  const std::int64_t width = channels_of(x, check);
  check(heads.heads > 0 && width % heads.heads == 0, "a width of {} does not divide into {} heads",
        width, heads.heads);
  const auto project = [&](const Value& from, std::int64_t units, const char* name) {
    return dense(from, units, {name, options.bias, options.kernel_initializer});
  };
  const Value context = options.context.defined() ? options.context : x;
  const std::int64_t key_width = width / heads.heads * heads.key_heads.value_or(heads.heads);
  const Value queries = project(x, width, "q_proj");
  const Value keys = project(context, key_width, "k_proj");
  const Value values = project(context, key_width, "v_proj");
  return project(attend_heads(queries, keys, values, heads), width, "out_proj");
}

}  // namespace freshet::nn
