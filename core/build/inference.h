// The types of an op's outputs, from its shape rule or from its decomposition.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// Counts the decompositions that this thread is inside of, for as long as it lives.
[[nodiscard]] ScopeGuard enter_decomposition();

/// A composite's definition, as a graph of its own.
struct Decomposition {
  /// Its nodes are described as `like` is, unless that is null.
  Decomposition(const Primitive& composite, const Signature& signature, Policy policy,
                const Node* like = nullptr);

  std::shared_ptr<GraphState> graph = std::make_shared<GraphState>();
  std::vector<Node*> inputs;
  Ports outputs;
};

/// What `composite` makes of that node; an error unless it gives the signature's outputs.
Decomposition decomposed(const Node& node, const Primitive& composite, const Signature& signature);

/// It throws if the inputs do not fit.
Types infer(const Primitive& primitive, const Signature& signature, Policy policy = {});
/// The same for a node's kernel with those attributes and inputs. They must fit the signature's
/// outputs, if it has any; or else a user's rule is held to what it gave when the node was built.
Types infer(const Node& node, const Signature& signature);

Signature signature_of(const Node& node);

}  // namespace freshet::internal
