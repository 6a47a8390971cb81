// If, Loop and Scan, as frames.
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

Terms body_of(C c, std::string_view name, const Terms& inputs) {
  return c.importer.import(*c.get<std::shared_ptr<const Body>>(name), inputs,
                           {c.names, c.names->attributes, c.opset});
}

Values plain_values(C c, const Terms& terms) {
  Values values;
  for (const Term& term : terms) values.push_back(c.importer.resolved(term).plain());
  return values;
}

/// A frame may use variables that its node does not list.
Terms as_results(const Values& values) {
  Terms terms(values.begin(), values.end());
  for (Term& term : terms) term.is_learned = true;
  return terms;
}

Terms branch(C c) {
  const Value predicate = reshape(c.plain(0), {});
  if (const std::optional<Tensor> known = c.facts().tensor(predicate))
    return body_of(c, known->item<bool>() ? "then_branch" : "else_branch", {});
  Values yes;
  const auto otherwise = [&] {
    Values no = plain_values(c, body_of(c, "else_branch", {}));
    require(std::ranges::equal(yes, no, {}, &Value::rank, &Value::rank),
            "its branches give different ranks; if it tests a size, as a squeeze does, fix those "
            "of the inputs");
    return no;
  };
  return as_results(freshet::cond(
      predicate, [&] { return yes = plain_values(c, body_of(c, "then_branch", {})); }, otherwise));
}

/// A loop is first built as one that never ends early and whose known sizes stay. If its body shows
/// otherwise, that frame is abandoned, and it is built again with what was learned.
class Loop {
 public:
  explicit Loop(C c) : c_(c) {
    Graph& graph = c.graph();
    constexpr std::int64_t kEndless = std::int64_t{1} << 55;
    options_.length = c.has(0) ? c.size(clip(c.plain(0), 0, kEndless)) : kEndless;
    initial_ = {graph.constant(std::int64_t{0}),
                c.has(1) ? reshape(c.plain(1), {}) : graph.constant(true)};
    for (std::size_t i = 2; i < c.inputs.size(); ++i) {
      if (!c.inputs[i].sequence) initial_.push_back(c.plain(i));
    }
    for (const Value& value : initial_)
      options_.shapes.push_back(value.shape().known() ? std::nullopt
                                                      : std::optional(value.shape()));
    if (!is_true(initial_[1])) may_end();
  }

  Terms build() {
    while (true) {
      try {
        return results_of(scan([&](const Values& state, const Values&) { return step(state); }, {},
                               initial_, options_));
      } catch (const Again&) {  // NOLINT(bugprone-empty-catch): the options have changed
      }
    }
  }

 private:
  struct Again : std::exception {};

  bool is_true(const Value& condition) const {
    const std::optional<Tensor> known = c_.facts().tensor(condition);
    return known && known->item<bool>();
  }

  void may_end() {
    options_.until = [](const Values& state) { return !state[1]; };
  }

  /// The condition, the variables that are arrays, what is appended to each of the others, and the
  /// scanned outputs.
  Values body(const Values& state) {
    Terms inputs(state.begin(), state.end());
    inputs[1] = c_.graph().constant(true);
    for (int i = 2; i < std::ssize(c_.inputs); ++i) {
      if (c_.inputs[i].sequence)
        inputs.emplace(inputs.begin() + i, Sequence{.loop_variable = &c_.inputs[i]});
    }
    const Terms outputs = body_of(c_, "body", inputs);
    require(outputs.size() + 1 >= inputs.size(), "its body gives too few outputs");
    Terms arrays{outputs[0]};
    Terms appended;
    for (std::size_t i = 2; i < inputs.size(); ++i) {
      const Sequence* after = outputs[i - 1].sequence.get();
      if (!inputs[i].sequence) {
        arrays.push_back(outputs[i - 1]);
        continue;
      }
      require(after != nullptr && after->loop_variable == &c_.inputs[i] && !after->items.empty(),
              "its body must append to each sequence that it carries");
      appended.emplace_back(Sequence{.items = after->items}.whole());
    }
    arrays.insert(arrays.end(), appended.begin(), appended.end());
    arrays.insert(arrays.end(), outputs.begin() + std::ssize(inputs) - 1, outputs.end());
    return plain_values(c_, arrays);
  }

  Terms results_of(const Scanned& all) const {
    Terms results = as_results({all.state.begin() + 2, all.state.end()});
    auto output = all.outputs.begin();
    for (int i = 2; i < std::ssize(c_.inputs); ++i) {
      const Sequence* before = c_.inputs[i].sequence.get();
      if (before == nullptr) continue;
      Value stacked = as_rows(*output++, 2);
      if (!before->is_listed() || !before->items.empty())
        stacked = concat({before->whole(), stacked}, 0);
      results.emplace(results.begin() + i - 2, Sequence{.stacked = stacked})->is_learned = true;
    }
    const Terms scanned = as_results({output, all.outputs.end()});
    results.insert(results.end(), scanned.begin(), scanned.end());
    return results;
  }

  Scanned step(const Values& state) {
    Values next = body(state);
    next[0] = reshape(next[0], {});
    next.insert(next.begin(), state[0] + 1);
    bool fits = options_.until || is_true(next[1]);
    if (!fits) may_end();
    for (std::size_t i = 2; i < state.size(); ++i) {
      require(next[i].rank() == state[i].rank(),
              "its variable {} goes from {} to {}, but ranks cannot change", i - 2,
              state[i].shape(), next[i].shape());
      const Shape common = relax(state[i].shape(), next[i].shape());
      if (common == state[i].shape()) continue;
      options_.shapes[i] = common;
      fits = false;
    }
    if (!fits) throw Again();
    const auto outputs = next.begin() + std::ssize(state);
    return {{next.begin(), outputs}, {outputs, next.end()}};
  }

  C c_;
  Values initial_;
  ScanOptions options_;
};

Terms scanned(C c) {
  require(c.opset >= 9, "it needs opset 9 or later");
  const Values inputs = plain_values(c, c.all());
  const std::int64_t count = c.integer("num_scan_inputs");
  require(count > 0 && count <= std::ssize(inputs), "it cannot scan {} inputs", count);
  const Values initial(inputs.begin(), inputs.end() - count);
  Values rows(inputs.end() - count, inputs.end());
  const auto turn = [&](Values& all, const std::string& side) {
    const Ints axes = c.each("scan_" + side + "_axes", all.size(), 0);
    const Ints backward = c.each("scan_" + side + "_directions", all.size(), 0);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const int axis = Term(all[i]).axis(axes[i]);
      if (side == "input") all[i] = move_axis(all[i], axis, 0);
      if (backward[i] != 0) all[i] = reverse(all[i], 0);
      if (side == "output") all[i] = move_axis(all[i], 0, axis);
    }
  };
  turn(rows, "input");
  const auto step = [&](const Values& state, const Values& each) {
    Terms terms(state.begin(), state.end());
    terms.insert(terms.end(), each.begin(), each.end());
    const Values next = plain_values(c, body_of(c, "body", terms));
    require(next.size() >= state.size(), "its body gives too few outputs");
    const auto outputs = next.begin() + std::ssize(state);
    return Scanned{{next.begin(), outputs}, {outputs, next.end()}};
  };
  Scanned all = scan(step, rows, initial);
  turn(all.outputs, "output");
  all.outputs.insert(all.outputs.begin(), all.state.begin(), all.state.end());
  return as_results(all.outputs);
}

// clang-format off
constexpr std::array kOps = std::to_array<Translator>({
    {"If", "else_branch then_branch", branch},
    {"Loop", "body", [](C c) { return Loop(c).build(); }},
    {"Scan", "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions", scanned},
});
// clang-format on

}  // namespace

Translators control_ops() { return kOps; }

}  // namespace freshet::internal::onnx
