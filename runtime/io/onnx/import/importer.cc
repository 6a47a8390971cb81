// Walks a model's graph, subgraphs and functions, and makes its initializers variables.
#include "runtime/io/onnx/import/importer.h"

#include <cmath>

#include "core/build/scopes.h"
#include "ops/nn/layer.h"
#include "runtime/data/readers/file.h"

namespace freshet::internal::onnx {
namespace {

/// A mask's stand-in for infinity is no weight.
bool holds_weights(const Tensor& tensor) {
  const float largest = tensor.dtype() == f16 ? 65000 : 1e30F;
  const Tensor wide = tensor.to(f32);
  return std::ranges::all_of(wide.data<float>(), [&](float x) { return std::abs(x) < largest; });
}

/// PyTorch's newer exporter gives such names to the scales and masks that it works out, and to the
/// weights that it transposes, which may all be zero.
bool is_folded_fill(const std::string& name, const Tensor& tensor) {
  const std::span<const std::byte> bytes = tensor.bytes();
  const std::size_t one = size_of(tensor.dtype());
  return name.starts_with("val_") &&
         std::ranges::equal(bytes.subspan(one), bytes.first(bytes.size() - one)) &&
         (tensor.size() == 1 || std::ranges::any_of(bytes.first(one), [](std::byte each) {
            return each != std::byte{0};
          }));
}

std::string without_slashes(std::string_view name) { return join_names("", name); }

}  // namespace

const Term& Names::at(const std::string& name) const {
  for (const Names* names = this; names != nullptr; names = names->outer) {
    if (const auto found = names->terms.find(name); found != names->terms.end())
      return found->second;
  }
  fail("no input, initializer or earlier node gives \"{}\"", excerpt(name));
}

Importer::Importer(Graph& into, const Model& model, const OnnxOptions& options)
    : graph(into),
      facts(graph_of(into)),
      training(options.training),
      is_traced(model.producer == "pytorch" && model.is_parameter.empty() &&
                std::ranges::none_of(
                    model.graph.operations,
                    [](const Operation& each) { return each.name.starts_with("node_"); })),
      model_(model),
      options_(options),
      scope_(*graph_of(into).context.scope) {}

void Importer::declare_weights(const Body& body, Names& names) {
  for (const auto& entry : body.initializers) {
    const auto& [name, held] = entry;
    const auto* tensor = std::get_if<Tensor>(&held);
    if (tensor == nullptr) continue;
    const auto mark = model_.is_parameter.find(name);
    const bool is_marked = mark != model_.is_parameter.end();
    // Most exporters keep every constant among the initializers.
    const bool is_variable =
        is_float(tensor->dtype()) && tensor->size() > 0 && !is_folded_fill(name, *tensor) &&
        (tensor->shape().rank() > 0 || is_traced || (is_marked && mark->second));
    Term& term = names.terms[name] = {};
    term.weight =
        &weights_
             .try_emplace(&entry, Weight{name, *tensor, is_variable, !is_marked || mark->second})
             .first->second;
  }
}

Term Importer::untied(const Weight& original, const std::string& name) {
  Term term;
  term.weight = &weights_.try_emplace(&name, Weight{name, original.tensor, true}).first->second;
  return term;
}

Term Importer::read(Weight& weight, const Layout& layout) {
  const Tensor& tensor = weight.tensor;
  if (weight.variable == Variable() && !weight.constant.defined()) {
    weight.layout =
        std::ssize(layout) == tensor.shape().rank() ? layout : plain_layout(tensor.shape().rank());
    weight.is_variable = weight.is_variable && holds_weights(tensor);
    const ContextGuard at_root(graph_of(graph), graph_of(graph).root());
    const auto scope = graph.scope("/" + scope_);
    const auto first = [&](Graph& g, const Shape& /*shape*/, DType dtype) {
      return g.constant(
          (std::ranges::is_sorted(weight.layout) ? tensor : permuted(tensor, weight.layout))
              .to(dtype));
    };
    Shape shape;
    for (const int axis : weight.layout) shape.push_back(tensor.shape()[axis]);
    if (weight.is_variable) {
      std::string name = without_slashes(weight.name);
      while (name.empty() || variable_names_.contains(name))
        name += message("_{}", variable_names_.size());
      variable_names_.insert(name);
      weight.variable =
          graph.variable(name, shape, first,
                         {.dtype = state_dtype(tensor.dtype()), .trainable = weight.trainable});
    } else {
      weight.constant = first(graph, shape, tensor.dtype());
    }
  }
  Term term(weight.is_variable ? weight.variable.read() : weight.constant, weight.layout);
  if (term.dtype() != tensor.dtype()) term.stored = cast(term.stored, tensor.dtype());
  term.weight = &weight;
  term.is_learned = weight.is_variable && weight.trainable;
  return term;
}

Term Importer::resolved(const Term& term) {
  require(term.stored.defined() || term.weight != nullptr,
          "a sequence cannot be an output of the model or of a computed branch");
  return term.stored.defined() ? term : read(*term.weight);
}

Terms Importer::import(const Body& body, const Terms& inputs, Names names) {
  require(inputs.size() == body.inputs.size(), "its body takes {} inputs, not {}",
          body.inputs.size(), inputs.size());
  declare_weights(body, names);
  for (std::size_t i = 0; i < inputs.size(); ++i) names.terms[body.inputs[i].name] = inputs[i];
  for (const Operation& operation : body.operations) translate(operation, names);
  Terms outputs;
  for (const Declared& output : body.outputs) outputs.push_back(names.at(output.name));
  return outputs;
}

Terms Importer::call_function(const Body& function, const Call& call) {
  AttributeMap attributes = call.attributes;
  attributes.insert(function.defaults.begin(), function.defaults.end());
  Terms inputs = call.inputs;
  inputs.resize(std::max(inputs.size(), function.inputs.size()));
  return import(function, inputs, {nullptr, &attributes, function.opset.value_or(call.opset)});
}

Terms Importer::results_of(const Call& call) {
  const Translator* translator = translator_of(call.operation.op);
  if (translator == nullptr) return call_function(model_.functions.at(call.operation.op), call);
  Terms results = translator->translate(call);
  if (results.size() == 1 && results[0].origin == nullptr && results[0].stored.defined())
    results[0] = recognized(call, results[0]).value_or(results[0]);
  return results;
}

Term Importer::again(const Call& call, std::size_t input, const Term& term) {
  Call changed = call;
  changed.inputs[input] = term;
  return translator_of(call.operation.op)->translate(changed).at(0);
}

void Importer::translate(const Operation& operation, Names& names) try {
  require(!operation.outputs.empty(), "it has no outputs");
  // A loop's body may be tried a few times.
  require(calls_.size() < 4 * kMostNodes, "its loops nest too deeply");
  Call& call = calls_.emplace_back(
      Call{*this, operation, {}, names.opset, &names, graph_of(graph).context.frame, {}});
  for (const auto& [name, value] : operation.attributes) {
    const auto* reference = std::get_if<Reference>(&value);
    if (reference == nullptr) {
      call.attributes.emplace(name, value);
    } else if (names.attributes != nullptr && names.attributes->contains(reference->name)) {
      call.attributes.emplace(name, names.attributes->at(reference->name));
    }
  }
  for (const std::string& name : operation.inputs)
    call.inputs.push_back(name.empty() ? Term() : names.at(name));
  const std::string own = without_slashes(operation.name);
  const auto scope = graph.scope(own.empty() ? "" : "/" + join_names(scope_, own));
  Terms results = results_of(call);
  const bool is_learned =
      operation.op != "Shape" && std::ranges::any_of(call.inputs, &Term::is_learned);
  for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
    if (!call.gives(i)) continue;
    require(i < results.size(), "its output {} is not supported", i);
    results[i].is_learned = results[i].is_learned || is_learned;
    if (results[i].origin == nullptr && i == 0) results[i].origin = &call;
    names.terms.try_emplace(operation.outputs[i], results[i]);
  }
} catch (const Error& error) {
  fail("{} \"{}\": {}", excerpt(operation.op),
       excerpt(operation.name.empty() && !operation.outputs.empty() ? operation.outputs[0]
                                                                    : operation.name),
       error.what());
}

Interface Importer::import_main() {
  const Body& body = model_.graph;
  std::vector<std::string> outputs = options_.outputs;
  for (const Declared& output : options_.outputs.empty() ? body.outputs : std::vector<Declared>())
    outputs.push_back(output.name);
  std::set<std::string> given;
  for (const auto& [name, value] : options_.inputs) given.insert(name);
  const Needs needs = needs_of(model_, outputs, given);

  Names names{.opset = model_.opset};
  declare_weights(body, names);
  Interface result{.metadata = model_.metadata};
  for (const auto& [name, value] : options_.inputs) {
    require(
        needs.values.contains(name) || std::ranges::count(body.inputs, name, &Declared::name) > 0,
        "it has no input \"{}\"", name);
    names.terms[name] = value;
  }
  for (const Declared& input : body.inputs) {
    const Value* value = options_.inputs.find(input.name);
    const bool is_wanted = options_.outputs.empty() || needs.values.contains(input.name);
    if (value == nullptr && (names.terms.contains(input.name) || !is_wanted)) continue;
    result.inputs.emplace_back(input.name, input_for(graph, input, value));
    names.terms[input.name] = result.inputs.back().second;
  }
  const std::set<std::string> shown(outputs.begin(), outputs.end());
  for (std::size_t i = 0; i < body.operations.size(); ++i) {
    if (!needs.operations[i]) continue;
    translate(body.operations[i], names);
    // What follows must use the very value that the caller gets, or that would have no gradient.
    for (const std::string& name : body.operations[i].outputs) {
      if (shown.contains(name)) names.terms[name] = resolved(names.at(name)).plain();
    }
  }
  for (const std::string& name : outputs)
    result.outputs.emplace_back(name, resolved(names.at(name)).plain());
  return result;
}

}  // namespace freshet::internal::onnx
