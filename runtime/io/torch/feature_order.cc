// Finds the weights whose features are the pixels of a flattened image.
//
// Freshet flattens [height, width, channels], and PyTorch [channels, height, width]. Images are
// followed from where they are fed or convolved to where they are flattened. The values that share
// their last axis with a flat image form one class, and so do the axes of variables in it.
#include "runtime/io/torch/feature_order.h"

#include <algorithm>
#include <ranges>

#include "ops/defs/internal.h"
#include "ops/defs/records.h"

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
/// Those of the axes between the first and the last.
std::int64_t pixels_of(Port port) {
  const Shape& shape = shape_at(port);
  if (shape.rank() < 2) return 1;
  return shape.axes(shape.rank() > kImageRank ? shape.rank() - 3 : 1, shape.rank() - 1).elements();
}

/// What the elements of a value are, in their order, whatever its shape.
struct Images {
  /// Whether a row of that width mixes pixels and channels.
  bool are_flat_in(std::int64_t width) const {
    return channels > 1 && width > channels && width % channels == 0 && pixels != 1;
  }

  FeatureOrder order(std::int64_t width) const {
    const std::int64_t size = is_whole_in(width) && pixels > 0 ? pixels * channels : width;
    FeatureOrder order(width);
    for (std::int64_t i = 0; i < width; ++i)
      order[i] = i - (i % size) + (i % channels * (size / channels)) + (i % size / channels);
    return order;
  }
  bool is_whole_in(std::int64_t width) const {
    return pixels <= 0 || width % (pixels * channels) == 0;
  }

  /// In each; negative if only a run knows.
  std::int64_t pixels;
  std::int64_t channels;
  /// Whether PyTorch is sure to have the channels first; and whether a convolution shows it.
  bool is_clear = true;
  bool is_convolved = true;
};

struct Order {
  FeatureOrder indices;
  bool is_clear = true;
};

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
    for (Node* node : nodes_) link(*node);
    for (Node* node : nodes_) {
      for (const Port output : outputs_of(node)) {
        if (const auto images = images_in(output)) images_.emplace(output, *images);
      }
      if (node->primitive == &reshape_record()) note_reshape(*node);
    }
    for (Node* node : nodes_) {
      if (node->primitive == &concat_record()) join({node}, node->inputs);
    }
    for (Node* node : std::views::reverse(nodes_)) {
      if (node->primitive == &split_record()) join(node->inputs[0], outputs_of(node));
    }
    std::map<const Node*, FeatureOrders> found;
    for (Node* variable : graph_.variables) {
      const Order& rows = orders_[root_of({variable, kRows})];
      const Order& columns = orders_[root_of({variable})];
      found[variable] = {rows.indices, columns.indices, rows.is_clear && columns.is_clear};
    }
    return found;
  }

 private:
  /// A port with this index stands for the first axis of its node's matrix.
  static constexpr int kRows = -1;
  /// An input with more than this in its last axis, and 1 or 3 in its second, may be in PyTorch's
  /// layout.
  static constexpr std::int64_t kMostColours = 4;

  std::optional<Images> known(Port port) const {
    const auto found = images_.find(port);
    return found != images_.end() ? std::optional(found->second) : std::nullopt;
  }

  std::optional<Images> images_in(Port port) const {
    const Node& node = *port.node;
    const Images own{pixels_of(port), width_of(port)};
    if (is_convolution(node)) return own;
    if (node.role == Role::input || node.role == Role::constant) {
      if (!may_be_image(port)) return {};
      const std::int64_t second = shape_at(port)[-3];
      const bool is_clear = own.channels <= kMostColours || (second != 1 && second != 3);
      return Images{own.pixels, own.channels, is_clear, false};
    }
    if (node.inputs.empty() || port.type().dtype == DType::none) return {};
    std::optional<Images> first = known(node.inputs[0]);
    if (node.primitive == &reshape_record()) return first;
    if (node.primitive == &matmul_record()) {
      // PyTorch had the channels last for this, and may or may not have put them back.
      if (!first || !first->is_convolved || first->channels != width_of(node.inputs[0])) return {};
      return Images{first->pixels, own.channels, false};
    }
    if (keeps_features(node)) return images_after(port);
    const bool is_to_last = transposed_axes(node) == std::vector{0, 2, 3, 1};
    return is_to_last && !(first && first->is_convolved) ? std::optional(own) : std::nullopt;
  }

  /// Those of the input that says the most.
  std::optional<Images> images_after(Port port) const {
    const auto weight = [](const Images& each) {
      return std::pair(each.is_convolved, each.is_clear);
    };
    std::optional<Images> best;
    for (const Port input : port.node->inputs) {
      std::optional<Images> each = known(input);
      if (!each || shape_at(port).rank() < 2) continue;
      if (shape_at(input).rank() != shape_at(port).rank() || width_of(input) != width_of(port) ||
          pixels_of(input) != pixels_of(port)) {
        if (each->channels != width_of(input)) continue;
        if (each->pixels == pixels_of(input)) each->pixels = pixels_of(port);
        each->channels = width_of(port);
      }
      if (!best || weight(*each) > weight(*best)) best = each;
    }
    return best;
  }

  void note_reshape(Node& node) {
    const Port from = node.inputs[0];
    const std::int64_t width = width_of({&node});
    if (const auto images = known({&node}); images && images->are_flat_in(width)) {
      if (width != width_of(from))
        set_order({&node}, {images->order(width), images->is_clear && images->is_whole_in(width)});
      return;
    }
    const Images made{pixels_of({&node}), width};
    if (known(from) && known(from)->channels == width) return;
    if (!may_be_image({&node}) || !made.are_flat_in(width_of(from)) ||
        !made.is_whole_in(width_of(from)))
      return;
    const Use use = use_of(node);
    if (use != Use::rearranged)
      set_order(from, {made.order(width_of(from)), use == Use::convolved});
    images_.erase({&node});
    if (use == Use::convolved) images_.emplace(Port{&node}, made);
  }

  /// An array that is rearranged before any convolution is something else, such as attention's
  /// heads.
  enum class Use : std::uint8_t { convolved, rearranged, neither };

  Use use_of(const Node& reshape) const {
    Use use = Use::neither;
    std::set<const Node*> seen{&reshape};
    for (std::vector open{&reshape}; !open.empty();) {
      const Node* node = open.back();
      open.pop_back();
      for (Node* user : users_[node->id]) {
        if (is_convolution(*user) || transposed_axes(*user) == std::vector{0, 3, 1, 2})
          return Use::convolved;
        if (user->primitive == &matmul_record() || user->primitive == &reshape_record() ||
            !transposed_axes(*user).empty()) {
          use = Use::rearranged;
        } else if (may_be_image({user}) && seen.insert(user).second) {
          open.push_back(user);
        }
      }
    }
    return use;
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

  void set_order(Port port, const Order& order) {
    Order& known = orders_[root_of(port)];
    if (!known.indices.empty() && known.is_clear && !order.is_clear) return;
    const bool clashes = !known.indices.empty() && known.is_clear && known.indices != order.indices;
    require(!clashes,
            "{}: its features are those of two images of different shapes, so PyTorch's order for "
            "them is not clear; reorder the weights yourself, and set the option channels_first to "
            "false",
            describe(*port.node));
    known = order;
  }

  /// If the parts lie side by side in the last axis of the whole, that has their orders.
  void join(Port whole, const Ports& parts) {
    if (width_of(whole) < 0 || width_of(whole) == width_of(parts[0])) return;
    Order all;
    for (const Port part : parts) {
      const Order& own = orders_[root_of(part)];
      const std::int64_t first = std::ssize(all.indices);
      for (std::int64_t i = 0; i < width_of(part); ++i)
        all.indices.push_back(first + (own.indices.empty() ? i : own.indices[i]));
      all.is_clear = all.is_clear && own.is_clear;
    }
    if (std::ssize(all.indices) == width_of(whole) && !std::ranges::is_sorted(all.indices))
      set_order(whole, all);
  }

  GraphState& graph_;
  std::vector<Node*> nodes_;
  std::vector<std::vector<Node*>> users_;
  std::map<Port, Port> parents_;
  std::map<Port, Images> images_;
  std::map<Port, Order> orders_;
};

}  // namespace

std::map<const Node*, FeatureOrders> feature_orders(GraphState& graph) {
  const std::scoped_lock lock(graph.mutex);
  return Finder(graph).run();
}

}  // namespace freshet::internal
