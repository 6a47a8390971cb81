// Finds the weights whose features are the pixels of a flattened image.
//
// Freshet flattens [height, width, channels], and PyTorch [channels, height, width]. The values
// that share their last axis with such an image form one class, and so do the axes of variables in
// it.
#include "runtime/storage/feature_order.h"

#include <algorithm>

#include "ops/internal.h"
#include "ops/records.h"

namespace freshet::internal {
namespace {

constexpr int kImageRank = 4;

const Shape& shape_at(Port port) { return port.type().shape; }
std::int64_t width_of(Port port) {
  return shape_at(port).rank() > 0 ? shape_at(port)[-1] : kUnknown;
}
bool may_be_image(Port port) {
  return shape_at(port).rank() >= kImageRank && port.type().dtype != DType::none;
}

bool is_convolution(const Node& node) {
  return node.primitive == &convolution_record(ConvPass::forward) ||
         node.primitive == &convolution_record(ConvPass::image);
}

/// The order of `flat`'s features, if they are the last three axes of `image` and that matters.
FeatureOrder order_of_pixels(Port image, Port flat) {
  const Shape& shape = shape_at(image);
  if (!may_be_image(image)) return {};
  const std::int64_t size = shape.axes(shape.rank() - 3, shape.rank()).elements();
  const std::int64_t channels = shape[-1];
  if (size <= channels || channels <= 1 || size != width_of(flat)) return {};
  FeatureOrder order(size);
  for (std::int64_t i = 0; i < size; ++i)
    order[i] = (i % channels * (size / channels)) + (i / channels);
  return order;
}

class Finder {
 public:
  explicit Finder(GraphState& graph) : graph_(graph), users_(graph.nodes.size()) {
    for (Node& node : graph.nodes) {
      if (node.marks.is_gradient || node.types.empty()) continue;
      nodes_.push_back(&node);
      for (const Port input : node.inputs) users_[input.node->id].push_back(&node);
    }
  }

  std::map<const Node*, FeatureOrders> run() {
    std::vector<std::pair<Port, FeatureOrder>> images;
    for (Node* node : nodes_) {
      if (node->primitive != &reshape_record()) continue;
      const Port from = node->inputs[0];
      if (FeatureOrder order = order_of_pixels(from, {node});
          !order.empty() && comes_from_image(from))
        images.emplace_back(Port{node}, std::move(order));
      if (FeatureOrder order = order_of_pixels({node}, from);
          !order.empty() && goes_to_image(*node))
        images.emplace_back(from, std::move(order));
    }
    if (images.empty()) return {};
    for (Node* node : nodes_) link(*node);
    for (const auto& [port, order] : images) set_order(port, order);
    for (Node* node : nodes_) join_parts(*node);
    std::map<const Node*, FeatureOrders> found;
    for (Node* variable : graph_.variables)
      found[variable] = {orders_[root_of({variable, kRows})], orders_[root_of({variable})]};
    return found;
  }

 private:
  /// A port with this index stands for the first axis of its node's matrix.
  static constexpr int kRows = -1;

  /// An array of four axes is an image with its channels last, unless it is attention's heads or an
  /// embedding, or has been transposed to another layout.
  bool comes_from_image(Port port) const {
    for (std::set<const Node*> seen; seen.insert(port.node).second;) {
      const Node& node = *port.node;
      const std::vector<int> axes = transposed_axes(node);
      if (is_convolution(node) || axes == std::vector{0, 2, 3, 1}) return true;
      if (node.primitive == &matmul_record() ||
          (!axes.empty() && axes.back() + 1 != std::ssize(axes)))
        return false;
      if (node.primitive == &reshape_record() && width_of(node.inputs[0]) != width_of(port))
        return goes_to_image(node);
      const auto source = std::ranges::find_if(node.inputs, may_be_image);
      if (source == node.inputs.end()) return node.primitive != &gather_record();
      port = *source;
    }
    return true;
  }

  bool goes_to_image(const Node& reshape) const {
    bool is_rearranged = false;
    std::set<const Node*> seen{&reshape};
    for (std::vector open{&reshape}; !open.empty();) {
      const Node* node = open.back();
      open.pop_back();
      for (Node* user : users_[node->id]) {
        if (is_convolution(*user) || transposed_axes(*user) == std::vector{0, 3, 1, 2}) return true;
        if (user->primitive == &matmul_record() || user->primitive == &reshape_record() ||
            !transposed_axes(*user).empty()) {
          is_rearranged = true;
        } else if (may_be_image({user}) && seen.insert(user).second) {
          open.push_back(user);
        }
      }
    }
    return !is_rearranged;
  }

  Port root_of(Port port) {
    Port root = port;
    while (parents_.contains(root)) root = parents_.at(root);
    while (port != root) port = std::exchange(parents_.at(port), root);
    return root;
  }

  void unite(Port a, Port b) {
    if (root_of(a) != root_of(b)) parents_.emplace(root_of(a), root_of(b));
  }

  void link(Node& node) {
    if (node.primitive == &matmul_record()) {
      const auto& how = node.get<Matmul>();
      const Port rows{node.inputs[1].node, kRows};
      if (!how.transpose_a) unite(node.inputs[0], how.transpose_b ? node.inputs[1] : rows);
      return unite({&node}, how.transpose_b ? rows : node.inputs[1]);
    }
    if (!keeps_features(node)) return;
    for (const Port input : node.inputs) {
      if (input.type().dtype == DType::none || width_of(input) != width_of({&node})) continue;
      for (const Port output : width_of(input) > 1 ? outputs_of(&node) : Ports())
        unite(output, input);
      if (shape_at(input).rank() == 2 && shape_at(input) == shape_at({&node}))
        unite({&node, kRows}, {input.node, kRows});
    }
  }

  /// Whether its last axis is that of its inputs of the same width.
  static bool keeps_features(const Node& node) {
    if (node.role != Role::kernel) return true;
    const std::vector<int> axes = transposed_axes(node);
    return !is_convolution(node) && (axes.empty() || axes.back() + 1 == std::ssize(axes));
  }

  void set_order(Port port, const FeatureOrder& order) {
    FeatureOrder& known = orders_[root_of(port)];
    require(known.empty() || known == order,
            "{}: its features are those of two images of different shapes, so PyTorch's order for "
            "them is not clear; reorder the weights yourself, and set the option channels_first to "
            "false",
            describe(*port.node));
    known = order;
  }

  void join_parts(Node& node) {
    if (node.primitive != &concat_record() || node.get<int>() + 1 != node.types[0].shape.rank() ||
        width_of({&node}) < 0)
      return;
    FeatureOrder all;
    for (const Port part : node.inputs) {
      const FeatureOrder& own = orders_[root_of(part)];
      const std::int64_t first = std::ssize(all);
      for (std::int64_t i = 0; i < width_of(part); ++i)
        all.push_back(first + (own.empty() ? i : own[i]));
    }
    if (!std::ranges::is_sorted(all)) set_order({&node}, all);
  }

  GraphState& graph_;
  std::vector<Node*> nodes_;
  std::vector<std::vector<Node*>> users_;
  std::map<Port, Port> parents_;
  std::map<Port, FeatureOrder> orders_;
};

}  // namespace

std::map<const Node*, FeatureOrders> feature_orders(GraphState& graph) {
  const std::scoped_lock lock(graph.mutex);
  return Finder(graph).run();
}

}  // namespace freshet::internal
