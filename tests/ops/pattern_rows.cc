// The op table: tiles, triangles, borders, computed offsets and einsum.
#include <algorithm>
#include <cmath>
#include <map>

#include "tests/ops/op_table.h"

namespace op_table {
namespace {

/// The sum over every value of every label. All axes are spelled out.
ref::Array contracted(Ref x, const std::vector<std::string>& terms, const std::string& output) {
  std::map<char, std::int64_t> sizes;
  for (std::size_t i = 0; i < x.size(); ++i) {
    for (std::size_t axis = 0; axis < terms[i].size(); ++axis)
      sizes[terms[i][axis]] = std::max(sizes[terms[i][axis]], x[i].shape[axis]);
  }
  const auto pick = [](const std::map<char, std::int64_t>& from, const std::string& labels) {
    ref::Index index;
    for (const char label : labels) index.push_back(from.at(label));
    return index;
  };
  std::string all;
  for (const auto& [label, size] : sizes) all += label;
  ref::Array result = ref::tabulate(pick(sizes, output), [](At) { return 0; });
  ref::for_each_index(pick(sizes, all), [&](At at) {
    std::map<char, std::int64_t> position;
    for (std::size_t i = 0; i < all.size(); ++i) position[all[i]] = at[i];
    double term = 1;
    for (std::size_t i = 0; i < x.size(); ++i) term *= x[i](pick(position, terms[i]));
    result.data[result.offset(pick(position, output))] += term;
  });
  return result;
}

void add_einsum_rows(Table& t) {
  const auto einsum = [](const char* equation) {
    return [equation](In x) { return fr::einsum(equation, x); };
  };
  const auto add = [&](const char* equation, const std::vector<Input>& inputs,
                       const std::vector<std::string>& terms, const std::string& output) {
    t.add(equation, inputs, einsum(equation), [=](Ref x) { return contracted(x, terms, output); });
  };
  add("bqhw, bkhw -> bhqk", {real({2, 3, 2, 4}), real({2, 5, 2, 4})}, {"bqhw", "bkhw"}, "bhqk");
  add("kj,ji", {real({2, 3}), real({3, 4})}, {"kj", "ji"}, "ik");
  add("ii", {positive({3, 3})}, {"ii"}, "");
  add("iji->ji", {real({3, 2, 3})}, {"iji"}, "ji");
  add("i,j->ji", {real({2}), real({3})}, {"i", "j"}, "ji");
  add("...ij,...j->...i", {real({2, 1, 3, 4}), real({5, 4})}, {"abij", "bj"}, "abi");
  add("ijx,jkl,lki->i", {real({3, 2, 2}), real({2, 4, 3}), real({3, 4, 3})}, {"ijx", "jkl", "lki"},
      "i");
  t.reject("einsum_sizes", {real({2, 3}), real({3, 2})}, einsum("ij,ij"), "must have the shape");
  t.reject("einsum_diagonal", {real({2, 3})}, einsum("ii"), "repeated label");
  t.reject("einsum_terms", {real({2})}, einsum("i,j"), "a term for each");
  t.reject("einsum_rank", {real({2})}, einsum("ij"), "does not fit the shape");
  t.reject("einsum_result", {real({2})}, einsum("i->j"), "must come from an operand");
  t.reject("einsum_letters", {real({2})}, einsum("1"), "has letters");
}

}  // namespace

void add_pattern_rows(Table& t) {
  add_einsum_rows(t);
  t.add(
      "tile", {real({2, 3, 2})}, [](In x) { return fr::tile(x[0], {2, 1, 3}); },
      [](Ref x) {
        return ref::tabulate({4, 3, 6}, [&](At at) { return x[0]({at[0] % 2, at[1], at[2] % 2}); });
      });
  t.reject(
      "tile_counts", {real({2, 3})}, [](In x) { return fr::tile(x[0], {2}); },
      "a count for each axis");
  t.add(
      "tril", {real({2, 3, 4})}, [](In x) { return fr::tril(x[0]); },
      [](Ref x) {
        return ref::tabulate(x[0].shape, [&](At at) { return at[2] > at[1] ? 0 : x[0](at); });
      });
  t.add(
      "triu", {flags({4, 3})}, [](In x) { return fr::triu(x[0], -1); },
      [](Ref x) {
        return ref::tabulate(x[0].shape, [&](At at) { return at[1] < at[0] - 1 ? 0 : x[0](at); });
      });
  for (const auto& [border, sources] :
       {std::pair<fr::Border, std::vector<double>>(fr::Border::reflect, {2, 1, 0, 1, 2, 1, 0, 1}),
        {fr::Border::edge, {0, 0, 0, 1, 2, 2, 2, 2}},
        {fr::Border::wrap, {1, 2, 0, 1, 2, 0, 1, 2}}}) {
    t.add(
        "pad_with_border", {real({2, 3})},
        [kind = border](In x) { return fr::pad(x[0], {{0, 0}, {2, 3}}, kind); },
        [from = sources](Ref x) { return ref::gather(x[0], {{8}, from}, 1); });
  }
  const Build window = [](In x) { return fr::slice_at(x[0], 1, x[1], 2); };
  t.add("slice_at", {real({3, 6}), integer({}, 3, 4)}, window,
        [](Ref x) { return ref::gather(x[0], {{2}, {3, 4}}, 1); });
  t.reject("slice_past_the_end", {real({3, 6}), integer({}, 5, 6)}, window, "is outside [0, 6)");
  t.add(
      "update_at", {real({3, 6}), integer({}, 3, 4), real({3, 2})},
      [](In x) { return fr::update_at(x[0], 1, x[1], x[2]); },
      [](Ref x) { return ref::scatter(x[0], {{2}, {3, 4}}, x[2], 1, false); });
  t.add(
      "cast_to_i8", {exactly({-300, -5.5, 127, 300})}, [](In x) { return fr::cast(x[0], fr::i8); },
      [](Ref) { return ref::Array{{4}, {-128, -5, 127, 127}}; });
}

}  // namespace op_table
