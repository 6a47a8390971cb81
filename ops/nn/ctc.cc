// Connectionist temporal classification: the forward algorithm as a loop, which autodiff reverses.
#include <limits>

#include "ops/nn/layer.h"

namespace freshet::nn {

using namespace internal;

namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

/// [batch, 1]: the lengths along axis 1 of `x`.
Value lengths_in(const Value& x, const Value& given, const Check& check) {
  const Value most = dim(x, 1, i64);
  if (!given.defined()) return broadcast_to(most, {dim(x, 0, i64), 1});
  check(is_integer(given.dtype()), "lengths must be integers, not {}", given.dtype());
  const Value lengths =
      expect_shape(cast(given, i64), make_shape(x.graph(), {dim(x, 0, i64)}), "the lengths");
  return expand_dims(with_dependencies({assert_that(lengths >= 0 && lengths <= most,
                                                    "a length is negative or too long")},
                                       lengths),
                     1);
}

/// Each row moved to the right.
Value shifted(const Value& x, std::int64_t by, double filler) {
  return slice(pad(x, {{0, 0}, {by, 0}}, filler), 1, {0, -by});
}

}  // namespace

Value ctc_loss(const Arg& logits, const Arg& labels, const CtcOptions& options) {
  const Check check(logits, "ctc_loss");
  check(logits.rank() == 3 && labels.rank() == 2 && is_integer(labels.dtype()),
        "it takes logits of [batch, time, classes] and integer labels of [batch, count], not {} "
        "and {}",
        logits.shape(), port_of(labels).type());
  Graph& graph = logits.graph();
  const Value steps = lengths_in(logits, options.lengths, check);
  const Value counts = lengths_in(labels, options.label_lengths, check);
  const Value counted = range(graph, dim(labels, 1, i64), i64) < counts;
  const Value kept = select(counted, cast(labels, i64), options.blank);
  const Value valid = assert_that(!counted || kept != options.blank,
                                  "a label is the blank; if it is padding, give label_lengths");
  // A path goes through a blank, the first label, a blank, and so on.
  const auto blank = static_cast<double>(options.blank);
  const Value pairs = freshet::flatten(
      pad(expand_dims(with_dependencies({valid}, kept), 2), {{0, 0}, {0, 0}, {1, 0}}, blank));
  const Value states = pad(pairs, {{0, 0}, {0, 1}}, blank);
  const Value may_skip = states != options.blank && states != shifted(states, 2, blank);
  const Value logs = log_softmax(in_f32_if_half(logits));
  const Value places = broadcast_to(range(graph, dim(states, 1, i64), i64), dims(states));
  const auto advance = [&](const Values& state, const Values& row) {
    const Value& before = state[0];
    const Value arrivals = stack(
        {before, shifted(before, 1, kNever), select(may_skip, shifted(before, 2, kNever), kNever)});
    return Scanned{
        {select(row[1] < steps, logsumexp(arrivals, 0) + take_along_axis(row[0], states), before)}};
  };
  const Value ends = scan(advance, {swap_axes(logs, 0, 1), range(graph, dim(logits, 1, i64), i64)},
                          {log(cast(places == 0, logs.dtype()))})
                         .state[0];
  const Value is_last = places == counts * 2 || places == (counts * 2) - 1;
  return cast(-logsumexp(select(is_last, ends, kNever), 1), widened(logits).dtype());
}

}  // namespace freshet::nn
