// How much each example counts: as a user says, and as the graph of a loss shows.
#include "ops/nn/weights.h"

#include <algorithm>
#include <limits>

#include "ops/defs/records.h"

namespace freshet::internal {
namespace {

/// How far a loss is taken apart. A sum that shares its operands would otherwise take for ever.
constexpr int kDeepest = 12;

/// The value that it only passes on, converts or reshapes.
Port source_of(Port port) {
  const auto passes_on = [](const Node& node) {
    return node.role == Role::identity || node.role == Role::stop ||
           ((node.primitive == &cast_record() || node.primitive == &reshape_record()) &&
            (is_float(node.types[0].dtype) || !is_float(node.inputs[0].type().dtype)));
  };
  while (passes_on(*port.node)) port = port.node->inputs[0];
  return port;
}

/// Whether a gradient would not get from there to its source.
bool is_stopped(Port port) {
  for (const Port source = source_of(port); port != source; port = port.node->inputs[0]) {
    if (port.node->role == Role::stop) return true;
  }
  return false;
}

Port operand(Port port, std::size_t i) { return source_of(port.node->inputs[i]); }
bool is(Port port, Elementwise op) { return table_op(port.node->primitive) == op; }

std::optional<double> number_in(Port port) {
  if (port.node->role != Role::constant || port.node->get<Tensor>().size() != 1) return {};
  return port.node->get<Tensor>().item<double>();
}

/// Whether that of two batches together is the sum of theirs.
bool adds_up(Port port, int depth) {
  if (is_sum(*port.node) || port.node->primitive == &count_record()) return true;
  const auto is_part = [&](std::size_t i) { return adds_up(operand(port, i), depth + 1); };
  if (depth == kDeepest) return false;
  if (is(port, Elementwise::negate)) return is_part(0);
  const bool is_linear = is(port, Elementwise::add) || is(port, Elementwise::subtract) ||
                         is(port, Elementwise::multiply);
  return is_linear && (is_part(0) || is_part(1));
}

/// Without what keeps it from being zero: a `clip`, or `divide_no_nan`'s `select`.
Port unguarded(Port count) {
  if (is(count, Elementwise::select) && number_in(operand(count, 1))) return operand(count, 2);
  for (const std::size_t i : {0, 1}) {
    if ((is(count, Elementwise::maximum) || is(count, Elementwise::minimum)) &&
        number_in(operand(count, i)))
      return unguarded(operand(count, 1 - i));
  }
  return count;
}

bool is_mean(Port port) {
  return is(port, Elementwise::divide) && is_sum(*operand(port, 0).node) &&
         operand(port, 1).node->primitive == &count_record();
}

/// The total over the batch that a product is divided by, itself or as a mean.
Port divisor_in(Port product, int depth) {
  const bool divides = is(product, Elementwise::divide);
  if (depth == kDeepest || !(divides || is(product, Elementwise::multiply))) return {};
  if (!divides) {
    const Port first = divisor_in(operand(product, 0), depth + 1);
    return first.node != nullptr ? first : divisor_in(operand(product, 1), depth + 1);
  }
  Port divisor = unguarded(operand(product, 1));
  if (is_mean(divisor)) divisor = operand(divisor, 0);
  return divisor.type().shape.rank() == 0 && adds_up(divisor, 0)
             ? divisor
             : divisor_in(operand(product, 0), depth + 1);
}

struct Part {
  double factor;
  Port value;
  Port count;
  bool is_stopped;
};

/// If `value` is a mean, or a multiple of one, what that is over.
Port count_of(Port value, int depth) {
  if (depth == kDeepest) return {};
  if (is(value, Elementwise::select) && number_in(operand(value, 1)))
    return count_of(operand(value, 2), depth + 1);
  if (is_sum(*value.node)) return divisor_in(operand(value, 0), depth + 1);
  if (is(value, Elementwise::multiply)) {
    if (adds_up(value, 0) && divisor_in(value, depth).node != nullptr)
      return divisor_in(value, depth);
    const Port first = count_of(operand(value, 0), depth + 1);
    return first.node != nullptr ? first : count_of(operand(value, 1), depth + 1);
  }
  if (!is(value, Elementwise::divide)) return {};
  const Port total = operand(value, 0);
  const Port count = unguarded(operand(value, 1));
  if (is_mean(total) && is_mean(count)) return operand(count, 0);
  const Port inner = count_of(total, depth + 1);
  return inner.node == nullptr && adds_up(total, 0) && adds_up(count, 0) ? count : inner;
}

void take_apart(Port whole, double factor, bool stopped, int depth, std::vector<Part>& parts) {
  const Port value = source_of(whole);
  stopped = stopped || is_stopped(whole);
  const auto take = [&](std::size_t i, double by) {
    take_apart(value.node->inputs[i], factor * by, stopped, depth + 1, parts);
  };
  if (depth < kDeepest) {
    if (is(value, Elementwise::negate)) return take(0, -1);
    if (is(value, Elementwise::add) || is(value, Elementwise::subtract)) {
      take(0, 1);
      return take(1, is(value, Elementwise::add) ? 1 : -1);
    }
    for (std::size_t i = 0; i < 2 && is(value, Elementwise::multiply); ++i) {
      if (const auto number = number_in(operand(value, i))) return take(1 - i, *number);
    }
    if (is(value, Elementwise::divide) && number_in(operand(value, 1)))
      return take(0, 1 / *number_in(operand(value, 1)));
  }
  parts.push_back({factor, value, count_of(value, 0), stopped});
}

}  // namespace

Value weights_for(const Value& like, const Value& weights, DType dtype, const Check& check) {
  // Broadcasting would silently take the weights of a batch for those of its steps.
  check(weights.rank() == like.rank() || weights.rank() == 0,
        "the weights must have all the axes of {}, not the shape {}; expand_dims adds one",
        like.shape(), weights.shape());
  Value converted = cast(weights, dtype);
  if (weights.dtype() != boolean) {
    const Value valid =
        assert_that(converted >= 0 && converted < std::numeric_limits<double>::infinity(),
                    "a weight is negative or not finite");
    converted = with_dependencies({valid}, converted);
  }
  return broadcast_to_shape(converted, shape_of(like));
}

Weighted weighted(const Value& labels, const Value& weights, std::optional<std::int64_t> ignore,
                  DType dtype, const Check& check) {
  Weighted result{labels, weights.defined() ? weights_for(labels, weights, dtype, check) : Value()};
  if (ignore) {
    const Value counts = cast(labels, f64) != *ignore;
    result.weights = weights.defined() ? select(counts, result.weights, 0) : cast(counts, dtype);
  }
  if (result.weights.defined())
    result.labels = select(result.weights > 0, labels, zeros_like(labels));
  return result;
}

Value weighted_sum(const Value& values, const Value& weights) {
  const Value wide = cast(values, weights.dtype());
  return sum(select(weights > 0 || is_finite(wide), wide, 0) * weights);
}

std::vector<Term> terms_of(const Value& scalar) {
  GraphState& graph = graph_of(scalar);
  std::vector<Part> parts;
  take_apart(port_of(scalar), 1, false, 0, parts);
  if (std::ranges::all_of(parts, [](const Part& part) { return part.count.node == nullptr; }))
    return {{1, scalar, {}}};
  std::vector<Term> terms;
  terms.reserve(parts.size());
  for (const Part& part : parts) {
    // Whatever the scalar waits for, such as an assertion, must still run.
    const Value value = with_dependencies({scalar}, value_of(graph, part.value));
    terms.push_back(
        {part.factor, part.is_stopped ? stop_gradient(value) : value, value_of(graph, part.count)});
  }
  return terms;
}

}  // namespace freshet::internal
