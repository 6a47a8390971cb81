// The op table: ops that make, reshape, cut and index arrays, and loops over them.
#include <cmath>

#include "ops/defs/internal.h"
#include "tests/ops/op_table.h"

namespace op_table {
namespace {

ref::Function reshaped(const ref::Index& shape) {
  return [shape](Ref x) { return ref::Array{shape, x[0].data}; };
}

/// The array of `shape` whose element `at` is the input's at `first + at * step`, or else `fill`.
ref::Function strided(const ref::Index& shape, const ref::Index& first, const ref::Index& step,
                      double fill = 0) {
  return [=](Ref x) {
    return ref::tabulate(shape, [&](ref::Index at) {
      for (std::size_t i = 0; i < at.size(); ++i) {
        at[i] = first[i] + (at[i] * step[i]);
        if (at[i] < 0 || at[i] >= x[0].shape[i]) return fill;
      }
      return x[0](at);
    });
  };
}

void add_shape_rows(Table& t) {
  t.add(
      "reshape", {real({2, 3, 4})}, [](In x) { return fr::reshape(x[0], {4, -1}); },
      reshaped({4, 6}));
  t.add(
      "reshape_by_dim", {real({2, 3, 4})},
      [](In x) { return fr::reshape(x[0], {-1, fr::dim(x[0], 1)}); }, reshaped({8, 3}));
  t.add(
      "reshape_by_value", {real({2, 6})},
      [](In x) { return fr::reshape(x[0], {fr::dim(x[0], 0) * 2, 3}); }, reshaped({4, 3}));
  t.add(
      "reshape_empty", {real({0, 3})}, [](In x) { return fr::reshape(x[0], {-1, 5}); },
      reshaped({0, 5}));
  t.add("flatten", {real({2, 3, 4})}, [](In x) { return fr::flatten(x[0]); }, reshaped({2, 12}));
  t.add(
      "flatten_empty", {real({0, 3, 4})}, [](In x) { return fr::flatten(x[0]); },
      reshaped({0, 12}));
  t.add(
      "expand_dims", {real({2, 3})}, [](In x) { return fr::expand_dims(x[0], -2); },
      reshaped({2, 1, 3}));
  t.add("squeeze", {real({2, 1, 3})}, [](In x) { return fr::squeeze(x[0], 1); }, reshaped({2, 3}));
  t.reject(
      "reshape_count", {real({2, 3})}, [](In x) { return fr::reshape(x[0], {4, -1}); },
      "cannot reshape [2, 3]");
  t.reject(
      "reshape_two_open", {real({2, 3})}, [](In x) { return fr::reshape(x[0], {-1, -1}); },
      "only one size can be -1");
  t.reject(
      "squeeze_wide", {real({2, 3})}, [](In x) { return fr::squeeze(x[0], 1); }, "not of size 1");
  t.reject(
      "negative_size", {integer({}, -3, -2)}, [](In x) { return fr::zeros(x[0].graph(), {x[0]}); },
      "a size cannot be -3");

  for (const ref::Index& to : {ref::Index{2, 3, 4}, {0, 3, 4}, {300, 3, 100}}) {
    t.add(
        "broadcast_" + std::to_string(to[0]), {real({3, 1})},
        [to](In x) { return fr::broadcast_to(x[0], fr::Shape(to)); },
        [to](Ref x) { return ref::tabulate(to, x[0]); });
  }
  t.reject(
      "broadcast_down", {real({3, 2})}, [](In x) { return fr::broadcast_to(x[0], {3, 1}); },
      "cannot broadcast [3, 2] to [3, 1]");
  t.add(
      "ones_like", {real({2, 3})}, [](In x) { return fr::ones_like(x[0]); },
      [](Ref x) { return ref::tabulate(x[0].shape, [](At) { return 1; }); });
  t.add(
      "dim", {real({2, 5})}, [](In x) { return fr::dim(x[0], -1); },
      [](Ref) { return ref::Array{{}, {5}}; });
  t.add(
      "range", {real({4})}, [](In x) { return fr::range(x[0].graph(), fr::dim(x[0], 0)); },
      [](Ref) { return ref::Array{{4}, {0, 1, 2, 3}}; });
  t.add(
      "one_hot", {integer({7}, -1, 5)}, [](In x) { return fr::one_hot(x[0], 4); },
      [](Ref x) {
        return ref::tabulate(
            {7, 4}, [&](At at) { return x[0]({at[0]}) == static_cast<double>(at[1]) ? 1 : 0; });
      });
}

void add_layout_rows(Table& t) {
  for (const ref::Index& shape : {ref::Index{2, 3, 4}, {0, 3, 4}, {50, 40, 35}}) {
    const std::string size = std::to_string(shape[0]);
    t.add(
        "transpose_" + size, {real(shape)}, [](In x) { return fr::transpose(x[0], {2, 0, -2}); },
        [](Ref x) { return ref::permute(x[0], {2, 0, 1}); });
    t.add(
        "concat_" + size,
        {real(shape), real({shape[0], 0, shape[2]}), real({shape[0], 2, shape[2]})},
        [](In x) { return fr::concat(x, -2); }, [](Ref x) { return ref::concat(x, 1); });
    t.add(
        "reverse_" + size, {real(shape)}, [](In x) { return fr::reverse(x[0], 1); },
        strided(shape, {0, shape[1] - 1, 0}, {1, -1, 1}));
    t.add(
        "pad_" + size, {real(shape)},
        [](In x) { return fr::pad(x[0], {{1, 0}, {0, 2}, {3, 1}}, 0.5); },
        strided({shape[0] + 1, shape[1] + 2, shape[2] + 4}, {-1, 0, -3}, {1, 1, 1}, 0.5));
  }
  t.add(
      "transpose_default", {real({2, 3})}, [](In x) { return fr::transpose(x[0]); },
      [](Ref x) { return ref::permute(x[0], {1, 0}); });
  t.add(
      "transpose_bytes", {integer({2, 3}, 0, 99, fr::u8)}, [](In x) { return fr::transpose(x[0]); },
      [](Ref x) { return ref::permute(x[0], {1, 0}); });
  t.add(
      "stack_values", {real({3}), real({3})}, [](In x) { return fr::stack(x, 1); },
      [](Ref x) { return ref::tabulate({3, 2}, [&](At at) { return x[at[1]]({at[0]}); }); });
  t.add(
      "split_equal", {real({2, 6})}, [](In x) { return fr::split(x[0], 3, -1)[1]; },
      strided({2, 2}, {0, 2}, {1, 1}));
  t.add(
      "split_sizes", {real({6, 2})}, [](In x) { return fr::split(x[0], {1, 0, 5}, 0)[2]; },
      strided({5, 2}, {1, 0}, {1, 1}));
  t.add(
      "split_one_size", {real({4})}, [](In x) { return fr::split(x[0], {4}, 0)[0]; },
      reshaped({4}));
  t.add(
      "split_empty", {real({0, 6})}, [](In x) { return fr::split(x[0], 2, 1)[1]; },
      reshaped({0, 3}));
  t.add(
      "slice", {real({5, 7})}, [](In x) { return fr::slice(x[0], {{1, -1}, {-6, 99, 2}}); },
      strided({3, 3}, {1, 1}, {1, 2}));
  t.add(
      "slice_backwards", {real({7})}, [](In x) { return fr::slice(x[0], 0, {5, 0, -2}); },
      strided({3}, {5}, {-2}));
  // That number, as one that only the run knows.
  const auto computed = [](In x, int number) { return x.back() + number; };
  const Input zero = integer({}, 0, 1);
  t.add(
      "slice_computed", {real({5, 7}), zero},
      [=](In x) { return fr::slice(x[0], {{1, computed(x, -1)}, {computed(x, -6), 99, 2}}); },
      [](Ref x) {
        return ref::tabulate({3, 3}, [&](At i) { return x[0]({i[0] + 1, 1 + (2 * i[1])}); });
      });
  t.add(
      "slice_computed_backwards", {real({7}), zero},
      [=](In x) { return fr::slice(x[0], 0, {computed(x, 9), computed(x, 0), -2}); },
      [](Ref x) { return ref::tabulate({3}, [&](At i) { return x[0]({6 - (2 * i[0])}); }); });
  t.add(
      "slice_computed_nothing", {real({4, 2}), zero},
      [=](In x) { return fr::slice(x[0], 0, {computed(x, 3), 1}); },
      [](Ref) { return ref::Array{{0, 2}, {}}; });
  t.add(
      "slice_to_another_size", {real({6}), real({4})},
      [](In x) { return fr::slice(x[0], 0, {.end = fr::dim(x[1], 0)}) * x[1]; },
      [](Ref x) { return ref::tabulate({4}, [&](At i) { return x[0](i) * x[1](i); }); });
  t.add(
      "pad_computed", {real({2, 3}), zero},
      [=](In x) { return fr::pad(x[0], {{computed(x, 1), 0}, {2, computed(x, 2)}}, 0.5); },
      [](Ref x) {
        return ref::tabulate({3, 7}, [&](At i) {
          return i[0] >= 1 && i[1] >= 2 && i[1] < 5 ? x[0]({i[0] - 1, i[1] - 2}) : 0.5;
        });
      });
  t.reject(
      "pad_computed_negative", {real({5}), zero},
      [=](In x) { return fr::pad(x[0], {{computed(x, -1), 0}}); }, "a size cannot be -1");
  t.reject(
      "slice_at_a_float", {real({5}), real({})}, [](In x) { return fr::slice(x[0], 0, {x[1]}); },
      "must be an integer scalar");
  t.add(
      "slice_nothing", {real({4, 2})}, [](In x) { return fr::slice(x[0], 0, {3, 1}); },
      strided({0, 2}, {0, 0}, {1, 1}));
  t.add(
      "unslice", {real({7}), real({3})},
      [](In x) { return fr::gradients({fr::slice(x[0], 0, {5, 0, -2})}, {x[0]}, {x[1]})[0]; },
      [](Ref x) { return ref::gradient(strided({3}, {5}, {-2}), x, 0, x[1]); });
  t.reject(
      "transpose_twice", {real({2, 3})}, [](In x) { return fr::transpose(x[0], {0, 0}); },
      "each axis of [2, 3] once");
  t.reject(
      "concat_shapes", {real({2, 3}), real({3, 2})}, [](In x) { return fr::concat(x, 0); },
      "cannot join [2, 3] and [3, 2]");
  t.reject("concat_axis", {real({2, 3})}, [](In x) { return fr::concat(x, 2); }, "no axis 2");
  t.reject(
      "split_uneven", {real({5})}, [](In x) { return fr::split(x[0], 2, 0)[0]; },
      "cannot split axis 0 of [5]");
  t.reject(
      "slice_step", {real({5})}, [](In x) { return fr::slice(x[0], 0, {.step = 0}); },
      "a step cannot be 0");
  t.reject(
      "pad_negative", {real({5})}, [](In x) { return fr::pad(x[0], {{-1, 0}}); },
      "cannot be negative");
}

void add_indexing_rows(Table& t) {
  struct Variant {
    std::string name;
    ref::Index shape;
    ref::Index indices;
    ref::Index updates;
    int axis;
    fr::DType dtype;
  };
  for (const Variant& v :
       std::vector<Variant>{{"rows", {4, 3}, {2, 3}, {2, 3, 3}, 0, fr::i32},
                            {"middle", {2, 3, 2}, {5}, {2, 5, 2}, 1, fr::i64},
                            {"scalar", {3, 2}, {}, {3}, 1, fr::u8},
                            {"empty", {3, 2}, {0}, {0, 2}, 0, fr::i32},
                            {"large", {90, 70}, {1100}, {1100, 70}, 0, fr::i32}}) {
    const Input indices = integer(v.indices, 0, static_cast<double>(v.shape[v.axis]), v.dtype);
    const std::vector<Input> inputs{real(v.shape), indices, real(v.updates)};
    const int axis = v.axis;
    t.add(
        "gather_" + v.name, {real(v.shape), indices},
        [axis](In x) { return fr::gather(x[0], x[1], axis); },
        [axis](Ref x) { return ref::gather(x[0], x[1], axis); });
    t.add(
        "scatter_" + v.name, inputs, [axis](In x) { return fr::scatter(x[0], x[1], x[2], axis); },
        [axis](Ref x) { return ref::scatter(x[0], x[1], x[2], axis, false); });
    t.add(
        "scatter_add_" + v.name, inputs,
        [axis](In x) { return fr::scatter_add(x[0], x[1], x[2], axis); },
        [axis](Ref x) { return ref::scatter(x[0], x[1], x[2], axis, true); });
  }
  t.add(
      "scatter_one_value", {real({4, 3}), integer({2}, 0, 4), real({})},
      [](In x) { return fr::scatter(x[0], x[1], x[2]); },
      [](Ref x) { return ref::scatter(x[0], x[1], x[2], 0, false); });
  t.reject(
      "gather_past_end", {real({3})}, [](In x) { return fr::gather(x[0], 3); },
      "index 3, at position 0, is outside [0, 3)");
  t.reject(
      "gather_from_nothing", {real({0})}, [](In x) { return fr::gather(x[0], 0); },
      "is outside [0, 0)");
  t.reject(
      "gather_by_float", {real({3})}, [](In x) { return fr::gather(x[0], x[0]); },
      "indices must be integers");
  t.reject(
      "scatter_negative", {real({3})}, [](In x) { return fr::scatter(x[0], -1, 0); }, "index -1");
  t.reject(
      "scatter_shapes", {real({3, 2}), real({3})}, [](In x) { return fr::scatter(x[0], 0, x[1]); },
      "need updates of shape [2], not [3]");
}

void add_loop_rows(Table& t) {
  for (const std::int64_t count : {0, 1, 4}) {
    for (const bool reverse : {false, true}) {
      t.add(
          "scan_" + std::to_string(count) + (reverse ? "_reverse" : ""),
          {real({count, 3}), real({3}), real({3})},
          [reverse](In x) {
            // With no iteration, only the graph can say how large a row would be.
            const auto body = [&](const fr::Value& h, const fr::Value& row) {
              return fr::reshape(fr::tanh((h * x[2]) + row), {3});
            };
            return fr::scan(body, x[0], x[1], {.reverse = reverse});
          },
          [count, reverse](Ref x) {
            return ref::tabulate({count, 3}, [&](At at) {
              double h = x[1](at);
              for (std::int64_t i = 0; i <= (reverse ? count - 1 - at[0] : at[0]); ++i) {
                h = std::tanh((h * x[2](at)) + x[0]({reverse ? count - 1 - i : i, at[1]}));
              }
              return h;
            });
          });
    }
  }
  t.add(
      "shape_check", {real({3, 2}), real({3, 2})},
      [](In x) {
        return fr::internal::expect_shape(x[0], fr::internal::shape_of(x[1]), "it") * x[1];
      },
      [](Ref x) { return ref::map(x, [](const double* v) { return v[0] * v[1]; }); });
  t.add(
      "list_arithmetic", {real({3, 2}), real({3, 2})},
      [](In x) {
        using namespace fr::internal;
        const fr::Value shape = shape_of(x[0]);
        const fr::Value a = unstack_list(x[0], shape);
        return stack_list(add_gradients(add_gradients(a, zero_gradient(a, x[0].dtype())),
                                        unstack_list(x[1], shape)),
                          shape);
      },
      [](Ref x) { return ref::map(x, [](const double* v) { return v[0] + v[1]; }); });
  t.reject(
      "scan_lengths", {real({3}), real({4})},
      [](In x) { return fr::map_fn([](In rows) { return rows; }, x)[1]; },
      "4 rows, but the loop has 3");
}

/// The first two moments of 200,000 draws, in tenths.
void add_random_rows(Table& t) {
  const auto tenths = [](const fr::Value& draws) {
    const fr::Value wide = fr::cast(draws, fr::f64);
    return fr::floor((fr::stack({fr::mean(wide), fr::mean(fr::square(wide))}) * 10) + 0.5);
  };
  t.add(
      "random_uniform", {real({})},
      [=](In x) { return tenths(fr::random_uniform(x[0].graph(), {200'000}, x[0].dtype())); },
      [](Ref) { return ref::Array{{2}, {5, 3}}; });
  t.add(
      "random_normal", {real({})},
      [=](In x) { return tenths(fr::random_normal(x[0].graph(), {200'000}, x[0].dtype())); },
      [](Ref) { return ref::Array{{2}, {0, 10}}; });
  t.add(
      "random_empty", {real({0, 2})},
      [](In x) { return fr::random_normal(x[0].graph(), fr::dims(x[0])); }, reshaped({0, 2}));
  t.reject(
      "random_integers", {real({})},
      [](In x) { return fr::random_uniform(x[0].graph(), {2}, fr::i32); }, "it gives floats");
}

}  // namespace

void add_array_rows(Table& t) {
  add_shape_rows(t);
  add_layout_rows(t);
  add_indexing_rows(t);
  add_loop_rows(t);
  add_random_rows(t);
}

}  // namespace op_table
