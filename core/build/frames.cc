// Building frames, and moving values across their borders.
#include "core/build/frames.h"

#include "core/build/builder.h"
#include "core/tensor/shapes.h"

namespace freshet::internal {
namespace {

Node* finish(GraphState& graph, Role role, const std::vector<Frame*>& frames, Port condition) {
  const std::scoped_lock lock(graph.mutex);
  Node* node = add_node(graph, role, {condition}, {{i64}}, Construct{frames});
  std::vector<Node*>& writes = node->frame->writes;
  for (Frame* frame : frames) {
    frame->owner = node;
    writes.insert(writes.end(), frame->writes.begin(), frame->writes.end());
  }
  return node;
}

Port add_exit(GraphState& graph, Frame* frame, Role role, Ports values, const Type& type,
              Attributes attributes = {}) {
  const std::scoped_lock lock(graph.mutex);
  const ContextGuard outside(graph, frame->parent);
  graph.context.device = values.front().node->device;
  values.insert(values.begin(), {frame->owner});
  frame->exits.push_back(add_node(graph, role, std::move(values), {type}, std::move(attributes)));
  return {frame->exits.back()};
}

/// The stand-in in `frame` for `port`, a value of the frame that it mirrors.
Port restore(GraphState& graph, Frame* frame, Frame::Mirror mirror, Port port) {
  if (const auto known = frame->restored.find(port); known != frame->restored.end()) {
    return known->second;
  }
  // Where a value has been computed again, the copy is saved and the original need not be.
  for (const Frame::Mirror other : frame->mirrors) {
    const auto copy = other.frame->restored.find(port);
    if (copy == other.frame->restored.end() || restored_value(*copy->second.node).node != nullptr)
      continue;
    return frame->restored[port] = restore(graph, frame, other, copy->second);
  }
  const ContextGuard inside(graph, frame);
  if (port.node->role == Role::constant) {
    return frame->restored[port] = {copy_node(graph, *port.node, {})};
  }
  Port& list = mirror.frame->saved[port];
  if (list.node == nullptr) list = add_collect(graph, mirror.frame, port, false);
  const Port item = add_item(graph, list, mirror.reversed);
  item.node->inputs.push_back(port);
  return frame->restored[port] = item;
}

}  // namespace

bool within(const Frame* frame, const Frame* outer) {
  while (frame->depth > outer->depth) frame = frame->parent;
  return frame == outer;
}

Port restored_value(const Node& node) {
  return node.role == Role::item && node.inputs.size() > 1 ? node.inputs[1] : Port();
}

Port leaving_value(const Node& exit, const Frame* frame, std::size_t side) {
  if (exit.role == Role::collect)
    return exit.get<Collect>().frame == frame ? exit.inputs[1] : Port();
  return 1 + side < exit.inputs.size() ? exit.inputs[1 + side] : Port();
}

bool is_complete(const Node& node) {
  for (const Frame* frame = node.frame; frame->parent != nullptr; frame = frame->parent) {
    if (frame->owner == nullptr) return false;
  }
  return true;
}

Frame* new_frame(GraphState& graph, Frame::Kind kind) {
  const std::scoped_lock lock(graph.mutex);
  Frame* parent = graph.context.frame;
  Check(graph, "a loop or branch")(parent->depth < kMaxFrameDepth, "frames nest at most {} deep",
                                   kMaxFrameDepth);
  Frame& frame = graph.frames.emplace_back();
  frame.kind = kind;
  frame.parent = parent;
  frame.depth = parent->depth + 1;
  return &frame;
}

Node* finish_loop(GraphState& graph, Frame* frame, Port condition) {
  return finish(graph, Role::loop, {frame}, condition);
}

Node* finish_branch(GraphState& graph, Frame* if_true, Frame* if_false, Port predicate) {
  return finish(graph, Role::branch, {if_true, if_false}, predicate);
}

Port capture(GraphState& graph, Port port, std::string_view user) {
  for (Frame* frame = graph.context.frame; frame != nullptr; frame = frame->parent) {
    if (frame == port.node->frame) return port;
    for (const Frame::Mirror mirror : frame->mirrors) {
      if (mirror.frame == port.node->frame) return restore(graph, frame, mirror, port);
    }
  }
  Check(graph, user)
      .fail("the value of {} escapes the {} that it was built in; return it from there as a result",
            describe(*port.node), port.node->frame->kind == Frame::Kind::loop ? "loop" : "branch");
}

Ports capture(GraphState& graph, Ports ports, std::string_view user) {
  for (Port& port : ports) port = capture(graph, port, user);
  return ports;
}

Port add_carried(GraphState& graph, Port initial, const Type& type, bool changes_shape) {
  const ContextGuard plain(graph, graph.context.frame);
  return {add_node(graph, Role::carried, {initial}, {type}, CarriedInfo{changes_shape})};
}

void set_next(GraphState& graph, Port carried, Port next) {
  carried.node->inputs.push_back(capture(graph, next, "a loop's result"));
}

Port add_item(GraphState& graph, Port list, bool reversed) {
  {
    const ContextGuard outside(graph, graph.context.frame->parent);
    list = capture(graph, list, "a loop's input");
  }
  Type type = list.type();
  --type.list_depth;
  return {add_node(graph, Role::item, {list}, {type}, ItemInfo{reversed})};
}

Port add_last(GraphState& graph, Port carried) {
  return add_exit(graph, carried.node->frame, Role::last, {carried}, carried.type());
}

Port add_merge(GraphState& graph, Node* branch, const Ports& sides) {
  Type type = sides.front().type();
  type.shape = relax(type.shape, sides.back().type().shape);
  return add_exit(graph, branch->get<Construct>().frames.front(), Role::merge, sides, type);
}

Port add_collect(GraphState& graph, Frame* frame, Port value, bool reversed) {
  Type type = value.type();
  ++type.list_depth;
  return add_exit(graph, frame, Role::collect, {value}, type, Collect{frame, reversed});
}

}  // namespace freshet::internal
