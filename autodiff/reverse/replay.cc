// Recomputation: copies of forward nodes.
#include "autodiff/reverse/replay.h"

#include "core/build/builder.h"
#include "core/build/frames.h"

namespace freshet::internal {

void Replay::note_copy(Node& original, Node* copy) {
  for (const Port port : outputs_of(&original))
    graph_.context.frame->restored[port] = {copy, port.index};
}

Port Replay::visible(Port port) { return capture(graph_, port, "recompute"); }

Frame* Replay::mirror_of(Frame* forward, bool reversed) {
  Frame* frame = new_frame(graph_, forward->kind);
  frame->parallel_iterations = forward->parallel_iterations;
  frame->always_taken = forward->always_taken;
  frame->mirrors.push_back({forward, reversed});
  const auto found = frames_.find(forward);
  if (found != frames_.end()) frame->mirrors.push_back({found->second, reversed});
  return frame;
}

void Replay::copy_nodes(const Frame& frame) {
  // Saving a value appends to the frames being copied, so this goes through the list as it is now.
  const std::vector<Node*> nodes = frame.nodes;
  for (Node* node : nodes) copy(*node);
  for (Node* node : nodes) {
    if (node->role == Role::carried) set_next(graph_, visible({node}), node->inputs[1]);
  }
}

void Replay::copy(Node& node) {
  if (node.role == Role::loop || node.role == Role::branch) return copy_construct(node);
  if (node.role == Role::item) {
    note_copy(node, add_item(graph_, node.inputs[0], node.get<bool>()).node);
  } else if (node.role == Role::carried) {
    Port initial;
    {
      const ContextGuard outside(graph_, graph_.context.frame->parent);
      initial = visible(node.inputs[0]);
    }
    note_copy(node, copy_node(graph_, node, {initial}));
  } else if (node.role == Role::constant || node.role == Role::identity ||
             node.role == Role::stop ||
             (node.role == Role::kernel && !node.primitive->traits.stateful)) {
    Ports inputs;
    for (const Port input : node.inputs) inputs.push_back(visible(input));
    note_copy(node, copy_node(graph_, node, inputs));
  }
}

void Replay::copy_construct(Node& owner) {
  const std::vector<Frame*>& originals = owner.get<Construct>().frames;
  std::vector<Node*> exits;
  for (const Frame* original : originals)
    exits.insert(exits.end(), original->exits.begin(), original->exits.end());
  std::vector<Ports> leaving(exits.size());
  std::vector<Frame*> copies;
  for (Frame* original : originals) {
    const std::size_t side = copies.size();
    copies.push_back(mirror_of(original, false));
    copies.back()->recompute = original->recompute;
    const ContextGuard inside(graph_, copies.back());
    copy_nodes(*original);
    frames_[original] = copies.back();
    for (std::size_t i = 0; i < exits.size(); ++i) {
      const Port value = leaving_value(*exits[i], original, side);
      if (value.node != nullptr) leaving[i].push_back(visible(value));
    }
  }
  // A copied loop takes the original's trip count, and need not test anything.
  Node* copied = owner.role == Role::loop
                     ? finish_loop(graph_, copies[0], capture(graph_, {&owner}, "recompute"))
                     : finish_branch(graph_, copies[0], copies[1], visible(owner.inputs[0]));
  for (std::size_t i = 0; i < exits.size(); ++i) {
    Port port;
    if (exits[i]->role == Role::last) {
      port = add_last(graph_, leaving[i][0]);
    } else if (exits[i]->role == Role::merge) {
      port = add_merge(graph_, copied, leaving[i]);
    } else {
      const auto& collect = exits[i]->get<Collect>();
      port = add_collect(graph_, frames_.at(collect.frame), leaving[i][0], collect.reversed);
    }
    note_copy(*exits[i], port.node);
  }
}

}  // namespace freshet::internal
