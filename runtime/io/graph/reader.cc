// Builds a graph from a file's lines, trusting none of them.
//
// Nodes are added by the functions that built them first, so their types are inferred again.
// Planning relies on the IR's rules, which hold by these checks:
//
// - A node names only earlier ones, but for a loop variable's next value.
// - A value is used only in its frame and those inside it.
// - A finished frame gains only what gradients add: exits, and the shapes of its own values.
// - A list is taken apart by the kind of frame that made it.
#include "runtime/io/graph/reader.h"

#include <algorithm>

#include "autodiff/reverse/reverse.h"
#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/build/inference.h"
#include "core/build/scopes.h"
#include "core/ir/liveness.h"
#include "core/tensor/elements.h"
#include "core/tensor/shapes.h"
#include "core/tensor/storage.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/records.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/checksums.h"
#include "runtime/io/graph/fields.h"
#include "runtime/io/graph/saved_ops.h"

namespace freshet::internal {
namespace {

/// A source file's name, which lasts as those of the program's own do: errors and traces may refer
/// to it when its graph is gone.
const char* lasting(const std::string& file) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::scoped_lock lock(mutex);
  return file.empty() ? nullptr : names.insert(file).first->c_str();
}

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

bool is_shape_of(const Node& node) {
  return node.primitive == find_saved_op("shape_of")->record &&
         node.inputs[0].node->frame == node.frame;
}

/// Whether `control` comes before `node` in program order.
bool precedes(const Node* control, const Node* node) {
  while (control->frame != node->frame) {
    const Node* owner = node->frame->owner;
    if (owner == control->frame->owner) return control->frame == owner->get<Construct>().frames[0];
    const Node*& deeper = control->frame->depth > node->frame->depth ? control : node;
    deeper = deeper->frame->owner;
  }
  return control->id < node->id;
}

class Reader {
 public:
  Reader(GraphState& graph, const TensorFile& file, const Registry& users_ops)
      : graph_(graph), file_(file), users_ops_(users_ops) {}

  Interface read(std::string_view text) {
    const ContextGuard restores(graph_);
    for (int line = 1; !text.empty(); ++line) {
      std::string_view rest = take_until(text, '\n');
      const std::string_view kind = take_until(rest, ' ');
      try {
        if (kind == "graph" && text.empty()) return finish(parse_record<stored::Summary>(rest));
        require(kind == "node" || kind == "frame", "it is neither a node nor a frame");
        require(std::cmp_less_equal(line, stored::kMostNodes),
                "a graph can have at most {} nodes and frames", stored::kMostNodes);
        const std::string_view record = take_until(rest, '\t');
        kind == "node" ? add(parse_record<stored::Node>(record), rest)
                       : add(parse_record<stored::Frame>(record));
      } catch (const std::bad_alloc&) {
        throw;
      } catch (const std::exception&) {
        fail("line {} of its graph: {}", line, current_exception_text());
      }
    }
    fail("its graph lacks the last line");
  }

 private:
  Frame* frame_at(int number) {
    require(number >= 0 && number < std::ssize(graph_.frames), "there is no frame {}", number);
    return &graph_.frames[number];
  }

  void add(const stored::Frame& line) {
    graph_.context.frame = frame_at(line.parent);
    require(line.parallel_iterations >= 1 && line.test >= 0 &&
                (line.is_loop ? !line.always_taken : line.test == 0) &&
                (line.always_taken || !line.recompute),
            "a frame cannot have these settings");
    Frame* frame = new_frame(graph_, line.is_loop ? Frame::Kind::loop : Frame::Kind::branch);
    frame->body_start = line.test;
    frame->parallel_iterations = line.parallel_iterations;
    frame->always_taken = line.always_taken;
    frame->recompute = line.recompute;
  }

  void add(const stored::Node& line, std::string_view attributes) {
    Frame* frame = graph_.context.frame = frame_at(line.frame);
    const std::string* scope = graph_.context.scope = graph_.intern(checked_name(line.scope));
    const SourceLine source = current_line() = {lasting(checked_name(line.file)), line.line};
    std::vector<Node*> controls;
    for (const int control : line.controls) controls.push_back(node_at(graph_, control));
    Node* after = line.after ? node_at(graph_, *line.after) : nullptr;

    lists_.emplace_back();
    Node& node = *add_by_role(line, attributes);
    const bool waits = after != nullptr || !controls.empty();
    const bool is_exit = node.role >= Role::last;
    require(node.frame == frame, "it does not lie in the frame of its loop or branch");
    require(!waits || !(is_exit || node.role == Role::carried || node.role == Role::input ||
                        node.role == Role::variable),
            "a node of this role has no control edges");
    require(frame->owner == nullptr || is_exit || (is_shape_of(node) && !waits),
            "its frame is finished");
    require(std::ssize(lists_.back()) <= kMaxFrameDepth + 1, "its lists nest too deeply");
    node.controls = std::move(controls);
    node.after = after;
    node.on_request = line.on_request;
    node.marks.is_gradient = line.in_gradient;
    node.scope = scope;
    node.device =
        graph_.intern(line.device.empty() ? "" : canonical_device(checked_name(line.device)));
    node.source = source;
  }

  /// A value that `frame` can use, and could when it was finished.
  Port seen_from(const Frame* frame, stored::Ref ref) {
    const Port port = value_at(graph_, ref);
    const Node& node = *port.node;
    require(within(frame, node.frame) &&
                (frame->owner == nullptr || node.frame == frame || node.id < frame->owner->id),
            "node {} is out of its reach", node.id);
    return port;
  }
  Port seen(stored::Ref ref) { return seen_from(graph_.context.frame, ref); }
  Ports all_seen(const std::vector<stored::Ref>& refs) {
    Ports ports;
    for (const stored::Ref& ref : refs) ports.push_back(seen(ref));
    return ports;
  }

  Port with_role(stored::Ref ref, Role role) {
    Node* node = node_at(graph_, ref.first);
    require(node->role == role && ref.second == 0, "node {} is not a {}", node->id,
            Attributes(role).text());
    return {node};
  }

  std::string& list_of(Port port) { return lists_[port.node->id]; }
  static char letter_of(const Frame& frame) { return frame.kind == Frame::Kind::loop ? 'l' : 'b'; }

  /// Two values that can take each other's place, whatever their sizes.
  void require_alike(Port a, Port b) {
    require(a.type().dtype == b.type().dtype && a.type().dtype != DType::none &&
                a.type().shape.rank() == b.type().shape.rank() && list_of(a) == list_of(b),
            "{} does not go with {}", a.type(), b.type());
  }
  void require_fits(Port a, Port b) {
    require_alike(a, b);
    require(compatible(a.type().shape, b.type().shape), "{} does not fit {}", a.type(), b.type());
  }

  Node* add_by_role(const stored::Node& line, std::string_view attributes) {
    constexpr std::size_t kAny = -1;
    // The least and the most inputs, in the order of the roles.
    constexpr std::array<std::pair<std::size_t, std::size_t>, 17> kInputs{{{0, kAny},
                                                                           {0, 0},
                                                                           {0, 0},
                                                                           {1, 1},
                                                                           {1, 1},
                                                                           {2, 2},
                                                                           {1, kAny},
                                                                           {1, 1},
                                                                           {0, 0},
                                                                           {0, 0},
                                                                           {1, 1},
                                                                           {1, 1},
                                                                           {2, 2},
                                                                           {1, 2},
                                                                           {2, 2},
                                                                           {2, 3},
                                                                           {2, 2}}};
    const auto [least, most] = kInputs.at(static_cast<std::size_t>(line.role));
    const std::vector<stored::Ref>& in = line.inputs;
    require(in.size() >= least && in.size() <= most, "a node of this role cannot have {} inputs",
            in.size());
    switch (line.role) {
      case Role::kernel:
        return add_op(line, attributes);
      case Role::input:
        return add_input(parse_record<stored::Input>(attributes));
      case Role::constant:
        return add_constant(graph_, tensor_of(parse_record<stored::Constant>(attributes))).node;
      case Role::variable:
        return add_variable(parse_record<stored::Variable>(attributes), seen(in[0]));
      case Role::read: {
        const Port variable = with_role(in[0], Role::variable);
        return add_node(graph_, Role::read, {variable}, {variable.type()});
      }
      case Role::assign: {
        const Ports ports{seen(in[0]), with_role(in[1], Role::variable)};
        require_fits(ports[0], ports[1]);
        return add_node(graph_, Role::assign, ports, {ports[1].type()});
      }
      case Role::identity:
      case Role::stop: {
        const Ports ports = all_seen(in);
        lists_.back() = list_of(ports[0]);
        return add_node(graph_, line.role, ports, {ports[0].type()});
      }
      case Role::group:
        return add_group(graph_, {});
      case Role::random_key:
        return add_node(graph_, Role::random_key, {}, {{i64}}, parse_record<RandomKey>(attributes));
      case Role::loop:
        return add_loop(*open_frames(attributes, Frame::Kind::loop)[0], in[0]);
      case Role::branch:
        return add_branch(open_frames(attributes, Frame::Kind::branch), seen(in[0]));
      case Role::carried:
        return add_loop_variable(parse_record<stored::Carried>(attributes), in);
      case Role::item:
        return add_list_item(parse_record<ItemInfo>(attributes), in);
      case Role::last: {
        const Port carried = with_role(in[1], Role::carried);
        require(carried.node->frame->owner == with_role(in[0], Role::loop).node,
                "its variable is another loop's");
        lists_.back() = list_of(carried);
        return add_last(graph_, carried).node;
      }
      case Role::merge:
        return add_result(with_role(in[0], Role::branch).node, in);
      default:
        return add_list(parse_record<stored::Collect>(attributes), in);
    }
  }

  const Primitive& record_of(const stored::Node& line, const Types& inputs) const {
    if (line.is_users) {
      const auto found = users_ops_.by_name().find(line.op);
      if (found == users_ops_.by_name().end())
        fail("it needs the program's own op \"{}\"; pass its record in the option `ops`",
             excerpt(line.op));
      require_operands(line.op, "tt*", inputs);
      return *found->second;
    }
    const SavedOp* op = find_saved_op(line.op);
    if (op == nullptr) fail("there is no op \"{}\"; it may need a newer Freshet", excerpt(line.op));
    require_operands(line.op, op->operands, inputs);
    return *op->record;
  }

  Node* add_op(const stored::Node& line, std::string_view text) {
    const Ports ports = all_seen(line.inputs);
    Types types;
    for (const Port port : ports) types.push_back(port.type());
    const Primitive& record = record_of(line, types);
    const bool is_custom = &record == &custom_gradient_record();
    const Attributes attributes =
        is_custom
            ? without_rule(std::ssize(line.gives))
            : parse_over(record.attributes, text, line.is_users ? FieldNames() : kReplicasFields);
    const Policy policy{line.policy ? &cast_record() : nullptr, line.policy.value_or(f32)};
    require(policy.precision == f32 || is_half(policy.precision), "{} is no precision",
            policy.precision);
    // These two would otherwise make as many outputs as they are told to.
    require(is_custom ? line.gives.size() <= ports.size()
                      : &record != &split_record() ||
                            attributes.get<Split>().count == std::ssize(line.gives),
            "it cannot have {} outputs", line.gives.size());
    try {
      types = infer(record, {attributes, types}, policy);
      require(!types.empty() && std::ranges::equal(types, line.gives, {}, &Type::dtype),
              "its shape rule does not give the dtypes that it gave when it was saved");
      require((std::ranges::count(line.gives, DType::none) > 0) ==
                  (&record == &make_shape_record() || &record == find_saved_op("shape_of")->record),
              "it needs a dtype");
    } catch (const Error& error) {
      Check(graph_, record.name).fail("{}", error.what());
    }
    if (&record == &stack_record()) require(list_of(ports[0]) == "l", "it takes a loop's list");
    if (types[0].list_depth > 0)
      lists_.back() = &record == &unstack_record() ? "l" : list_of(ports[0]);
    if (ports.back().type().list_depth > 0) require_alike(ports[0], ports.back());
    Node* node = add_node(graph_, Role::kernel, ports, std::move(types), attributes);
    node->primitive = &record;
    node->marks.is_users = line.is_users || is_custom;
    node->marks.policy = policy;
    return node;
  }

  Node* add_input(const stored::Input& input) {
    require(graph_.context.frame == graph_.root(), "an input lies in the root frame");
    require(input.dtype != DType::none, "an input needs a dtype");
    return add_node(graph_, Role::input, {}, {{input.dtype, input.shape}},
                    InputInfo{checked_name(input.name),
                              input.split_axis ? input.shape.index(*input.split_axis) : -1});
  }

  Tensor tensor_of(const stored::Constant& constant) const {
    if (constant.tensor) {
      const auto found = file_.tensors.find(*constant.tensor);
      if (found == file_.tensors.end())
        fail("there is no tensor \"{}\"", excerpt(*constant.tensor));
      return found->second;
    }
    require(constant.scalar ? constant.scalar->first != DType::none : constant.shape.known(),
            "a constant needs a dtype and sizes");
    return constant.scalar ? Tensor(constant.scalar->second).to(constant.scalar->first)
                           : bare_shape(constant.shape);
  }

  Node* add_variable(const stored::Variable& own, Port initial) {
    const Type& type = initial.type();
    require(graph_.context.frame == graph_.root(), "a variable lies in the root frame");
    require_operands("a variable", "t", {type});
    const bool may_train =
        is_float(type.dtype) && !own.transient && own.holding == Holding::mirrored;
    require(type.shape.known() && (may_train || !(own.trainable || own.frozen)) &&
                (own.holding != Holding::sync_on_read || type.dtype != boolean) &&
                (own.holding != Holding::split || type.shape.rank() > 0),
            "a variable of {} cannot have these options", type);
    Node* node = add_node(graph_, Role::variable, {}, {type},
                          VariableInfo{checked_name(own.name),
                                       static_cast<int>(graph_.variables.size()),
                                       {type.dtype, own.trainable, own.transient, own.holding},
                                       initial,
                                       own.frozen,
                                       own.owner,
                                       own.total});
    graph_.variables.push_back(node);
    if (own.name.empty() || !graph_.variables_by_name.emplace(own.name, node).second)
      fail("\"{}\" is no name for another variable", excerpt(own.name));
    return node;
  }

  std::vector<Frame*> open_frames(std::string_view attributes, Frame::Kind kind) {
    std::vector<Frame*> frames;
    for (const int number : parse_record<stored::Construct>(attributes).frames) {
      const Frame* frame = frames.emplace_back(frame_at(number));
      require(
          frame->kind == kind && frame->owner == nullptr && frame->parent == graph_.context.frame,
          "frame {} cannot be its own", number);
    }
    require(kind == Frame::Kind::loop ? frames.size() == 1
                                      : frames.size() == 2 && frames[0] != frames[1],
            "a loop has one frame, and a branch two");
    return frames;
  }

  Node* add_loop(Frame& frame, stored::Ref ref) {
    require(frame.body_start <= frame.nodes.size(), "its test has more nodes than its frame");
    const auto test = std::span(frame.nodes).first(frame.body_start);
    require(std::ranges::count(test, Role::item, &Node::role) == 0, "its test takes an item");
    const Port condition = seen_from(&frame, ref);
    require(condition.node->frame == &frame
                ? condition.type() == Type{boolean} && std::ranges::count(test, condition.node) > 0
                : condition.type() == Type{boolean} || condition.type() == Type{i64},
            "it needs a count from outside, or a bool scalar from its test");
    for (Node* node : frame.nodes) {
      if (node->role != Role::carried) continue;
      const Port next = seen_from(&frame, next_values_.at(node));
      require_fits(next, {node});
      node->inputs.push_back(next);
    }
    return finish_loop(graph_, &frame, condition);
  }

  Node* add_branch(const std::vector<Frame*>& sides, Port predicate) {
    require(predicate.type() == Type{boolean}, "its predicate must be a bool scalar, not {}",
            predicate.type());
    const bool is_true =
        predicate.node->role == Role::constant && predicate.node->get<Tensor>().item<bool>();
    require(!sides[1]->always_taken &&
                (!sides[0]->always_taken || (is_true && sides[1]->nodes.empty())),
            "it is not always taken");
    return finish_branch(graph_, sides[0], sides[1], predicate);
  }

  Node* add_loop_variable(const stored::Carried& own, const std::vector<stored::Ref>& in) {
    const Frame* frame = graph_.context.frame;
    require(frame->kind == Frame::Kind::loop, "a loop variable lies in a loop");
    const Port initial = seen_from(frame->parent, in[0]);
    Type type = initial.type();
    require(!own.shape || type.list_depth == 0, "a list cannot change its shape");
    type.shape = own.shape.value_or(type.shape);
    lists_.back() = list_of(initial);
    const Port carried = add_carried(graph_, initial, type, own.shape.has_value());
    require_fits(initial, carried);
    next_values_[carried.node] = in[1];
    return carried.node;
  }

  Node* add_list_item(ItemInfo own, const std::vector<stored::Ref>& in) {
    const Frame* frame = graph_.context.frame;
    require(frame->parent != nullptr, "an item lies in a loop or branch");
    const Port list = seen_from(frame->parent, in[0]);
    require(list_of(list).starts_with(letter_of(*frame)), "node {} is no list for its frame",
            list.node->id);
    lists_.back() = list_of(list).substr(1);
    const Port restored = in.size() > 1 ? value_at(graph_, in[1]) : Port();
    const Port item = add_item(graph_, list, own.reversed);
    if (restored.node == nullptr) return item.node;
    require(restored.type() == item.type(), "it cannot restore {} from {}", restored.type(),
            list.type());
    item.node->inputs.push_back(restored);
    return item.node;
  }

  Node* add_result(Node* branch, const std::vector<stored::Ref>& in) {
    const std::vector<Frame*>& frames = branch->get<Construct>().frames;
    require(in.size() == (frames[0]->always_taken ? 2 : 3), "it needs a value for each side");
    Ports sides;
    for (std::size_t i = 1; i < in.size(); ++i) sides.push_back(seen_from(frames[i - 1], in[i]));
    require_alike(sides.front(), sides.back());
    lists_.back() = list_of(sides[0]);
    return add_merge(graph_, branch, sides).node;
  }

  Node* add_list(stored::Collect own, const std::vector<stored::Ref>& in) {
    const Node& owner = *node_at(graph_, in[0].first);
    require(is_construct(owner) && own.side >= 0 &&
                own.side < std::ssize(owner.get<Construct>().frames),
            "node {} has no such frame", owner.id);
    Frame* frame = owner.get<Construct>().frames[own.side];
    const Port value = seen_from(frame, in[1]);
    lists_.back() = letter_of(*frame) + list_of(value);
    return add_collect(graph_, frame, value, own.reversed).node;
  }

  void require_order() const {
    for (const Frame& frame : graph_.frames)
      require(frame.parent == nullptr || frame.owner != nullptr, "a frame has no loop or branch");
    for (const Node& node : graph_.nodes) {
      const auto is_before = [&](const Node* other) {
        return other == nullptr || precedes(other, &node);
      };
      require(is_before(node.after) && std::ranges::all_of(node.controls, is_before) &&
                  is_before(restored_value(node).node),
              "node {} waits for a later one", node.id);
    }
    std::vector<Node*> initials;
    for (const Node* variable : graph_.variables)
      initials.push_back(variable->get<VariableInfo>().initial.node);
    const std::vector<bool> initializes = needed_by(graph_, initials, Edges::data);
    for (const Node& node : graph_.nodes) {
      require(!initializes[node.id] || (node.role != Role::input && node.role != Role::assign),
              "an initial value depends on node {}, which needs a run", node.id);
    }
  }

  /// Later gradients use the lists and shapes that earlier ones made, as in the graph that was
  /// saved.
  void recall_saved_values() {
    std::set<Port> restored;
    for (const Node& node : graph_.nodes) restored.insert(restored_value(node));
    for (Node& node : graph_.nodes) {
      if (is_shape_of(node)) node.frame->shapes.emplace(node.inputs[0], Port{&node});
      if (node.role == Role::collect && !node.get<Collect>().reversed &&
          restored.contains(node.inputs[1]))
        node.get<Collect>().frame->saved[node.inputs[1]] = {&node};
    }
  }

  Interface finish(const stored::Summary& summary) {
    require_order();
    recall_saved_values();
    if (summary.resumes) {
      graph_.random_start = {integer_in<std::uint64_t>(file_.metadata.at(kSeed)).value(),
                             integer_in<std::uint64_t>(file_.metadata.at(kRandomSteps)).value()};
    }
    return read_summary(graph_, summary);
  }

  GraphState& graph_;
  const TensorFile& file_;
  const Registry& users_ops_;
  /// By node id, a letter for each level of its list from the outside in: whether a loop or a
  /// branch made it. The two differ in memory.
  std::vector<std::string> lists_;
  std::map<const Node*, stored::Ref> next_values_;
};

}  // namespace

Node* node_at(GraphState& graph, int number) {
  require(number >= 0 && number < std::ssize(graph.nodes), "there is no node {} before it", number);
  return &graph.nodes[number];
}

Port value_at(GraphState& graph, stored::Ref ref) {
  Node* node = node_at(graph, ref.first);
  require(ref.second >= 0 && ref.second < std::ssize(node->types) && node->role != Role::variable &&
              node->role != Role::branch,
          "node {} has no value {}", ref.first, ref.second);
  return {node, ref.second};
}

const std::string& checked_name(const std::string& name) {
  if (name.size() > stored::kLongestName)
    fail("the name \"{}\" has more than {} bytes", excerpt(name), stored::kLongestName);
  return name;
}

Interface read_graph(GraphState& graph, const TensorFile& file, const Registry& users_ops) {
  const std::span<const std::byte> text = file.tensors.at(kGraph).bytes();
  return Reader(graph, file, users_ops)
      .read({reinterpret_cast<const char*>(text.data()), text.size()});
}

}  // namespace freshet::internal
