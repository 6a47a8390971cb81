// Pruning and naming. Both recurse only into subgraphs, whose depth is bounded.
#include "runtime/io/onnx/export/finish.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace freshet::internal::onnx::exporting {
namespace {

template <class F>
void edit_subgraphs(Operation& operation, const F& edit) {
  for (auto& [name, attribute] : operation.attributes) {
    auto* held = std::get_if<std::shared_ptr<const Body>>(&attribute);
    if (held == nullptr) continue;
    Body body = **held;
    edit(body);
    *held = std::make_shared<const Body>(std::move(body));
  }
}

/// Drops the results of an If, and the lists of a Loop, that are not used.
void prune_results(Operation& operation, const std::set<Name>& used) {
  const bool is_loop = operation.op == "Loop";
  const auto first = is_loop ? std::ssize(operation.inputs) - 2 : 0;
  Names& outputs = operation.outputs;
  edit_subgraphs(operation, [&](Body& body) {
    for (auto i = std::ssize(outputs) - 1; i >= first; --i) {
      if (!used.contains(outputs[i]))
        body.outputs.erase(body.outputs.begin() + i + (is_loop ? 1 : 0));
    }
  });
  const auto is_unused = [&](const Name& name) { return !used.contains(name); };
  outputs.erase(std::remove_if(outputs.begin() + first, outputs.end(), is_unused), outputs.end());
}

void prune(Body& body, std::set<Name>& used, std::vector<std::string>& refusals) {
  for (const Declared& output : body.outputs) used.insert(output.name);
  std::vector<Operation> kept;
  for (Operation& operation : std::views::reverse(body.operations)) {
    if (std::ranges::none_of(operation.outputs, [&](const Name& y) { return used.contains(y); }))
      continue;
    if (operation.op == kRefusal) refusals.push_back(operation.name);
    if (operation.op == "Loop" || operation.op == "If") prune_results(operation, used);
    edit_subgraphs(operation, [&](Body& inner) { prune(inner, used, refusals); });
    used.insert(operation.inputs.begin(), operation.inputs.end());
    kept.push_back(std::move(operation));
  }
  std::ranges::reverse(kept);
  body.operations = std::move(kept);
}

class Namer {
 public:
  explicit Namer(std::map<Name, std::string> given) : names_(std::move(given)) {
    for (const auto& [number, name] : names_) taken_.emplace(name, 0);
    names_[""] = "";
  }

  /// The first use of a name decides it.
  void rename(Name& name, const std::string& like) {
    const auto [known, is_new] = names_.emplace(name, like);
    while (is_new && !taken_.emplace(known->second, 0).second)
      known->second = message("{}_{}", like, ++taken_[like]);
    name = known->second;
  }

  void rename(Body& body) {
    for (Declared& input : body.inputs) rename(input.name, "carried");
    for (Operation& operation : body.operations) {
      for (Name& input : operation.inputs) rename(input, {});
      edit_subgraphs(operation, [&](Body& inner) { rename(inner); });
      for (Name& output : operation.outputs) rename(output, operation.name);
      operation.name = operation.outputs[0];
    }
    for (Declared& output : body.outputs) rename(output.name, {});
  }

 private:
  std::map<Name, std::string> names_;
  /// Each name, with the last number that has been put after it.
  std::map<std::string, int> taken_;
};

}  // namespace

std::vector<std::string> prune(Body& graph) {
  std::set<Name> used;
  std::vector<std::string> refusals;
  prune(graph, used, refusals);
  std::erase_if(graph.initializers, [&](const auto& each) { return !used.contains(each.first); });
  std::ranges::reverse(refusals);
  return refusals;
}

void rename(Body& graph, std::map<Name, std::string> given,
            const std::map<Name, std::string>& weights) {
  Namer namer(std::move(given));
  for (const auto& [name, tensor] : graph.initializers) {
    if (Name copy = name; weights.contains(name)) namer.rename(copy, weights.at(name));
  }
  for (auto& [name, tensor] : graph.initializers) namer.rename(name, "constant");
  namer.rename(graph);
}

}  // namespace freshet::internal::onnx::exporting
