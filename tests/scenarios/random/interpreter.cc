// The sequential interpreter of random programs.
#include "tests/scenarios/random/interpreter.h"

#include <cmath>
#include <functional>
#include <set>

namespace random_programs {
namespace {

Array each(const std::function<Real(int)>& element) {
  Array result{};
  for (int i = 0; i < kSize; ++i) result[i] = element(i);
  return result;
}

/// Which statements run, and which norms also update their statistics.
class Needs {
 public:
  explicit Needs(const Program& program) : nodes_(program.nodes) {
    for (const int id : program.fetches) need(id);
    for (const int id : program.targets) need(id);
    for (int id = 0; program.requests_updates && id < std::ssize(nodes_); ++id) {
      const Node& node = nodes_[id];
      const bool registers =
          node.kind == Kind::norm && (node.mode == Mode::training || node.mode == Mode::fed);
      if (node.kind == Kind::update || registers) need(id);
    }
  }

  bool operator()(int id) const { return needed_.contains(id); }

 private:
  bool lies_in(int id, int frame) const {
    return id >= 0 && (nodes_[id].frame == frame || lies_in(nodes_[id].frame, frame));
  }

  void need(int id) {
    if (id < 0 || !needed_.insert(id).second) return;
    const Node& node = nodes_[id];
    need(node.frame);
    need(node.owner);
    for (const int argument : node.arguments) need(argument);
    for (const int control : node.controls) need(control);
    for (int inner = 0; !node.blocks.empty() && inner < std::ssize(nodes_); ++inner) {
      const Kind kind = nodes_[inner].kind;
      const bool writes = kind == Kind::assign || kind == Kind::assign_add ||
                          (kind == Kind::norm && nodes_[inner].mode == Mode::in_place);
      if (writes && lies_in(inner, id)) need(inner);
    }
  }

  const std::vector<Node>& nodes_;
  std::set<int> needed_;
};

struct Perturbation {
  const Outcome& base;
  const Inputs& direction;
  Real step;
};

class Interpreter {
 public:
  Interpreter(const Program& program, const Inputs& inputs, const Perturbation* perturbation)
      : program_(program),
        inputs_(inputs),
        perturbation_(perturbation),
        needs_(program),
        values_(program.nodes.size()) {}

  Outcome run() {
    out_.variables = inputs_.variables;
    values_[0] =
        perturbation_ != nullptr ? moved(inputs_.x, perturbation_->direction.x) : inputs_.x;
    run_block(program_.root);
    for (const int id : program_.fetches) out_.fetches.push_back(values_[id]);
    return out_;
  }

 private:
  Array moved(const Array& from, const Array& direction) const {
    return each([&](int i) { return from[i] + (perturbation_->step * direction[i]); });
  }

  Array read(int variable) {
    out_.reads.push_back(perturbation_ == nullptr
                             ? out_.variables[variable]
                             : moved(perturbation_->base.reads[out_.reads.size()],
                                     perturbation_->direction.variables[variable]));
    return out_.reads.back();
  }

  bool is_large(int id) {
    out_.decisions.push_back(perturbation_ == nullptr
                                 ? values_[id][0] > kThreshold
                                 : perturbation_->base.decisions[out_.decisions.size()]);
    return out_.decisions.back();
  }

  void run_block(const std::vector<int>& block) {
    for (const int id : block) {
      if (!needs_(id)) continue;
      const Node& node = program_.nodes[id];
      if (node.blocks.empty()) {
        values_[id] = compute(id, node);
      } else if (node.entries.empty()) {
        run_branch(node);
      } else {
        run_loop(node);
      }
    }
  }

  Array compute(int id, const Node& node) {
    if (node.kind == Kind::read) return read(node.which);
    const Array& a = values_[node.arguments.front()];
    const Array& b = values_[node.arguments.back()];
    switch (node.kind) {
      case Kind::blend:
        return each([&](int i) { return (0.6 * a[i]) - (0.5 * b[i]); });
      case Kind::product:
        return each([&](int i) { return a[i] * std::tanh(b[i]); });
      case Kind::wave:
        return each([&](int i) { return std::sin((1.5 * a[i]) + 1); });
      case Kind::dropout:
        ++out_.masks_used;
        return each([&](int i) { return std::tanh(a[i] * inputs_.masks.at({id, path_})[i]); });
      case Kind::norm:
        return normalize(node, a);
      case Kind::assign_add: {
        const Array old = read(node.which);
        return out_.variables[node.which] = each([&](int i) { return old[i] + (a[i] / 4); });
      }
      default:
        return out_.variables[node.which] = a;
    }
  }

  Array normalize(const Node& node, const Array& x) {
    const int first = kPlainVariables + (4 * node.which);
    const Array gamma = read(first);
    const Array beta = read(first + 1);
    Array mean = read(first + 2);
    Array variance = read(first + 3);
    const bool training = node.mode == Mode::fed ? inputs_.training : node.mode != Mode::inference;
    for (int c = 0; training && c < kColumns; ++c) {
      mean[c] = variance[c] = 0;
      for (int i = c; i < kSize; i += kColumns) mean[c] += x[i] / kRows;
      for (int i = c; i < kSize; i += kColumns)
        variance[c] += (x[i] - mean[c]) * (x[i] - mean[c]) / kRows;
      if (node.mode != Mode::in_place && !program_.requests_updates) continue;
      out_.variables[first + 2][c] += 0.1L * (mean[c] - out_.variables[first + 2][c]);
      out_.variables[first + 3][c] +=
          0.1L * ((variance[c] * kRows / (kRows - 1)) - out_.variables[first + 3][c]);
    }
    return each([&](int i) {
      const int c = i % kColumns;
      return ((x[i] - mean[c]) / std::sqrt(variance[c] + kEpsilon) * gamma[c]) + beta[c];
    });
  }

  void run_branch(const Node& node) {
    const int side = node.kind == Kind::recompute || is_large(node.arguments[0]) ? 0 : 1;
    run_block(node.blocks[side]);
    for (const int exit : node.exits) values_[exit] = values_[program_.nodes[exit].arguments[side]];
  }

  /// Sets all the loop's parameters at once, to their initial (0) or next (1) values.
  void pass(const Node& loop, int argument) {
    const std::vector<Array> before = values_;
    for (const int id : loop.entries) {
      if (program_.nodes[id].kind == Kind::parameter)
        values_[id] = before[program_.nodes[id].arguments[argument]];
    }
  }

  bool goes_on(const Node& loop, int iteration) {
    if (loop.kind == Kind::scan) return iteration < loop.which;
    run_block(loop.blocks[0]);
    return (loop.arguments.empty() || is_large(loop.arguments[0])) && iteration < loop.which;
  }

  void run_loop(const Node& loop) {
    const std::int64_t outer_path = path_;
    const bool is_scan = loop.kind == Kind::scan;
    Array stacked{};
    pass(loop, 0);
    for (int iteration = 0;; ++iteration) {
      const int row = is_scan && loop.option ? loop.which - 1 - iteration : iteration;
      path_ = next_path<std::int64_t>(outer_path, row);
      if (!goes_on(loop, iteration)) break;
      if (is_scan)
        values_[loop.entries.back()] = values_[program_.nodes[loop.entries.back()].arguments[row]];
      run_block(loop.blocks.back());
      const Array& output = values_[program_.nodes[loop.exits.back()].arguments[0]];
      stacked = each([&](int i) { return stacked[i] + (output[i] / (row + 2)); });
      pass(loop, 1);
    }
    path_ = outer_path;
    for (const int exit : loop.exits) {
      const Node& node = program_.nodes[exit];
      values_[exit] = node.kind == Kind::stacked ? stacked : values_[node.arguments[0]];
    }
  }

  const Program& program_;
  const Inputs& inputs_;
  const Perturbation* perturbation_;
  Needs needs_;
  std::vector<Array> values_;
  std::int64_t path_ = 0;
  Outcome out_;
};

}  // namespace

Outcome interpret(const Program& program, const Inputs& inputs) {
  return Interpreter(program, inputs, nullptr).run();
}

Array perturbed(const Program& program, const Inputs& inputs, const Outcome& base,
                const Inputs& direction, Real step) {
  const Perturbation perturbation{base, direction, step};
  return Interpreter(program, inputs, &perturbation).run().fetches.front();
}

}  // namespace random_programs
