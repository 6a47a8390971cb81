// A model's variables under PyTorch's names and layouts.
#pragma once

#include "runtime/io/checkpoint.h"
#include "runtime/io/torch/feature_order.h"

namespace freshet::internal {

/// A variable of the model, as opposed to an optimizer's or a metric's.
struct Weight {
  const VariableInfo& info() const { return variable->get<VariableInfo>(); }
  const Type& type() const { return variable->types[0]; }

  void require_clear_order() const;
  /// Its tensors in a state dict, for its value.
  std::map<std::string, Tensor> to_torch(const Tensor& value) const;
  /// Its value, from what `find` gives for a key. One that does not fit keeps its own shape.
  std::optional<Tensor> from_torch(
      const std::function<std::optional<Tensor>(const std::string&)>& find) const;

  Node* variable;
  /// Its scope with dots, and with one at the end unless it is empty; and its own name.
  std::string module;
  std::string leaf;
  /// In a recurrent cell, the keys that PyTorch has in place of the usual one.
  std::vector<std::string> cell_keys;
  FeatureOrders orders;
};

std::vector<Weight> weights_of(SessionState& session, std::optional<bool> channels_first);

}  // namespace freshet::internal
