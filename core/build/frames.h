// Building frames, and moving values across their borders.
#pragma once

#include "core/ir/ir.h"

namespace freshet::internal {

/// Loops and branches nest this deep at most, which bounds every recursion over frames.
constexpr int kMaxFrameDepth = 64;

/// A frame inside the current one. Build in it under a ContextGuard, then finish it.
Frame* new_frame(GraphState& graph, Frame::Kind kind);
/// Adds the node of a loop, whose `condition` is a predicate inside it or a count outside.
Node* finish_loop(GraphState& graph, Frame* frame, Port condition);
Node* finish_branch(GraphState& graph, Frame* if_true, Frame* if_false, Port predicate);

/// `port` as the current frame sees it: itself, or its saved copy if it lies in a mirrored frame.
/// An error that names `user` if it has escaped from any other.
Port capture(GraphState& graph, Port port, std::string_view user);
Ports capture(GraphState& graph, Ports ports, std::string_view user);

/// A variable of the current loop, to be closed with `set_next`. `initial` is as the parent sees
/// it.
Port add_carried(GraphState& graph, Port initial, const Type& type, bool changes_shape);
void set_next(GraphState& graph, Port carried, Port next);
/// One item of `list`, a value of the parent frame, for each pass of the current frame.
Port add_item(GraphState& graph, Port list, bool reversed);

/// The results of finished frames, in their parent.
Port add_last(GraphState& graph, Port carried);
Port add_merge(GraphState& graph, Node* branch, const Ports& sides);
Port add_collect(GraphState& graph, Frame* frame, Port value, bool reversed);

/// The value of a mirrored frame that `node` brings back from where it was saved; else empty.
Port restored_value(const Node& node);
/// What `exit` takes out of `frame`, side `side` of its loop or branch; an empty port if nothing.
Port leaving_value(const Node& exit, const Frame* frame, std::size_t side);

/// Whether `node` lies in no frame whose building failed or is still under way.
bool is_complete(const Node& node);

}  // namespace freshet::internal
