// An export from start to end: the interface, the weights, the errors and the file.
#include <freshet/onnx.h>

#include <algorithm>

#include "core/build/builder.h"
#include "core/ir/liveness.h"
#include "core/tensor/storage.h"
#include "runtime/io/onnx/export/finish.h"
#include "runtime/io/onnx/export/translator.h"
#include "runtime/session/session_state.h"

namespace freshet {
namespace internal::onnx::exporting {
namespace {

Port input_port(const GraphState& graph, const Value& value) {
  const Port port = port_in(graph, value);
  require(port.node->role == Role::input, "{} is not an input", describe(*port.node));
  return port;
}

class Exporter {
 public:
  Exporter(SessionState& session, const Interface& interface)
      : session_(session),
        graph_(session.graph()),
        interface_(interface),
        outputs_(ports_in(graph_, interface.outputs.items())) {}

  Model run(const Feeds& fixed) {
    std::map<Port, Term> values = weights();
    const std::scoped_lock lock(graph_.mutex);
    for (const auto& [input, tensor] : fixed) fix(input_port(graph_, input), tensor, values);
    std::set<Port> seen;
    for (const auto& [name, input] : interface_.inputs) {
      const Port port = input_port(graph_, input);
      require(seen.insert(port).second, "{} is listed twice", describe(*port.node));
      if (!values.contains(port)) values[port] = add_input(name, port);
    }
    Translation shared{b_, session_.devices().host()};
    Translator translator(shared, graph_, outputs_);
    translator.values = std::move(values);
    b_.scope.clear();
    for (std::size_t i = 0; const Term& x : translator.run()) add_output(i++, x);

    Body& body = b_.root.body;
    std::vector<std::string> problems = prune(body);
    find_state(shared.can_run, problems);
    std::string list;
    std::set<std::string> listed;
    for (const std::string& problem : problems) {
      if (listed.insert(problem).second) list += message(" ({}) {}.", listed.size(), problem);
    }
    require(list.empty(), "the outputs need what cannot be exported:{}", list);
    rename(body, names_, b_.weights);
    return {.graph = std::move(body),
            .opset = kOpset,
            .producer = "Freshet",
            .metadata = interface_.metadata};
  }

 private:
  std::vector<bool> needed(Edges edges) const {
    return needed_by(graph_, PlanRequest{outputs_, {}, {}}.roots(), edges);
  }

  std::map<Port, Term> weights() {
    std::unique_lock lock(graph_.mutex);
    require(!outputs_.empty(), "the interface has no outputs");
    for (const Port output : outputs_) {
      require(output.node->frame == graph_.root(),
              "{} lies in a loop or branch; return it from there as a result",
              describe(*output.node));
    }
    std::vector<Node*> variables = graph_.variables;
    std::erase_if(variables,
                  [is = needed(Edges::data)](const Node* each) { return !is[each->id]; });
    lock.unlock();
    std::map<Port, Term> values;
    for (std::size_t i = 0; const Tensor& tensor : session_.snapshot(variables)) {
      Node* variable = variables[i++];
      values[{variable}] = constant_term(tensor, variable->get<VariableInfo>().name);
    }
    return values;
  }

  static void fix(Port input, Tensor tensor, std::map<Port, Term>& values) {
    const Type& type = input.type();
    const Type given{tensor.dtype(), tensor.shape()};
    if (tensor.shape().rank() == 0) tensor = converted_if_exact(tensor, type.dtype);
    require(tensor.dtype() == type.dtype && compatible(tensor.shape(), type.shape),
            "{} takes {}, but is fixed as {}", describe(*input.node), type, given);
    require(values.emplace(input, constant_term(tensor)).second, "{} is fixed twice",
            describe(*input.node));
  }

  /// `x` is in the plain layout. Each symbol is named after the first axis that has it.
  Declared declare(const std::string& name, const Term& x, Port port) {
    require(!name.empty(), "an input or output has an empty name");
    require(ports_.emplace(name, port).first->second == port,
            "two different values are called \"{}\"", name);
    names_[x.name] = name;
    Declared made = declared(x);
    made.dtype = x.dtype;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (!is_symbol(x.sizes[axis])) continue;
      (*made.sizes)[axis] =
          symbols_.emplace(x.sizes[axis], message("{}_{}", name, axis)).first->second;
    }
    return made;
  }

  Term add_input(const std::string& name, Port port) {
    const auto& [dtype, shape, depth] = port.type();
    Term x = b_.term(b_.fresh(), dtype, {shape.begin(), shape.end()});
    b_.root.body.inputs.push_back(declare(name, x, port));
    x.name = b_.cast(x.name, dtype, stored(dtype));
    return x;
  }

  void add_output(std::size_t i, const Term& x) {
    const std::string& name = interface_.outputs[i].first;
    Body& body = b_.root.body;
    const auto has_name = [&](const Declared& each) { return names_.at(each.name) == name; };
    const bool is_known = ports_.contains(name) && ports_.at(name) == outputs_[i];
    if (is_known && std::ranges::any_of(body.outputs, has_name)) return;
    if (is_known) return body.outputs.push_back(*std::ranges::find_if(body.inputs, has_name));
    // Mixed precision leaves no trace in the file.
    const DType dtype = graph_.cast != nullptr ? stored(x.dtype) : x.dtype;
    Name y = b_.cast(b_.plain(x), stored(dtype), dtype);
    if (body.initializers.find(y) != nullptr || names_.contains(y))
      y = b_.emit("Identity", {y}, 1)[0];
    body.outputs.push_back(declare(name, b_.term(y, dtype, x.sizes), outputs_[i]));
  }

  /// A run that writes a variable which it reads gives what no file with constant weights can.
  void find_state(const std::map<const Frame*, bool>& can_run,
                  std::vector<std::string>& problems) const {
    std::set<std::string> read;
    for (const auto& [name, tensor] : b_.root.body.initializers) {
      if (b_.weights.contains(name)) read.insert(b_.weights.at(name));
    }
    const std::vector<bool> runs = needed(Edges::all);
    for (const Node* write : graph_.root()->writes) {
      const std::string& name = write->inputs[1].node->get<VariableInfo>().name;
      const Frame* frame = write->frame;
      while (frame != nullptr && (!can_run.contains(frame) || can_run.at(frame)))
        frame = frame->parent;
      if (!runs[write->id] || !read.contains(name) || frame != nullptr) continue;
      problems.push_back(
          message("{}: it writes the variable \"{}\", but an ONNX model has no "
                  "state; make that an input and an output, or a loop's variable",
                  describe(*write), name));
    }
  }

  SessionState& session_;
  GraphState& graph_;
  const Interface& interface_;
  Ports outputs_;
  Builder b_;
  /// The interface's names, and what each stands for.
  std::map<Name, std::string> names_;
  std::map<std::string, Port> ports_;
  std::map<std::int64_t, std::string> symbols_;
};

}  // namespace
}  // namespace internal::onnx::exporting

void export_onnx(Session& session, const std::string& path, const Interface& interface,
                 const OnnxExportOptions& options) {
  using namespace internal;
  SessionState& state = SessionAccess::state(session);
  onnx::Model model;
  try {
    model = onnx::exporting::Exporter(state, interface).run(options.fixed);
  } catch (const Error& error) {
    fail("export_onnx to \"{}\": {}", path, error.what());
  }
  if (state.is_first_process()) onnx::write_model(path, model);
}

}  // namespace freshet
