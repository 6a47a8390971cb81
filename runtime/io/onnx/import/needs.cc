// Finds the nodes that are needed, and all that cannot be imported, before anything is built.
#include "runtime/data/readers/file.h"
#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

class Survey {
 public:
  explicit Survey(const Model& model) : model_(model) {}

  /// Adds the names that it uses, and gives how many nodes it comes to.
  std::size_t visit(const Operation& operation, std::set<std::string>& used, int depth) {
    require(depth < kDeepest, "its subgraphs and functions nest over {} deep, or call themselves",
            kDeepest);
    used.insert(operation.inputs.begin(), operation.inputs.end());
    const auto function = model_.functions.find(operation.op);
    const Translator* translator = translator_of(operation.op);
    std::size_t count = 1;
    if (translator == nullptr && function == model_.functions.end())
      note(excerpt(operation.op), label_of(operation));
    if (translator == nullptr && function != model_.functions.end()) {
      std::set<std::string> own;
      if (!sizes_.contains(operation.op))
        sizes_.emplace(operation.op, visit(function->second, own, depth + 1));
      count += sizes_.at(operation.op);
    }
    for (const auto& [name, value] : operation.attributes) {
      if (const auto* body = std::get_if<std::shared_ptr<const Body>>(&value))
        count = std::min(count + visit(**body, used, depth + 1), kMostNodes + 1);
      if (translator == nullptr) continue;
      if (message(" {} ", translator->attributes).find(" " + name + " ") == std::string::npos)
        note(message("{} with the attribute {}", operation.op, excerpt(name)), label_of(operation));
      if (const auto* bad = std::get_if<Unsupported>(&value))
        note(message("{}, since {}", operation.op, bad->why), label_of(operation));
    }
    return count;
  }

  void check_initializers(const Body& body, const std::set<std::string>& used) {
    for (const auto& [name, held] : body.initializers) {
      if (const auto* bad = std::get_if<Unsupported>(&held); bad != nullptr && used.contains(name))
        note(bad->why, name);
    }
  }

  void note(const std::string& what, const std::string& where) { missing_[what].push_back(where); }

  void require_complete() const {
    constexpr std::size_t kShown = 3;
    std::string text;
    for (const auto& [what, places] : missing_) {
      text += message("{}{} (", text.empty() ? "" : "; ", what);
      for (std::size_t i = 0; i < std::min(kShown, places.size()); ++i)
        text += message("{}\"{}\"", i > 0 ? ", " : "", excerpt(places[i]));
      text += places.size() > kShown ? message(" and {} more)", places.size() - kShown) : ")";
    }
    require(text.empty(), "it has what Freshet lacks: {}", text);
  }

 private:
  static std::string label_of(const Operation& operation) {
    return operation.name.empty() && !operation.outputs.empty() ? operation.outputs[0]
                                                                : operation.name;
  }

  std::size_t visit(const Body& body, std::set<std::string>& used, int depth) {
    std::size_t count = 0;
    for (const Operation& operation : body.operations)
      count = std::min(count + visit(operation, used, depth), kMostNodes + 1);
    for (const Declared& output : body.outputs) used.insert(output.name);
    check_initializers(body, used);
    return count;
  }

  const Model& model_;
  std::map<std::string, std::size_t> sizes_;
  std::map<std::string, std::vector<std::string>> missing_;
};

}  // namespace

Needs needs_of(const Model& model, const std::vector<std::string>& outputs,
               const std::set<std::string>& given) {
  const std::vector<Operation>& operations = model.graph.operations;
  Needs needs{std::vector<bool>(operations.size()), {outputs.begin(), outputs.end()}};
  Survey survey(model);
  std::size_t count = 0;
  for (std::size_t i = operations.size(); i-- > 0;) {
    needs.operations[i] = std::ranges::any_of(operations[i].outputs, [&](const std::string& name) {
      return !name.empty() && needs.values.contains(name) && !given.contains(name);
    });
    if (needs.operations[i]) count += survey.visit(operations[i], needs.values, 0);
    require(count <= kMostNodes, "it has over {} nodes, once its functions are inlined",
            kMostNodes);
  }
  survey.check_initializers(model.graph, needs.values);
  for (const auto* ports : {&model.graph.inputs, &model.graph.outputs}) {
    for (const Declared& port : *ports) {
      if (port.unsupported && needs.values.contains(port.name))
        survey.note(port.unsupported->why, port.name);
    }
  }
  survey.require_complete();
  return needs;
}

}  // namespace freshet::internal::onnx
