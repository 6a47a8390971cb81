// A plan's private graph, and the ways in which passes change it.
//
// A pass adds nodes and says which values they replace. It never removes one: `tidy` drops whatever
// is no longer needed, so all that has an effect or can fail is among the request's targets.
#pragma once

#include <unordered_set>

#include "core/build/builder.h"
#include "runtime/passes/optimize.h"

namespace freshet::internal {

/// A node with more inputs or outputs than this is left as it is. Passes look at a whole node for
/// each of its neighbours, which would take quadratic time.
constexpr std::size_t kWidest = 256;

class Editor {
 public:
  explicit Editor(const PassOptions& options) : options(options) {}

  GraphState& graph() const { return *result.graph; }
  Value value(Port port) const { return value_of(graph(), port); }

  /// Whether it may be moved, merged or dropped. All its sizes are then known.
  bool is_pure(const Node& node) const;
  /// Whether it is a pure node of that primitive.
  bool is(const Node& node, const Primitive& primitive) const {
    return node.primitive == &primitive && is_pure(node);
  }
  bool is_on_cpu(const Node& node) const;

  /// As of the last `tidy`: a node for each input or control edge from `node`, and null for each
  /// time that the request names it.
  std::span<Node* const> users(const Node& node) const;

  /// Takes a frame's nodes out and calls `visit` on each in turn, with its inputs up to date. The
  /// nodes that it builds, which are described as that one is, come before it.
  void rebuild(Frame& frame, const std::function<void(Node&)>& visit);
  /// The same for every frame, inner ones first.
  void rebuild_all(Frame& frame, const std::function<void(Node&)>& visit);
  /// Makes the nodes that are built next look like `node`.
  void stand_in_for(const Node& node) const;

  void replace(Port old, Port fresh);
  /// Hands over the control edges and targets that name `old`.
  void supersede(const Node& old, Node& fresh);
  Port resolved(Port port) const;
  /// Applies the replacements, drops what is not needed, and finds the users.
  void tidy();

  const PassOptions& options;
  Optimized result{std::make_shared<GraphState>(), {}};
  /// Kernels whose inputs do not fit, which fail if they run.
  std::unordered_set<const Node*> failing;

 private:
  void update(Ports& ports, std::vector<Node*>& nodes) const;
  void find_users(const std::vector<bool>& needed);

  /// By node id, as far as there are any: where in `replacements_` its outputs' are, and its heir.
  struct Change {
    std::ptrdiff_t first = -1;
    Node* heir = nullptr;
  };
  Change& change_of(const Node& node);

  std::vector<Change> changes_;
  Ports replacements_;
  /// Node i's users are from `first_user_[i]` up to `first_user_[i + 1]`.
  std::vector<std::size_t> first_user_;
  std::vector<Node*> users_;
};

inline Frame& loop_frame(const Node& loop) { return *loop.get<Construct>().frames.front(); }
/// Whether the value comes from outside `frame`, and so is the same in all its iterations.
inline bool is_outside(Port port, const Frame& frame) { return !within(port.node->frame, &frame); }
/// `frame`, or the frame around the outermost loop that leads to it and that `varies` is false for.
/// Recomputed blocks may lie between, since they always run.
template <class Varies>
Frame* outermost_home(Frame* frame, const Varies& varies) {
  Frame* home = frame;
  for (; (frame->kind == Frame::Kind::loop || frame->always_taken) && !varies(*frame);
       frame = frame->parent) {
    if (frame->kind == Frame::Kind::loop) home = frame->parent;
  }
  return home;
}
/// The trip count of a loop that has one before it starts: -1 if only the run knows it.
std::optional<std::int64_t> trips_of(const Node& loop);
/// If the node stacks the rows of an array, replaces it with that array.
void skip_restacking(Editor& editor, Node& node);
Signature signature_of(const Node& node);

// The passes, in the order in which they run.

/// Fills the editor with what the request needs, for these feed shapes. It simplifies and hoists.
void specialize(Editor& editor, const GraphState& graph, const PlanRequest& request,
                const std::vector<Shape>& feed_shapes);
void batch_products(Editor& editor);
void small_tables(Editor& editor);
void choose_winograd(Editor& editor);
void split_rows(Editor& editor);
void pack_weights(Editor& editor);
void compile_scalar_loops(Editor& editor);
void rematerialize(Editor& editor);
void fuse(Editor& editor);

/// If a fusion can do the node's work, the dtype that it computes in, or bool if either will do.
std::optional<DType> fusion_dtype(const Editor& editor, const Node& node);

}  // namespace freshet::internal
