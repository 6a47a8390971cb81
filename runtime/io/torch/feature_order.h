// Where PyTorch has the features of a flattened image.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// PyTorch's index for each of Freshet's; empty if they are the same.
using FeatureOrder = std::vector<std::int64_t>;

struct FeatureOrders {
  /// Along a matrix's first axis, and along any variable's last.
  FeatureOrder rows;
  FeatureOrder columns;
  /// If not, the graph does not show whether PyTorch has them so, or as Freshet does.
  bool is_clear = true;
};

/// By variable. Those that are left out are in the same order in both.
std::map<const Node*, FeatureOrders> feature_orders(GraphState& graph);

}  // namespace freshet::internal
