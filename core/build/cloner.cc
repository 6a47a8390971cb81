// Copying frames.
#include "core/build/cloner.h"

#include "core/build/builder.h"
#include "core/build/frames.h"

namespace freshet::internal {

Frame* Cloner::open(Frame& frame) {
  Frame* made = new_frame(out_, frame.kind);
  made->parallel_iterations = frame.parallel_iterations;
  made->always_taken = frame.always_taken;
  return made;
}

Port Cloner::copy_nodes(const Frame& frame) {
  // Recomputation appends to the frames that it copies, so this takes the list as it is now.
  const std::vector<Node*> nodes = frame.nodes;
  std::vector<Node*> variables;
  for (Node* node : nodes) {
    if (node->role == Role::carried && is_wanted(*node)) copy(*variables.emplace_back(node));
  }
  passed(frame, -1);
  const auto copy_range = [&](std::size_t first, std::size_t last) {
    for (std::size_t i = first; i < last; ++i) {
      Node& node = *nodes[i];
      if (node.role != Role::carried && node.role < Role::last && is_wanted(node))
        is_construct(node) ? copy_construct(node) : copy(node);
      passed(frame, static_cast<std::ptrdiff_t>(i));
    }
  };
  copy_range(0, frame.body_start);
  Port condition;
  if (frame.kind == Frame::Kind::loop) {
    condition = condition_of(*frame.owner);
    out_.context.frame->body_start = out_.context.frame->nodes.size();
  }
  copy_range(frame.body_start, nodes.size());
  for (Node* variable : variables) {
    const Ports next = copies_of(variable->inputs[1], *variable);
    for (std::size_t i = 0; const Port copy : copies_of({variable}, *variable))
      copy.node->inputs = {copy.node->inputs[0], next[i++]};
  }
  return condition;
}

void Cloner::copy_construct(Node& owner) {
  const std::vector<Frame*>& frames = owner.get<Construct>().frames;
  struct Exit {
    Node* node;
    std::size_t side;
    std::vector<Ports> values{};
  };
  std::vector<Exit> exits;
  for (std::size_t side = 0; side < frames.size(); ++side) {
    for (Node* exit : frames[side]->exits) {
      if (is_wanted(*exit)) exits.push_back({exit, side});
    }
  }

  std::vector<Frame*> made;
  Port condition;
  for (std::size_t side = 0; side < frames.size(); ++side) {
    const ContextGuard inside(out_, made.emplace_back(open(*frames[side])));
    condition = copy_nodes(*frames[side]);
    for (Exit& exit : exits) {
      const Port value = leaving_value(*exit.node, frames[side], side);
      if (value.node != nullptr) exit.values.push_back(copies_of(value, *exit.node));
    }
  }
  const ContextGuard restore(out_);
  if (owner.role == Role::branch) condition = condition_of(owner);
  stand_in_for(out_, owner);
  note_copies(owner, {owner.role == Role::loop ? finish_loop(out_, made[0], condition)
                                               : finish_branch(out_, made[0], made[1], condition)});
  for (const Exit& exit : exits) copy_exit(*exit.node, exit.values, made[exit.side]);
}

void Cloner::copy_exit(Node& exit, const std::vector<Ports>& sides, Frame* frame) {
  stand_in_for(out_, exit);
  std::vector<Node*> copies;
  for (std::size_t i = 0; i < sides[0].size(); ++i) {
    Ports values;
    for (const Ports& side : sides) values.push_back(side[i]);
    const Port made = exit.role == Role::merge ? add_merge(out_, frame->owner, values)
                      : exit.role == Role::last
                          ? add_last(out_, values[0])
                          : add_collect(out_, frame, values[0], exit.get<Collect>().reversed);
    copies.emplace_back(made.node)->device = exit.device;
  }
  note_copies(exit, copies);
}

}  // namespace freshet::internal
