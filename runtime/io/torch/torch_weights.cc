// Importing and exporting a model's weights.
#include <algorithm>

#include "core/build/scopes.h"
#include "core/ir/liveness.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/torch/state_dict.h"
#include "runtime/io/torch/torch_layout.h"

namespace freshet {

using namespace internal;

namespace {

std::string module_of(const std::string& key) { return key.substr(0, key.rfind('.') + 1); }

class Importer {
 public:
  Importer(const std::string& path, const ImportOptions& options)
      : file_(path), options_(options) {}

  /// In Freshet's layout. Only a weight that is `wanted` makes its layer's other keys count as
  /// extra.
  std::optional<Tensor> find(const Weight& weight, bool wanted) {
    const auto take = [&](const std::string& usual) -> std::optional<Tensor> {
      const auto key = file_.key_for(options_.rename ? options_.rename(usual) : usual);
      if (!key) return {};
      used_.insert(*key);
      if (wanted && !file_.is_checkpoint()) modules_.insert(module_of(*key));
      const Tensor tensor = file_.items().at(*key).read();
      return weight.leaf == "kernel" && file_.has_inputs_first(*key) ? permuted(tensor, {1, 0})
                                                                     : tensor;
    };
    if (wanted && !file_.is_checkpoint()) weight.require_clear_order();
    return file_.is_checkpoint() ? take(weight.info().name) : weight.from_torch(take);
  }

  std::vector<std::string> unused() const {
    std::vector<std::string> keys;
    for (const auto& [key, item] : file_.items()) {
      if (!used_.contains(key) && !key.ends_with("num_batches_tracked")) keys.push_back(key);
    }
    return keys;
  }

  /// Whether an imported layer computes something else without that key.
  bool is_lacking(const std::string& key) const {
    const std::string leaf = key.substr(module_of(key).size());
    return modules_.contains(module_of(key)) &&
           (leaf.starts_with("weight") || leaf.starts_with("bias"));
  }

 private:
  StateDict file_;

  const ImportOptions& options_;
  std::set<std::string> used_;
  std::set<std::string> modules_;
};

/// Whether the model is of no use without a value for it, unlike a mask or a counter.
bool is_needed(const GraphState& graph, const VariableInfo& info) {
  if (info.is_weight()) return true;
  const std::vector<bool> sources = needed_by(graph, {info.initial.node}, Edges::data);
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return sources[node.id] && node.role == Role::random_key;
  });
}

bool in_any(const std::string& name, const std::vector<std::string>& scopes) {
  return std::ranges::any_of(scopes,
                             [&](const std::string& scope) { return matches_scope(name, scope); });
}

void require_scopes(SessionState& state, const std::vector<Weight>& weights,
                    const std::vector<std::string>& scopes, const std::string& refusal) {
  for (const std::string& scope : scopes) {
    require(std::ranges::any_of(
                weights,
                [&](const Weight& weight) { return matches_scope(weight.info().name, scope); }),
            "{}: the model has no weights in \"{}\"; {}", refusal, scope,
            near_names(state.graph(), scope));
  }
}

}  // namespace

std::string ImportReport::text() const {
  constexpr std::size_t kShown = 5;
  std::string result = message("{} loaded", loaded.size());
  for (const auto& [kind, names] :
       {std::pair{"missing", &missing}, {"mismatched", &mismatched}, {"unused", &unused}}) {
    result += message("; {} {}", names->size(), kind);
    for (std::size_t i = 0; i < std::min(names->size(), kShown); ++i)
      result += (i == 0 ? ": " : ", ") + excerpt((*names)[i]);
    if (names->size() > kShown) result += ", ...";
  }
  return result;
}

ImportReport import_weights(Session& session, const std::string& path,
                            const ImportOptions& options) {
  SessionState& state = SessionAccess::state(session);
  const std::vector<Weight> weights = weights_of(state, options.channels_first);
  for (const auto* scopes : {&options.include, &options.exclude})
    require_scopes(state, weights, *scopes, message("cannot import \"{}\"", path));
  Importer importer(path, options);
  ImportReport report;
  std::vector<std::pair<const Node*, Tensor>> values;
  for (const Weight& weight : weights) {
    const std::string& name = weight.info().name;
    const bool wanted = (options.include.empty() || in_any(name, options.include)) &&
                        !in_any(name, options.exclude);
    const std::optional<Tensor> tensor =
        reading(path, [&] { return importer.find(weight, wanted); });
    if (!wanted) continue;
    if (!tensor) {
      if (is_needed(state.graph(), weight.info())) report.missing.push_back(name);
    } else if (tensor->shape() != weight.type().shape ||
               is_float(tensor->dtype()) != is_float(weight.type().dtype)) {
      report.mismatched.push_back(message("{} is {} and not {}", name, weight.type(),
                                          Type{tensor->dtype(), tensor->shape()}));
    } else {
      report.loaded.push_back(name);
      values.emplace_back(weight.variable, tensor->to(weight.type().dtype));
    }
  }
  report.unused = importer.unused();
  const bool is_whole = report.missing.empty() && report.mismatched.empty();
  require(
      !values.empty() && (is_whole || !options.strict),
      "cannot import \"{}\": it does not fit the model: {}. To start some layers anew, name them "
      "in the option exclude",
      path, report.text());
  for (const std::string& key : report.unused) {
    require(!options.strict || !importer.is_lacking(key),
            "cannot import \"{}\": the model's layer has nothing for its \"{}\"; add that to the "
            "layer, or set the option strict to false",
            path, excerpt(key));
  }
  state.set(values);
  return report;
}

void export_weights(Session& session, const std::string& path, const ExportOptions& options) {
  SessionState& state = SessionAccess::state(session);
  std::vector<Weight> weights = weights_of(state, options.channels_first);
  require_scopes(state, weights, options.exclude, message("cannot write \"{}\"", path));
  std::erase_if(weights,
                [&](const Weight& weight) { return in_any(weight.info().name, options.exclude); });
  std::vector<Node*> variables;
  std::ranges::transform(weights, std::back_inserter(variables), &Weight::variable);
  const std::vector<Tensor> values = state.snapshot(variables);
  TensorFile file{.metadata = {{"format", "pt"}}};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    require(!is_broken(*variables[i], values[i]),
            "cannot write \"{}\": the variable \"{}\" is not finite", path, weights[i].info().name);
    weights[i].require_clear_order();
    for (const auto& [usual, tensor] : weights[i].to_torch(values[i])) {
      const std::string key = options.rename ? options.rename(usual) : usual;
      require(file.tensors.emplace(key, tensor).second,
              "cannot write \"{}\": two variables would both be \"{}\"", path, key);
    }
  }
  if (state.is_first_process()) write_safetensors(path, file);
}

}  // namespace freshet
