// Weights under PyTorch's names and layouts.
#include <algorithm>

#include "core/scopes.h"
#include "core/storage.h"
#include "runtime/data/file.h"
#include "runtime/storage/checkpoint.h"
#include "runtime/storage/checksums.h"

namespace freshet {

using namespace internal;

namespace {

/// A variable of the model, as opposed to an optimizer's or a metric's.
struct Weight {
  Node* variable;
  std::string name;
  /// Its scope with dots, and with one at the end unless it is empty; and its own name.
  std::string module;
  std::string leaf;

  std::string key() const { return module + (leaves().contains(leaf) ? leaves().at(leaf) : leaf); }
  const Type& type() const { return variable->types[0]; }

  static const std::map<std::string, std::string>& leaves() {
    static const std::map<std::string, std::string> known{{"kernel", "weight"},
                                                          {"table", "weight"},
                                                          {"gamma", "weight"},
                                                          {"bias", "bias"},
                                                          {"beta", "bias"},
                                                          {"moving_mean", "running_mean"},
                                                          {"moving_variance", "running_var"}};
    return known;
  }
};

std::vector<Weight> weights_of(SessionState& session) {
  std::vector<Weight> weights;
  for (Node* variable : lasting_variables(session)) {
    const auto& info = variable->get<VariableInfo>();
    const std::size_t leaf = info.name.rfind('/') + 1;
    Weight weight{variable, info.name, info.name.substr(0, leaf), info.name.substr(leaf)};
    std::ranges::replace(weight.module, '/', '.');
    if (info.options.trainable || info.frozen || Weight::leaves().contains(weight.leaf))
      weights.push_back(std::move(weight));
  }
  return weights;
}

/// PyTorch has a kernel's output channels first, and then its input channels.
Tensor relaid(const Weight& weight, const Tensor& tensor, bool to_torch) {
  if (weight.leaf != "kernel") return tensor;
  if (tensor.shape().rank() == 2) return permuted(tensor, {1, 0});
  if (tensor.shape().rank() != 4) return tensor;
  return permuted(tensor, to_torch ? std::vector{3, 2, 0, 1} : std::vector{2, 3, 1, 0});
}

class Importer {
 public:
  Importer(const std::string& path, const ImportOptions& options)
      : file_(read_safetensors(path)),
        is_own_(reading(path, [&] { return verify_checkpoint(path, file_); })),
        options_(options) {}

  /// In Freshet's layout.
  std::optional<Tensor> find(const Weight& weight) {
    if (const auto tensor = is_own_ ? take(weight.name) : std::nullopt) return tensor;
    if (const auto tensor = take(weight.key())) return relaid(weight, *tensor, false);
    if (weight.leaf != "kernel" && weight.leaf != "bias") return {};
    const std::string kind = weight.leaf == "kernel" ? "weight" : "bias";
    for (const auto& [part, suffix] :
         {std::pair{"input.", "_ih"}, {"hidden.", "_hh"}}) {  // a GRU's
      if (!weight.module.ends_with(part)) continue;
      const std::string cell = weight.module.substr(0, weight.module.rfind(part));
      if (const auto tensor = take_recurrent(cell + kind + suffix))
        return relaid(weight, *tensor, false);
    }
    return of_lstm(weight, take_recurrent(weight.module + kind + "_ih"),
                   take_recurrent(weight.module + kind + "_hh"));
  }

  std::vector<std::string> unused() const {
    std::vector<std::string> keys;
    for (const auto& [key, tensor] : file_.tensors) {
      if (!used_.contains(key) && !key.ends_with("num_batches_tracked")) keys.push_back(key);
    }
    return keys;
  }

 private:
  std::optional<Tensor> take(const std::string& usual) {
    const auto found = file_.tensors.find(options_.rename ? options_.rename(usual) : usual);
    if (found == file_.tensors.end()) return {};
    used_.insert(found->first);
    return found->second;
  }

  /// As a cell names it, or the first layer of a whole network.
  std::optional<Tensor> take_recurrent(const std::string& key) {
    const auto tensor = take(key);
    return tensor ? tensor : take(key + "_l0");
  }

  /// An LSTM has one kernel for its input and its state together, and one bias for PyTorch's two.
  static std::optional<Tensor> of_lstm(const Weight& weight, const std::optional<Tensor>& input,
                                       const std::optional<Tensor>& hidden) {
    if (!input || !hidden) return {};
    const Shape& a = input->shape();
    const Shape& b = hidden->shape();
    const int rank = weight.leaf == "kernel" ? 2 : 1;
    if (a.rank() != rank || b.rank() != rank || a[0] != b[0]) return input;  // which will not fit
    std::vector<double> values = relaid(weight, *input, false).to_vector<double>();
    const std::vector<double> more = relaid(weight, *hidden, false).to_vector<double>();
    if (rank == 1) std::ranges::transform(values, more, values.begin(), std::plus());
    if (rank == 2) values.insert(values.end(), more.begin(), more.end());
    return Tensor(values, rank == 1 ? a : Shape{a[1] + b[1], a[0]});
  }

  TensorFile file_;
  bool is_own_;
  const ImportOptions& options_;
  std::set<std::string> used_;
};

bool in_any(const std::string& name, const std::vector<std::string>& scopes) {
  return std::ranges::any_of(scopes,
                             [&](const std::string& scope) { return matches_scope(name, scope); });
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
  const std::vector<Weight> weights = weights_of(state);
  for (const auto* scopes : {&options.include, &options.exclude}) {
    for (const std::string& scope : *scopes) {
      require(std::ranges::any_of(
                  weights, [&](const Weight& weight) { return matches_scope(weight.name, scope); }),
              "cannot import \"{}\": the model has no weights in \"{}\"; {}", path, scope,
              near_names(state.graph(), scope));
    }
  }
  Importer importer(path, options);
  ImportReport report;
  std::vector<std::pair<const Node*, Tensor>> values;
  for (const Weight& weight : weights) {
    const std::optional<Tensor> tensor = reading(path, [&] { return importer.find(weight); });
    if ((!options.include.empty() && !in_any(weight.name, options.include)) ||
        in_any(weight.name, options.exclude))
      continue;
    if (!tensor) {
      report.missing.push_back(weight.name);
    } else if (tensor->shape() != weight.type().shape ||
               is_float(tensor->dtype()) != is_float(weight.type().dtype)) {
      report.mismatched.push_back(message("{} is {} and not {}", weight.name, weight.type(),
                                          Type{tensor->dtype(), tensor->shape()}));
    } else {
      report.loaded.push_back(weight.name);
      values.emplace_back(weight.variable, tensor->to(weight.type().dtype));
    }
  }
  report.unused = importer.unused();
  const bool is_whole = report.missing.empty() && report.mismatched.empty();
  require(!values.empty() && (is_whole || !options.strict),
          "cannot import \"{}\": it does not fit the model: {}", path, report.text());
  state.set(values);
  return report;
}

void export_weights(Session& session, const std::string& path) {
  SessionState& state = SessionAccess::state(session);
  const std::vector<Weight> weights = weights_of(state);
  std::vector<Node*> variables;
  std::ranges::transform(weights, std::back_inserter(variables), &Weight::variable);
  const std::vector<Tensor> values = state.snapshot(variables);
  TensorFile file{.metadata = {{"format", "pt"}}};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    require(file.tensors.emplace(weights[i].key(), relaid(weights[i], values[i], true)).second,
            "cannot write \"{}\": two variables would both be \"{}\"", path, weights[i].key());
    if (weights[i].leaf == "moving_mean")
      file.tensors[weights[i].module + "num_batches_tracked"] = std::int64_t{0};
  }
  if (state.is_first_process()) write_safetensors(path, file);
}

}  // namespace freshet
