// Walks a model's graph, subgraphs and functions.
#pragma once

#include <freshet/onnx.h>

#include <unordered_map>

#include "runtime/io/onnx/import/call.h"

namespace freshet::internal::onnx {

/// The most nodes of a model, with its functions inlined.
constexpr std::size_t kMostNodes = 250'000;
/// How deep subgraphs and functions may nest.
constexpr int kDeepest = 48;

/// What a body's nodes can refer to.
struct Names {
  const Names* outer = nullptr;
  /// In a function: its caller's attributes.
  const AttributeMap* attributes = nullptr;
  std::int64_t opset = 0;
  std::unordered_map<std::string, Term> terms{};

  const Term& at(const std::string& name) const;
};

/// Which of the main graph's nodes compute `outputs`, if `given` need no computing. It is an error
/// that lists them all if any cannot be imported.
struct Needs {
  std::vector<bool> operations;
  std::set<std::string> values;
};
Needs needs_of(const Model& model, const std::vector<std::string>& outputs,
               const std::set<std::string>& given);

/// `given`, if it fits what is declared, or a new input if that is null.
Value input_for(Graph& graph, const Declared& declared, const Value* given);

class Importer {
 public:
  Importer(Graph& into, const Model& model, const OnnxOptions& options);

  Interface import_main();
  /// Imports a subgraph or a function where the graph is being built, and gives its outputs.
  Terms import(const Body& body, const Terms& inputs, Names names);
  /// Translates `call` again, with one input replaced.
  Term again(const Call& call, std::size_t input, const Term& term);

  Term read(Weight& weight, const Layout& layout = {});
  /// An array, where `term` may be an initializer.
  Term resolved(const Term& term);
  /// Another variable that starts as `original` does.
  Term untied(const Weight& original, const std::string& name);

  Graph& graph;
  Facts facts;
  const std::optional<nn::Training> training;
  /// Whether PyTorch's older exporter wrote it. Its initializers are all parameters or buffers.
  const bool is_traced;

 private:
  void declare_weights(const Body& body, Names& names);
  void translate(const Operation& operation, Names& names);
  Terms results_of(const Call& call);
  Terms call_function(const Body& function, const Call& call);

  const Model& model_;
  const OnnxOptions& options_;
  const std::string scope_;
  /// A subgraph that is imported twice has the same variables.
  std::map<const void*, Weight> weights_;
  std::set<std::string> variable_names_;
  std::deque<Call> calls_;
};

}  // namespace freshet::internal::onnx
