// Einstein's notation, as transposes, sums and matrix products.
#include <algorithm>
#include <cctype>

#include "ops/defs/internal.h"

namespace freshet {

using namespace internal;

namespace {

/// The labels of the axes that "..." stands for, which are aligned at the end.
constexpr std::string_view kUnnamed = "01234567";

/// A value with a label for each axis.
struct Factor {
  Value value;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int axis(char label) const { return static_cast<int>(labels.find(label)); }
  Value arranged(std::string_view order) const {
    std::vector<int> axes;
    for (const char label : order) axes.push_back(axis(label));
    return transpose(value, axes);
  }
  Sizes sizes(std::string_view chosen) const {
    Sizes all;
    for (const char label : chosen) all.emplace_back(dim(value, axis(label), i64));
    return all;
  }
  /// As [batch..., rows, columns].
  Value matrices(const std::string& batch, const std::string& rows,
                 const std::string& columns) const {
    const Value x = arranged(batch + rows + columns);
    const auto first = static_cast<int>(batch.size());
    const int middle = first + static_cast<int>(rows.size());
    Sizes shape = sizes(batch);
    shape.emplace_back(count_along(x, axis_range(first, middle), i64));
    shape.emplace_back(count_along(x, axis_range(middle, x.rank()), i64));
    return reshape(x, shape);
  }
};

std::string spelled_out(std::string term, std::size_t unnamed, const Check& check) {
  const std::size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  check(std::ranges::all_of(term, [](unsigned char c) { return std::isalpha(c) != 0; }),
        "a term has letters and at most one \"...\", unlike \"{}\"", term);
  return dots == std::string::npos ? term
                                   : term.insert(dots, kUnnamed.substr(kUnnamed.size() - unnamed));
}

/// Takes the diagonal wherever a label repeats.
Factor without_repeats(Factor f) {
  for (int second = f.value.rank() - 1; second > 0; --second) {
    const int first = f.axis(f.labels[second]);
    if (first == second) continue;
    Value x = move_axis(move_axis(f.value, second, -1), first, -1);
    Sizes square = dims(x);
    square.back() = square[x.rank() - 2];
    x = expect_shape(x, make_shape(x.graph(), square), "an operand with a repeated label");
    const Value diagonal = range(x.graph(), square.back(), i64) * (dim(x, -1, i64) + 1);
    f.value = move_axis(gather(flatten(x, -2), diagonal, -1), -1, first);
    f.labels.erase(second, 1);
  }
  return f;
}

/// Sums along the labels that are not `wanted`.
Factor summed(const Factor& f, std::string_view wanted) {
  std::vector<int> axes;
  std::string kept;
  for (const char label : f.labels) {
    if (wanted.find(label) == std::string::npos) {
      axes.push_back(f.axis(label));
    } else {
      kept += label;
    }
  }
  return {axes.empty() ? f.value : sum(f.value, axes), kept};
}

Factor product(Factor a, Factor b, const std::string& wanted) {
  a = summed(a, wanted + b.labels);
  b = summed(b, wanted + a.labels);
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns = b.labels;
  for (const char label : a.labels) {
    std::erase(columns, label);
    std::string& shared = wanted.find(label) == std::string::npos ? inner : batch;
    (b.has(label) ? shared : rows) += label;
  }
  // Flattened, sizes that differ could still have one product.
  Sizes expected = dims(b.value);
  for (const char label : inner) expected[b.axis(label)] = dim(a.value, a.axis(label), i64);
  b.value = expect_shape(b.value, make_shape(b.value.graph(), expected), "an operand of einsum");
  const Value result = matmul(a.matrices(batch, rows, inner), b.matrices(batch, inner, columns));
  Sizes sizes = dims(result);
  sizes.erase(sizes.end() - 2, sizes.end());
  for (const Sizes& more : {a.sizes(rows), b.sizes(columns)})
    sizes.insert(sizes.end(), more.begin(), more.end());
  return {reshape(result, sizes), batch + rows + columns};
}

std::vector<Factor> factors_of(const std::string& inputs, const Values& operands,
                               const Check& check) {
  check(std::ranges::count(inputs, ',') + 1 == std::ssize(operands),
        "\"{}\" does not have a term for each of {} operands", inputs, operands.size());
  std::vector<Factor> factors;
  std::size_t start = 0;
  for (const Value& x : operands) {
    const std::string term = inputs.substr(start, inputs.find(',', start) - start);
    start += term.size() + 1;
    const auto unnamed =
        std::max<std::int64_t>(x.rank() - std::ssize(spelled_out(term, 0, check)), 0);
    factors.push_back({x, spelled_out(term, unnamed, check)});
    check(std::ssize(factors.back().labels) == x.rank(), "\"{}\" does not fit the shape {}", term,
          x.shape());
  }
  return factors;
}

}  // namespace

Value einsum(std::string_view equation, const Values& operands, Site /*site*/) {
  const Check check(graph_of(first_graph(operands, "einsum")), "einsum");
  std::string text(equation);
  std::erase(text, ' ');
  const std::size_t arrow = text.find("->");
  std::vector<Factor> factors = factors_of(text.substr(0, arrow), operands, check);
  std::string all;
  for (const Factor& factor : factors) all += factor.labels;
  std::ranges::sort(all);
  const auto unnamed = std::ranges::count_if(
      kUnnamed, [&](char label) { return all.find(label) != std::string::npos; });
  std::string implied = "...";
  for (const char label : all) {
    if (label > kUnnamed.back() && std::ranges::count(all, label) == 1) implied += label;
  }
  const std::string output =
      spelled_out(arrow == std::string::npos ? implied : text.substr(arrow + 2), unnamed, check);
  for (const char label : output) {
    check(all.find(label) != std::string::npos && std::ranges::count(output, label) == 1,
          "in \"{}\", each label of the result must come from an operand, and only once", equation);
  }
  Factor result = without_repeats(factors[0]);
  for (std::size_t i = 1; i < factors.size(); ++i) {
    std::string wanted = output;
    for (const Factor& later : std::span(factors).subspan(i + 1)) wanted += later.labels;
    result = product(result, without_repeats(factors[i]), wanted);
  }
  return summed(result, output).arranged(output);
}

}  // namespace freshet
