// Writes a graph's frames and nodes as lines of text, and its constants as tensors.
#include "runtime/io/graph/writer.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "autodiff/reverse/reverse.h"
#include "core/build/builder.h"
#include "core/ir/liveness.h"
#include "core/tensor/storage.h"
#include "runtime/io/checksums.h"
#include "runtime/io/graph/fields.h"
#include "runtime/io/graph/records.h"
#include "runtime/io/graph/saved_ops.h"
#include "runtime/io/graph/selection.h"

namespace freshet::internal {
namespace {

std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()};
}

bool is_librarys(const Node& node) {
  const SavedOp* op = find_saved_op(node.primitive->name);
  return op != nullptr && op->record == node.primitive;
}

/// Why a file cannot hold that op's node; null if it can.
const char* obstacle(const Node& node) {
  if (is_librarys(node)) return nullptr;
  if (!node.marks.is_users) return "it calls into this program; build the graph without it";
  if (node.attributes.has_value() && !node.attributes.is_data())
    return "its attributes are not data; make them a struct with FRESHET_FIELDS";
  try {
    if (node.primitive->attributes.parse(node.attributes.text()) == node.attributes) return nullptr;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): they are of another type
  }
  return "its attributes cannot be read back; set its record's `attributes` to a value of their "
         "type";
}

class Writer {
 public:
  Writer(const GraphState& graph, const StartingValues& values, TensorFile& file)
      : graph_(graph), values_(values), file_(file), numbers_(graph.nodes.size(), -1) {
    for (const auto& [name, tensor] : file.tensors) by_bytes_.emplace(bytes_of(tensor), name);
  }

  Records write(const Interface& interface, bool resumes) {
    std::vector<Node*> named = checked_roots(interface);
    for (const auto& [name, entries] : graph_.collections) {
      for (const auto& [scope, port] : entries) named.push_back(port.node);
    }
    saved_ = nodes_to_save(graph_, named, values_);
    for (const Frame& frame : graph_.frames) {
      if (frame.owner != nullptr && saved_[frame.owner->id]) add_frame(frame);
    }
    // Nodes keep the order that they were built in, which gradients add up in. One that was put
    // before an older one of its frame moves there.
    std::map<const Frame*, std::size_t> done;
    for (const Node& node : graph_.nodes) {
      while (saved_[node.id] && numbers_[node.id] < 0) {
        const Node& next = *node.frame->nodes[done[node.frame]++];
        if (saved_[next.id]) add_node(next);
      }
    }
    std::string text = frame_lines_;
    for (auto& [line, attributes, original] : lines_) {
      // Only now does a loop variable's next value have a number.
      if (line.role == Role::carried) line.inputs[1] = ref(original->inputs[1]);
      text += "node " + record_text(std::move(line)) + (attributes.empty() ? "" : "\t") +
              attributes + '\n';
    }
    text += "graph " + record_text(summary(interface, resumes)) + '\n';
    const Tensor bytes = uninitialized(u8, {std::ssize(text)});
    std::ranges::copy(text, raw<char>(bytes));
    add_tensor(kGraph, bytes);
    return {users_ops_.begin(), users_ops_.end()};
  }

 private:
  struct Line {
    stored::Node node;
    std::string attributes;
    const Node* original;
  };

  /// The interface's nodes, once it is clear that a loaded graph could run them.
  std::vector<Node*> checked_roots(const Interface& interface) const {
    std::vector<Node*> roots = nodes_in(graph_, interface.targets.items());
    for (const Value& output : interface.outputs.items())
      roots.push_back(port_in(graph_, output).node);
    std::set<const Node*> fed;
    for (const Value& input : interface.inputs.items())
      fed.insert(roots.emplace_back(port_in(graph_, input).node));
    require_complete(graph_, roots);
    const std::vector<bool> needed = needed_to_start(graph_, roots, values_);
    for (const Node& node : graph_.nodes) {
      if (!needed[node.id]) continue;
      if (node.role == Role::input && !fed.contains(&node))
        fail("{}: the outputs or targets need it, so name it among the inputs", describe(node));
      if (const char* why = node.role == Role::kernel ? obstacle(node) : nullptr)
        fail("{}: the outputs or targets need it, but {}", describe(node), why);
    }
    return roots;
  }

  bool has(const Node* node) const { return node == nullptr || saved_[node->id]; }
  int number(const Node* node) const { return numbers_[node->id]; }
  std::optional<int> number_if_any(const Node* node) const {
    return node != nullptr ? std::optional(number(node)) : std::nullopt;
  }
  stored::Ref ref(Port port) const { return {number(port.node), port.index}; }
  int number(const Frame* frame) const { return frame->depth == 0 ? 0 : frames_.at(frame); }

  void add_frame(const Frame& frame) {
    const auto test = std::ranges::count_if(std::span(frame.nodes).first(frame.body_start),
                                            [&](const Node* node) { return has(node); });
    frame_lines_ += "frame " +
                    record_text(stored::Frame{number(frame.parent), frame.kind == Frame::Kind::loop,
                                              static_cast<int>(test), frame.parallel_iterations,
                                              frame.always_taken, frame.recompute}) +
                    '\n';
    frames_.emplace(&frame, frames_.size() + 1);
  }

  void add_tensor(const std::string& name, const Tensor& tensor) {
    require(file_.tensors.emplace(name, tensor).second, "the name \"{}\" is reserved", name);
  }

  std::string constant_text(const Tensor& tensor) {
    if (tensor.dtype() == DType::none)
      return record_text(stored::Constant{.shape = tensor.shape()});
    if (tensor.shape().rank() == 0) {
      const auto number = tensor.item<double>();
      if (!std::isnan(number) && bytes_of(Tensor(number).to(tensor.dtype())) == bytes_of(tensor))
        return record_text(stored::Constant{.scalar = {{tensor.dtype(), number}}});
    }
    for (auto [twin, end] = by_bytes_.equal_range(bytes_of(tensor)); twin != end; ++twin) {
      const Tensor& other = file_.tensors.at(twin->second);
      if (other.dtype() == tensor.dtype() && other.shape() == tensor.shape())
        return record_text(stored::Constant{twin->second});
    }
    const std::string name = message("{}:{}", kGraph, constants_++);
    add_tensor(name, tensor);
    by_bytes_.emplace(bytes_of(file_.tensors.at(name)), name);
    return record_text(stored::Constant{name});
  }

  void add_node(const Node& node) {
    stored::Node line{.role = node.role,
                      .frame = number(node.frame),
                      .after = number_if_any(node.after),
                      .on_request = node.on_request,
                      .in_gradient = node.marks.is_gradient,
                      .scope = *node.scope,
                      .device = *node.device};
    if (node.source.file != nullptr) {
      const std::string_view path = node.source.file;
      line.file = path.substr(path.find_last_of('/') + 1);
      line.line = node.source.line;
    }
    for (const Port input : node.inputs) line.inputs.push_back(ref(input));
    for (const Node* control : node.controls) line.controls.push_back(number(control));
    std::string attributes = attributes_text(node, line);
    numbers_[node.id] = static_cast<int>(lines_.size());
    lines_.push_back({std::move(line), std::move(attributes), &node});
  }

  /// It also completes `line`.
  std::string attributes_text(const Node& node, stored::Node& line) {
    switch (node.role) {
      case Role::kernel:
        return op_text(node, line);
      case Role::input: {
        const auto& [name, axis] = node.get<InputInfo>();
        return record_text(stored::Input{name, node.types[0].dtype, node.types[0].shape,
                                         axis >= 0 ? std::optional(axis) : std::nullopt});
      }
      case Role::constant:
        return constant_text(node.get<Tensor>());
      case Role::variable:
        return variable_text(node, line);
      case Role::loop:
      case Role::branch: {
        stored::Construct construct;
        for (const Frame* frame : node.get<Construct>().frames)
          construct.frames.push_back(number(frame));
        return record_text(construct);
      }
      case Role::carried:
        return record_text(node.get<CarriedInfo>().changes_shape
                               ? stored::Carried{node.types[0].shape}
                               : stored::Carried{});
      case Role::collect: {
        const auto [frame, reversed] = node.get<Collect>();
        return record_text(
            stored::Collect{frame == frame->owner->get<Construct>().frames[0] ? 0 : 1, reversed});
      }
      default:
        return node.attributes.text();
    }
  }

  std::string variable_text(const Node& node, stored::Node& line) {
    const auto& info = node.get<VariableInfo>();
    line.inputs = {ref(info.initial)};
    if (const auto value = values_.find(&node); value != values_.end()) {
      line.inputs = {{static_cast<int>(lines_.size()), 0}};
      lines_.push_back({{.role = Role::constant, .scope = line.scope, .device = line.device},
                        info.options.transient ? constant_text(value->second)
                                               : record_text(stored::Constant{info.name}),
                        nullptr});
    }
    return record_text(stored::Variable{info.name, info.options.trainable, info.frozen,
                                        info.options.transient, info.options.holding, info.owner,
                                        info.total});
  }

  std::string op_text(const Node& node, stored::Node& line) {
    stored::Unsaved unsaved{node.primitive->name};
    for (const Type& type : node.types) {
      line.gives.push_back(type.dtype);
      unsaved.types.emplace_back(type.dtype, type.shape);
    }
    if (obstacle(node) != nullptr) {
      line.op = unsaved_record().name;
      return record_text(unsaved);
    }
    line.op = node.primitive->name;
    if (node.marks.policy.cast != nullptr) line.policy = node.marks.policy.precision;
    if (node.primitive == &custom_gradient_record()) return "";
    if (is_librarys(node)) {
      std::string text = text_without(node.attributes, kReplicasFields);
      if (parse_over(node.primitive->attributes, text) != node.attributes)
        fail("{}: a file cannot hold its attributes {}", describe(node), node.attributes.text());
      return text;
    }
    line.is_users = true;
    users_ops_.insert(node.primitive);
    return node.attributes.text();
  }

  stored::Summary summary(const Interface& interface, bool resumes) const {
    stored::Summary all{.resumes = resumes,
                        .random_ops = graph_.random_ops,
                        .scopes = {std::next(graph_.strings.begin()), graph_.strings.end()},
                        .frozen = graph_.frozen_scopes,
                        .layers = {graph_.layer_counts.begin(), graph_.layer_counts.end()},
                        .metrics = {graph_.metric_counts.begin(), graph_.metric_counts.end()},
                        .cells = {graph_.cells.begin(), graph_.cells.end()},
                        .mixed_precision = graph_.cast != nullptr};
    for (const auto& [name, input] : interface.inputs)
      all.inputs.emplace_back(name, ref(port_of(input)));
    for (const auto& [name, output] : interface.outputs)
      all.outputs.emplace_back(name, ref(port_of(output)));
    for (const auto& [name, target] : interface.targets)
      all.targets.emplace_back(name, number_if_any(HandleAccess::get(target).node));
    for (const auto& [name, entries] : graph_.collections) {
      auto& kept = all.collections.emplace_back(name, stored::ByName<stored::Ref>()).second;
      for (const auto& [scope, port] : entries) {
        if (has(port.node)) kept.emplace_back(*scope, ref(port));
      }
    }
    add_training(all);
    return all;
  }

  void add_training(stored::Summary& all) const {
    const auto update = [&](UpdateEntry::Use use) {
      return stored::Update{number(use.update),
                            has(use.result) ? number_if_any(use.result) : std::nullopt};
    };
    for (const UpdateEntry& entry : graph_.updates) {
      for (const UpdateEntry::Use use : entry.uses) {
        if (has(use.update)) all.updates.emplace_back(*entry.scope, update(use));
      }
    }
    for (const UpdateEntry::Use use : graph_.unasked_updates) {
      if (has(use.update)) all.unasked_updates.push_back(update(use));
    }
    for (const Port loss : graph_.losses) {
      if (has(loss.node)) all.losses.push_back(ref(loss));
    }
    for (const OptimizerStep& step : graph_.optimizer_steps) {
      if (!has(step.op)) continue;
      stored::Step& kept = all.steps.emplace_back(stored::Step{number(step.op)});
      for (const auto& [variable, gradient] : step.gradients)
        kept.gradients.emplace_back(number(variable), ref(gradient));
      if (step.is_finite.node != nullptr) kept.is_finite = ref(step.is_finite);
    }
    if (const auto& scaling = graph_.loss_scaling)
      all.loss_scaling = {scaling->initial, scaling->growth_interval, scaling->most_skips};
  }

  const GraphState& graph_;
  const StartingValues& values_;
  TensorFile& file_;
  // By node id.
  std::vector<bool> saved_;
  std::vector<int> numbers_;
  std::map<const Frame*, int> frames_;
  std::string frame_lines_;
  std::vector<Line> lines_;
  std::unordered_multimap<std::string_view, std::string> by_bytes_;
  int constants_ = 0;
  std::set<const Primitive*> users_ops_;
};

}  // namespace

Records write_graph(const GraphState& graph, const Interface& interface,
                    const StartingValues& values, bool resumes, TensorFile& file) {
  return Writer(graph, values, file).write(interface, resumes);
}

}  // namespace freshet::internal
