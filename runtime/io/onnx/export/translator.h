// The walk over a graph that writes its nodes as ONNX operations.
#pragma once

#include <set>

#include "core/device/device.h"
#include "runtime/io/onnx/export/rules.h"

namespace freshet::internal::onnx::exporting {

/// What the translators of a graph and of its composites share.
struct Translation {
  Builder& builder;
  /// Computes what is constant.
  Device& host;
  /// For each side of a branch that has been met: whether it can be taken.
  std::map<const Frame*, bool> can_run{};
  /// The random keys that have been drawn from.
  std::set<Name> spent_keys{};
  /// Whether these nodes have been written before, in the same pass of their loop.
  bool repeats = false;
};

/// It recurses only into frames and composites, whose depth is bounded.
class Translator {
 public:
  Translator(Translation& shared, const GraphState& graph, const Ports& outputs);

  /// Writes what the outputs need, and gives them. Put inputs and variables in `values` first.
  Terms run();

  std::map<Port, Term> values;

 private:
  struct Loop;

  // In translator.cc.
  void translate(const Frame& frame, std::size_t first, std::size_t last);
  void translate(const Frame& frame) { translate(frame, 0, frame.nodes.size()); }
  Terms translated(const Node& node);
  Terms kernel(const Node& node);
  std::optional<Tensor> folded(const Node& node, const Terms& inputs, const Signature& signature);
  Terms inlined(const Primitive& composite, const Node& node, const Terms& inputs,
                const Signature& signature);
  Terms refused(const Node& node, std::string_view why);

  // In frames.cc.
  void loop(Node& owner);
  Loop loop_body(const Node& owner, const std::vector<Node*>& carried, const Terms& initial);
  void branch(const Node& owner);
  void inline_branch(const Node& owner, std::size_t side);
  Term item(const Node& node);
  std::vector<Node*> exits_of(const Node& owner) const;

  Translation& shared_;
  Builder& b_;
  const GraphState& graph_;
  Ports outputs_;
  /// By node id.
  std::vector<bool> needed_;
  /// For each loop that is being written: the number of its pass.
  std::map<const Frame*, Name> passes_;
};

/// An input or output of a graph, with no symbols.
Declared declared(const Term& x);

}  // namespace freshet::internal::onnx::exporting
