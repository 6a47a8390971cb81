// The op table: attention in heads, rotary positions, the cache, and CTC.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/ops/op_table.h"

namespace op_table {
namespace {

using Numbers = std::vector<double>;

struct Heads {
  std::int64_t heads;
  std::int64_t key_heads;
  bool causal;
};

/// Of queries, keys and values [batch, count, heads · width], and perhaps which keys are present.
ref::Array attended(Ref x, Heads h) {
  const std::int64_t m = x[0].shape[1];
  const std::int64_t n = x[1].shape[1];
  const std::int64_t width = x[0].shape[2] / h.heads;
  const auto shared = [&](std::int64_t head) { return head / (h.heads / h.key_heads) * width; };
  const ref::Array shares = ref::tabulate({x[0].shape[0], h.heads, m, n}, [&](At at) {
    if ((h.causal && at[3] > at[2] + n - m) || (x.size() > 3 && x[3]({at[0], at[3]}) == 0))
      return 0.0;
    const double* query = &x[0].data[x[0].offset({at[0], at[2], at[1] * width})];
    const double* key = &x[1].data[x[1].offset({at[0], at[3], shared(at[1])})];
    return std::exp(std::inner_product(query, query + width, key, 0.0) / std::sqrt(width));
  });
  return ref::tabulate(x[0].shape, [&](At at) {
    const std::size_t row = shares.offset({at[0], at[2] / width, at[1], 0});
    const std::size_t column = x[2].offset({at[0], 0, shared(at[2] / width) + (at[2] % width)});
    double total = 0;
    double weighted = 0;
    for (std::int64_t j = 0; j < n; ++j) {
      total += shares.data[row + j];
      weighted += shares.data[row + j] * x[2].data[column + (j * x[2].shape[2])];
    }
    return total == 0 ? 0 : weighted / total;
  });
}

fr::nn::HeadOptions options_for(In x, Heads h) {
  return {.heads = h.heads,
          .key_heads = h.key_heads,
          .present = x.size() > 3 ? x[3] : fr::Value(),
          .attention = {.causal = h.causal}};
}

void add_head_rows(Table& t) {
  const auto add = [&](const char* name, Heads h, const ref::Index& sizes, bool padded) {
    const Input keys = real({sizes[0], sizes[2], h.key_heads * sizes[3]});
    std::vector<Input> inputs{real({sizes[0], sizes[1], h.heads * sizes[3]}), keys, keys};
    if (padded) inputs.push_back(flags({sizes[0], sizes[2]}));
    t.add(
        name, inputs,
        [h](In x) { return fr::nn::attend_heads(x[0], x[1], x[2], options_for(x, h)); },
        [h](Ref x) { return attended(x, h); });
  };
  // The sizes are the batch, queries, keys and width.
  add("heads", {2, 2, false}, {2, 3, 4, 2}, false);
  add("heads_causal_padded", {2, 2, true}, {3, 7, 7, 2}, true);
  add("heads_grouped_decoding", {4, 2, true}, {2, 1, 5, 3}, true);
  add("heads_more_queries", {1, 1, true}, {1, 5, 3, 2}, false);
  add("heads_without_keys", {1, 1, false}, {2, 3, 0, 2}, false);
  add("heads_in_tiles", {2, 1, true}, {2, 70, 201, 19}, true);
  add("one_long_head", {1, 1, true}, {1, 530, 530, 8}, false);
  const std::vector<Input> three(3, real({2, 4, 4}));
  const auto cached = [](std::int64_t capacity) {
    return [capacity](In x) {
      fr::nn::KeyValueCache cache{capacity};
      fr::Values parts;
      for (const fr::Range& range : {fr::Range{0, 3}, fr::Range{3}}) {
        parts.push_back(fr::nn::attend_heads(
            fr::slice(x[0], 1, range), fr::slice(x[1], 1, range), fr::slice(x[2], 1, range),
            {.heads = 2, .cache = &cache, .attention = {.causal = true}}));
      }
      return fr::concat(parts, 1);
    };
  };
  t.add("key_value_cache", three, cached(12), [](Ref x) { return attended(x, {2, 2, true}); });
  t.reject("key_value_cache_full", three, cached(3), "cache is full");
  t.reject(
      "heads_that_do_not_share", three,
      [](In x) { return fr::nn::attend_heads(x[0], x[1], x[2], {4, 3}); }, "cannot share");
  // The result is linear in the values, so their gradient is what each gives on its own.
  t.add(
      "attention_gradient", three,
      [](In x) {
        return fr::gradients(
            fr::sum(fr::nn::attend_heads(x[0], x[1], x[2], options_for(x, {2, 2, true}))),
            {x[2]})[0];
      },
      [](Ref x) {
        return ref::gradient([](Ref y) { return attended(y, {2, 2, true}); }, x, 2,
                             ref::tabulate(x[0].shape, [](At) { return 1; }));
      });
}

/// Adds up the chance of every path that spells the labels. The last two inputs are lengths.
ref::Array spelled(Ref x) {
  const ref::Array logs = ref::log_softmax(x[0], 2);
  return ref::tabulate({x[0].shape[0]}, [&](At example) {
    Numbers wanted;
    for (std::int64_t i = 0; i < std::llround(x[3](example)); ++i)
      wanted.push_back(x[1]({example[0], i}));
    double chance = 0;
    ref::for_each_index(ref::Index(std::llround(x[2](example)), x[0].shape[2]), [&](At path) {
      Numbers said;
      double total = 0;
      for (std::int64_t i = 0; i < std::ssize(path); ++i) {
        total += logs({example[0], i, path[i]});
        if (path[i] != 0 && (i == 0 || path[i] != path[i - 1]))
          said.push_back(static_cast<double>(path[i]));
      }
      if (said == wanted) chance += std::exp(total);
    });
    return -std::log(chance);
  });
}

}  // namespace

void add_sequence_rows(Table& t) {
  add_head_rows(t);
  t.add(
      "rotary", {real({2, 3, 2, 4}), integer({2, 3}, 0, 9)},
      [](In x) { return fr::nn::rotary(x[0], fr::nn::rotary_angles(x[1], 4, 16)); },
      [](Ref x) {
        return ref::tabulate(x[0].shape, [&](At at) {
          const double angle = x[1]({at[0], at[1]}) / (at[3] % 2 == 0 ? 1 : 4);
          const double other = x[0]({at[0], at[1], at[2], (at[3] + 2) % 4});
          return (x[0](at) * std::cos(angle)) + ((at[3] < 2 ? -other : other) * std::sin(angle));
        });
      });
  const Build ctc = [](In x) { return fr::nn::ctc_loss(x[0], x[1], {x[2], x[3]}); };
  t.add("ctc_loss",
        {real({5, 4, 3}), integer({5, 2}, 1, 3), integer({5}, 3, 5), integer({5}, 0, 3)}, ctc,
        spelled);
  t.reject("ctc_blank_label",
           {real({1, 4, 3}), integer({1, 2}, 0, 1), integer({1}, 4, 5), integer({1}, 2, 3)}, ctc,
           "a label is the blank");
  t.reject("ctc_length",
           {real({1, 4, 3}), integer({1, 2}, 1, 3), integer({1}, 5, 6), integer({1}, 2, 3)}, ctc,
           "too long");
}

}  // namespace op_table
