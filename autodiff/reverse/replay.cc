// Recomputation: copies of forward nodes.
#include "autodiff/reverse/replay.h"

#include "core/build/builder.h"
#include "core/build/frames.h"

namespace freshet::internal {

Frame* Replay::mirror_of(Frame* forward, bool reversed) {
  Frame* frame = Cloner::open(*forward);
  frame->mirrors.push_back({forward, reversed});
  const auto found = frames_.find(forward);
  if (found != frames_.end()) frame->mirrors.push_back({found->second, reversed});
  return frame;
}

Frame* Replay::open(Frame& frame) {
  Frame* copy = mirror_of(&frame, false);
  copy->recompute = frame.recompute;
  return frames_[&frame] = copy;
}

Ports Replay::copies_of(Port port, const Node& /*user*/) {
  return {capture(out_, port, "recompute")};
}

void Replay::note_copies(Node& original, const std::vector<Node*>& copies) {
  if (original.role == Role::loop) copies[0]->get<Construct>().frames[0]->body_start = 0;
  for (const Port port : is_construct(original) ? Ports() : outputs_of(&original))
    out_.context.frame->restored[port] = {copies[0], port.index};
}

void Replay::copy(Node& node) {
  if (node.role == Role::item) {
    note_copies(node, {add_item(out_, node.inputs[0], node.get<ItemInfo>().reversed).node});
  } else if (node.role == Role::carried) {
    Ports initial;
    {
      const ContextGuard outside(out_, out_.context.frame->parent);
      initial = copies_of(node.inputs[0], node);
    }
    note_copies(node, {copy_node(out_, node, initial)});
  } else if (node.role == Role::constant || node.role == Role::identity ||
             node.role == Role::stop ||
             (node.role == Role::kernel && !node.primitive->traits.stateful)) {
    note_copies(node, {copy_node(out_, node, capture(out_, node.inputs, "recompute"))});
  }
}

}  // namespace freshet::internal
