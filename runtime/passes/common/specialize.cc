// Copies what a request needs into a private graph, with the sizes that its feeds settle.
//
// Each node is simplified as it is copied, and goes into the outermost loop that it changes in.
#include <algorithm>

#include "core/build/frames.h"
#include "core/ir/liveness.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/defs/records.h"
#include "runtime/passes/common/known_values.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

class Specializer {
 public:
  Specializer(Editor& editor, const GraphState& graph, const PlanRequest& request)
      : editor_(editor),
        out_(editor.graph()),
        passes_(editor.options.passes),
        known_(editor),
        needed_(needed_by(graph, request.roots(), Edges::all)),
        settles_size_(needed_by(graph, computed_shapes(graph), Edges::data)),
        copies_(graph.nodes.size()),
        reads_(graph.variables.size()),
        root_(graph.frames.front()) {
    out_.variables.resize(graph.variables.size());
  }

  void run(const PlanRequest& request, const std::vector<Shape>& feed_shapes) {
    PlanRequest& result = editor_.result.request;
    for (std::size_t i = 0; i < request.inputs.size(); ++i) {
      Node& input = copy(*request.inputs[i], {});
      input.types[0].shape = feed_shapes[i];
      result.inputs.push_back(&input);
    }
    copy_nodes(root_, 0, root_.nodes.size());
    for (const Port fetch : request.fetches) result.fetches.push_back(value(fetch));
    if (editor_.options.targets_all) return;
    for (const Node* target : request.targets) result.targets.push_back(copies_[target->id].node);
  }

 private:
  /// Sizes are worked out whatever the switches say, since those that are known decide the shape of
  /// what a loop of no iterations stacks.
  bool simplifies(const Node& node) const { return passes_.simplify || settles_size_[node.id]; }

  Port value(Port port) const {
    const Port first = copies_[port.node->id];
    return {first.node, first.index + port.index};
  }

  std::vector<Node*> controls_of(const Node& node) const {
    std::vector<Node*> controls;
    if (node.after != nullptr) controls.push_back(copies_[node.after->id].node);
    for (const Node* control : node.controls) controls.push_back(copies_[control->id].node);
    return controls;
  }

  /// A node need not go through an identity that only waits for what the node waits for itself.
  Ports inputs_of(const Node& node, const std::vector<Node*>& controls) const {
    Ports inputs;
    inputs.reserve(node.inputs.size());
    for (const Port input : node.inputs) {
      const Port port = value(input);
      const Node& from = *port.node;
      const bool skips = simplifies(node) && from.role == Role::identity &&
                         from.inputs.size() == 1 && from.controls == controls;
      inputs.push_back(skips ? from.inputs[0] : port);
    }
    return inputs;
  }

  Node& copy(const Node& node, Ports inputs, std::vector<Node*> controls = {}) {
    Node& made = *copy_node(out_, node, std::move(inputs));
    made.controls = std::move(controls);
    copies_[node.id] = {&made};
    return made;
  }

  void must_run(Node& node) { editor_.result.request.targets.push_back(&node); }

  /// `node` gives what `port` has, once its controls have run.
  void forward(const Node& node, Port port, std::vector<Node*> controls) {
    copies_[node.id] = port;
    if (controls.empty()) return;
    editor_.stand_in_for(node);
    copies_[node.id] = {add_node(out_, Role::identity, {port}, {port.type()})};
    copies_[node.id].node->controls = std::move(controls);
  }

  template <class Varies>
  Frame* home(const Varies& varies) const {
    return passes_.hoist ? outermost_home(out_.context.frame, varies) : out_.context.frame;
  }

  void copy_nodes(const Frame& frame, std::size_t first, std::size_t last) {
    for (const Node* node : std::span(frame.nodes).subspan(first, last - first)) {
      // Feeds come first, and what crosses a frame's border comes with the frame.
      if (needed_[node->id] && copies_[node->id].node == nullptr) add(*node);
    }
  }

  void add(const Node& node) {
    if (is_construct(node)) return add_construct(node);
    std::vector<Node*> controls = controls_of(node);
    Ports inputs = inputs_of(node, controls);
    switch (node.role) {
      case Role::kernel:
        return add_kernel(node, std::move(inputs), std::move(controls));
      case Role::constant:
        return forward(node, known_.constant(node.get<Tensor>(), node), std::move(controls));
      case Role::variable:
        out_.variables[node.get<VariableInfo>().index] = &copy(node, {}, std::move(controls));
        return;
      case Role::read:
        return forward(node, read(node, inputs[0]), std::move(controls));
      case Role::assign:
        reads_[index_of(inputs[1])] = nullptr;
        return must_run(copy(node, std::move(inputs), std::move(controls)));
      case Role::identity:
      case Role::stop:
        for (const Port other : std::span(inputs).subspan(1)) controls.push_back(other.node);
        return forward(node, inputs[0], std::move(controls));
      case Role::item:
        return add_item(node, inputs[0], std::move(controls));
      case Role::group:
        copy(node, {}, std::move(controls));
        return;
      default:  // an input that is not fed fails, and a random key counts the run
        return must_run(copy(node, {}, std::move(controls)));
    }
  }

  static int index_of(Port variable) { return variable.node->get<VariableInfo>().index; }

  Port read(const Node& node, Port variable) {
    const int index = index_of(variable);
    Node*& last = reads_[index];
    if (!passes_.simplify || last == nullptr || !within(out_.context.frame, last->frame)) {
      const ContextGuard there(
          out_, home([&](const Frame& loop) { return written_.at(&loop).contains(index); }));
      last = copy_node(out_, node, {variable});
    }
    return {last};
  }

  void add_item(const Node& node, Port list, std::vector<Node*> controls) {
    Types types{list.type()};
    --types[0].list_depth;
    if (simplifies(node) && is_known_shape(types[0]))
      return forward(node, known_.constant(bare_shape(types[0].shape), node), std::move(controls));
    // If what was saved never changed, it is still there.
    Port saved = list;
    while (saved.node->role == Role::collect ||
           (saved.node->role == Role::item && saved.type().list_depth > 0))
      saved = saved.node->inputs[saved.node->role == Role::collect ? 1 : 0];
    if (passes_.hoist && saved.type() == types[0] && saved.type().list_depth == 0 &&
        within(list.node->frame, saved.node->frame))
      return forward(node, saved, std::move(controls));
    copy(node, {list}, std::move(controls)).types = types;
  }

  void add_kernel(const Node& node, Ports inputs, std::vector<Node*> controls) {
    Node draft{.role = Role::kernel,
               .marks = node.marks,
               .primitive = node.primitive,
               .attributes = node.attributes,
               .inputs = std::move(inputs),
               .types = {},
               .controls = {},
               .frame = out_.context.frame,
               .scope = node.scope,
               .device = node.device,
               .source = node.source};
    const bool fits = infer(draft, node.types);
    if (fits && simplifies(node)) {
      if (const Port simple = simplified(draft); simple.node != nullptr)
        return forward(node, simple, std::move(controls));
    }
    const bool is_pure = fits && editor_.is_pure(draft);
    const bool is_free = is_pure && controls.empty();
    if (is_free) {
      draft.frame = home([&](const Frame& loop) {
        return !std::ranges::all_of(draft.inputs,
                                    [&](Port port) { return is_outside(port, loop); });
      });
      if (Node* twin = passes_.simplify ? known_.twin_of(draft) : nullptr)
        return forward(node, {twin}, {});
    }
    const ContextGuard there(out_, draft.frame);
    Node& made = copy(node, std::move(draft.inputs), std::move(controls));
    if (fits) made.types = std::move(draft.types);
    if (!fits) editor_.failing.insert(&made);
    if (is_free && passes_.simplify) known_.remember(made);
    if (!is_pure) must_run(made);
  }

  static bool infer(Node& draft, const Types& as_built) {
    try {
      draft.types = draft.primitive->infer(signature_of(draft));
      return std::ranges::equal(draft.types, as_built, [&](const Type& now, const Type& then) {
        return !draft.marks.is_users ||
               (now.dtype == then.dtype && compatible(now.shape, then.shape));
      });
    } catch (const std::bad_alloc&) {
      throw;  // it may pass, and must not shape a plan that is kept
    } catch (const std::exception&) {
      return false;  // it may lie in a branch that is not taken
    }
  }

  /// A value that is there already and that the node would give, if there is one.
  Port simplified(const Node& draft) {
    const Traits& traits = draft.primitive->traits;
    if (draft.types.size() == 1 && is_known_shape(draft.types[0]))
      return known_.constant(bare_shape(draft.types[0].shape), draft);
    const Port first = draft.inputs[0];
    if (traits.keeps_same_type && draft.types[0] == first.type() && editor_.is_pure(draft) &&
        (first.node->device == draft.device || first.node->role == Role::constant))
      return first;
    return known_.folded(draft);
  }

  void add_construct(const Node& node) {
    const std::vector<Frame*>& frames = node.get<Construct>().frames;
    std::vector<Frame*> made;
    for (const Frame* frame : frames) made.push_back(copy_frame(*frame));
    editor_.stand_in_for(node);
    const Port condition = value(node.inputs[0]);
    Node* owner = node.role == Role::loop ? finish_loop(out_, made[0], condition)
                                          : finish_branch(out_, made[0], made[1], condition);
    owner->controls = controls_of(node);
    copies_[node.id] = {owner};
    for (std::size_t side = 0; side < frames.size(); ++side) {
      for (const Node* exit : frames[side]->exits) {
        if (needed_[exit->id]) add_exit(*exit, made[side]);
      }
    }
  }

  void add_exit(const Node& exit, Frame* frame) {
    Ports values = inputs_of(exit, {});
    values.erase(values.begin());
    editor_.stand_in_for(exit);
    const Port made = exit.role == Role::merge ? add_merge(out_, frame->owner, values)
                      : exit.role == Role::last
                          ? add_last(out_, values[0])
                          : add_collect(out_, frame, values[0], exit.get<Collect>().reversed);
    made.node->device = exit.device;
    copies_[exit.id] = made;
  }

  Frame* copy_frame(const Frame& frame) {
    Frame* made = new_frame(out_, frame.kind);
    made->parallel_iterations = frame.parallel_iterations;
    made->always_taken = frame.always_taken;
    std::set<int>& written = written_[made];
    for (const Node* write : frame.writes) {
      if (needed_[write->id]) written.insert(index_of(write->inputs[1]));
    }
    for (const int variable : written) reads_[variable] = nullptr;
    const ContextGuard inside(out_, made);
    std::vector<const Node*> variables;
    for (const Node* node : frame.nodes) {
      if (node->role != Role::carried || !needed_[node->id]) continue;
      const Port initial = value(node->inputs[0]);
      Node& carried = copy(*variables.emplace_back(node), {initial});
      if (!node->get<bool>()) carried.types = {initial.type()};
    }
    copy_nodes(frame, 0, frame.body_start);
    made->body_start = made->nodes.size();
    copy_nodes(frame, frame.body_start, frame.nodes.size());
    for (const Node* node : variables) {
      Node& carried = *copies_[node->id].node;
      const Port next = carried.inputs.emplace_back(value(node->inputs[1]));
      // Its first shape may have been folded in, so it must still fail if that changes.
      if (next.type() != carried.types[0]) must_run(carried);
    }
    return made;
  }

  Editor& editor_;
  GraphState& out_;
  const Passes& passes_;
  KnownValues known_;
  std::vector<bool> needed_;
  std::vector<bool> settles_size_;
  Ports copies_;  // by node id: its first output
  /// By variable: a read since which nothing has written it.
  std::vector<Node*> reads_;
  std::map<const Frame*, std::set<int>> written_;
  const Frame& root_;
};

}  // namespace

std::vector<Node*> computed_shapes(const GraphState& graph) {
  const auto is_number = [](Port input) { return input.type().dtype != DType::none; };
  std::vector<Node*> found;
  for (const Frame& frame : graph.frames) {
    std::ranges::copy_if(frame.nodes, std::back_inserter(found), [&](const Node* node) {
      return node->primitive == &make_shape_record() &&
             std::ranges::any_of(node->inputs, is_number);
    });
  }
  return found;
}

void specialize(Editor& editor, const GraphState& graph, const PlanRequest& request,
                const std::vector<Shape>& feed_shapes) {
  Specializer(editor, graph, request).run(request, feed_shapes);
}

}  // namespace freshet::internal
