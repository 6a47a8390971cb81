// Computes a cheap element-wise value again for its late users, if its inputs are still there then.
//
// So a training step keeps what a norm and its activation were given, and not their result too.
//
//   %1 = relu(%0)                               %1 = relu(%0)
//   %2 = conv2d(%1, %w)                   =>    %2 = conv2d(%1, %w)
//   ...                                         ...
//   %8 = if_positive(%7, %1)                    %9 = relu(%0)
//                                               %8 = if_positive(%7, %9)
#include <algorithm>
#include <unordered_map>

#include "core/tensor/storage.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

/// Smaller values are not worth another pass, and may be kept in order to repeat a larger one.
constexpr std::size_t kLargeBytes = 128 << 10;
/// A use is late if this many times the value's size has been computed since the one before.
constexpr std::size_t kLateFactor = 8;
/// A copy that is fused with its user is nearly free. One that must be stored is made only after
/// more than caches hold, when the value would have to come from memory anyway.
constexpr std::size_t kLateBytes = std::size_t{64} << 20U;
constexpr int kLongestChain = 5;

std::size_t bytes_of(const Type& type) {
  return type.list_depth == 0 && type.shape.known() ? byte_size(type.dtype, type.shape) : 0;
}

bool is_cheap(const Editor& editor, const Node& node) {
  return fusion_dtype(editor, node) && table_op(node.primitive) < Elementwise::remainder;
}

class Rematerializer {
 public:
  Rematerializer(Editor& editor, Frame& frame) : editor_(editor), frame_(frame) {}

  void run() {
    const auto is_large = [](const Node* node) {
      return node->role == Role::kernel && bytes_of(node->types[0]) >= kLargeBytes;
    };
    if (std::ranges::none_of(frame_.nodes, is_large)) return;
    std::size_t clock = 0;
    for (const Node* node : frame_.nodes) {
      for (const Type& type : node->types) clock += bytes_of(type);
      time_[node] = ++clock;
    }
    if (clock < kLateFactor * kLargeBytes) return;
    for (const Node* node : frame_.nodes) {
      if (is_large(node) && is_cheap(editor_, *node)) decide(*node);
    }
    if (!late_from_.empty()) editor_.rebuild(frame_, [this](Node& node) { serve(node); });
  }

 private:
  bool fuses(const Node& user) const {
    return editor_.planning.passes.fuse && fusion_dtype(editor_, user);
  }

  /// When its users run, in order; none if one is not a kernel of this frame.
  std::vector<std::size_t> uses_of(const Node& node) const {
    std::vector<std::size_t> uses;
    for (const Node* user : editor_.users(node)) {
      if (user == nullptr || user->frame != &frame_ || user->role != Role::kernel) return {};
      uses.push_back(time_.at(user));
    }
    std::ranges::sort(uses);
    return uses;
  }

  /// Whether the value is there at that time in any case, or too small to matter.
  bool lasts(Port port, std::size_t time) const {
    if (bytes_of(port.type()) < kLargeBytes && port.type().shape.known()) return true;
    const Node& node = *port.node;
    if (node.frame != &frame_ || node.role != Role::kernel) return true;
    return !late_from_.contains(&node) &&
           std::ranges::any_of(editor_.users(node), [&](const Node* user) {
             return user != nullptr && user->frame == &frame_ && time_.at(user) >= time &&
                    std::ranges::count(user->inputs, port) > 0;
           });
  }

  bool can_repeat(const Node& node, std::size_t time, int depth) const {
    return depth < kLongestChain && is_cheap(editor_, node) &&
           std::ranges::all_of(
               node.inputs,
               [&](Port input) {
                 return lasts(input, time) || can_repeat(*input.node, time, depth + 1);
               });
  }

  void decide(const Node& node) {
    const std::vector<std::size_t> uses = uses_of(node);
    const auto before = std::ranges::adjacent_find(uses, [&](std::size_t early, std::size_t late) {
      const auto is_served_free = [&](const Node* user) {
        return time_.at(user) < late || fuses(*user);
      };
      return late - early > kLateFactor * bytes_of(node.types[0]) &&
             (late - early > kLateBytes ||
              std::ranges::all_of(editor_.users(node), is_served_free));
    });
    if (before != uses.end() && can_repeat(node, before[1], 0)) late_from_[&node] = before[1];
  }

  Port repeat(const Node& node, std::size_t time, const std::vector<Node*>& controls) {
    Ports inputs = node.inputs;
    for (Port& input : inputs) {
      if (!lasts(input, time)) input = repeat(*input.node, time, controls);
    }
    Node* copy = copy_node(editor_.graph(), node, inputs);
    copy->controls = controls;
    return {copy};
  }

  /// What keeps a copy for `user` from running early, as an idle thread would let it. A user that
  /// can be fused with the copy needs nothing.
  std::vector<Node*> controls_for(const Node& user) const {
    if (fuses(user)) return {};
    const auto time_of = [this](Port port) {
      const auto found = time_.find(port.node);
      return found != time_.end() ? found->second : 0;
    };
    Node* latest = std::ranges::max(user.inputs, {}, time_of).node;
    return late_from_.contains(latest) ? std::vector<Node*>() : std::vector{latest};
  }

  void serve(Node& user) {
    for (Port& input : user.inputs) {
      const auto late = late_from_.find(input.node);
      if (late == late_from_.end() || time_.at(&user) < late->second) continue;
      Port& copy = copies_[input.node];
      if (copy.node == nullptr) copy = repeat(*input.node, late->second, controls_for(user));
      input = copy;
    }
  }

  Editor& editor_;
  Frame& frame_;
  /// Time is counted in the bytes computed so far, and is different for each node.
  std::unordered_map<const Node*, std::size_t> time_;
  std::unordered_map<const Node*, std::size_t> late_from_;
  std::unordered_map<const Node*, Port> copies_;
};

}  // namespace

void rematerialize(Editor& editor) {
  for (Frame& frame : editor.graph().frames) Rematerializer(editor, frame).run();
}

}  // namespace freshet::internal
