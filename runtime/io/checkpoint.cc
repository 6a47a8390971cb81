// Checkpoints: a session's state in a safetensors file, as docs/formats.md describes it.
#include "runtime/io/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "core/tensor/elements.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/checksums.h"

namespace freshet {
namespace internal {
namespace {

constexpr std::string_view kTotal = "freshet.total:";

const VariableInfo& info(const Node* variable) { return variable->get<VariableInfo>(); }
Type type_of(const Tensor& tensor) { return {tensor.dtype(), tensor.shape()}; }
Tensor zeros_for(const Node* variable) {
  return {variable->types[0].dtype, variable->types[0].shape};
}

/// The file's name for each of a metric's totals that it has. A total's own name depends on the
/// metrics built before it, so a file that does not list them must have just the same ones.
std::map<const Node*, std::string> totals_in(const TensorFile& file, std::vector<Node*> totals) {
  std::erase_if(totals, [](const Node* variable) { return info(variable).owner != Owner::metric; });
  const bool lists = std::ranges::any_of(
      file.metadata, [](const auto& entry) { return entry.first.starts_with(kTotal); });
  std::map<const Node*, std::string> names;
  for (const Node* total : totals) {
    const auto listed = file.metadata.find(std::string(kTotal) + info(total).total);
    const std::string name = !lists                          ? info(total).name
                             : listed != file.metadata.end() ? listed->second
                                                             : "";
    const auto stored = file.tensors.find(name);
    if (stored != file.tensors.end() && type_of(stored->second) == total->types[0])
      names[total] = name;
  }
  if (!lists && names.size() < totals.size()) names.clear();
  return names;
}

Tensor take_value(TensorFile& file, const std::string& path, const Node* variable) {
  const std::string& name = info(variable).name;
  const Type& wanted = variable->types[0];
  const auto entry = file.tensors.extract(name);
  if (entry.empty() && info(variable).owner == Owner::optimizer_scratch) return zeros_for(variable);
  require(!entry.empty(),
          "cannot load \"{}\": it has no \"{}\"; to load a part of a model, use import_weights",
          path, name);
  Tensor value = entry.mapped();
  // Format 1 allows an optimizer's slots in 16 bits.
  if (info(variable).owner == Owner::optimizer && is_half(value.dtype())) value = value.to(f32);
  require(type_of(value) == wanted, "cannot load \"{}\": its \"{}\" is {}, but the graph's is {}",
          path, name, type_of(entry.mapped()), wanted);
  return value;
}

}  // namespace

std::vector<Node*> lasting_variables(SessionState& session) {
  const std::scoped_lock lock(session.graph().mutex);
  std::vector<Node*> variables = session.graph().variables;
  std::erase_if(variables, [](const Node* node) { return info(node).options.transient; });
  return variables;
}

bool is_broken(const Node& variable, const Tensor& value) {
  const VariableInfo& own = info(&variable);
  if (!is_float(value.dtype()) || own.owner == Owner::metric) return false;
  // A mask, or the best loss so far, may well be infinite.
  const bool may_be_infinite = own.owner == Owner::model && !own.is_weight();
  const auto has_bad = [&](const auto& numbers) {
    return std::ranges::any_of(
        numbers, [&](auto x) { return may_be_infinite ? std::isnan(x) : !std::isfinite(x); });
  };
  return value.dtype() == f64 ? has_bad(value.data<double>())
                              : has_bad(value.to(f32).data<float>());
}

TensorFile bare_checkpoint(const std::string& path, TensorFile extras, RandomState random) {
  for (const auto& [key, value] : extras.metadata)
    require(!key.starts_with(kOwnKeys), "cannot save \"{}\": the key \"{}\" is reserved", path,
            key);
  extras.metadata.insert({{kFormat, kVersion},
                          {kSeed, std::to_string(random.seed)},
                          {kRandomSteps, std::to_string(random.steps)}});
  return extras;
}

TensorFile checkpoint_of(SessionState& session, const std::string& path, const TensorFile& extras) {
  const std::vector<Node*> variables = lasting_variables(session);
  TensorFile file = bare_checkpoint(path, extras, session.random_state());
  const std::vector<Tensor> values = session.snapshot(variables);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const VariableInfo& own = info(variables[i]);
    require(
        !is_broken(*variables[i], values[i]),
        "cannot save \"{}\": the variable \"{}\" is not finite; find the cause with the session's "
        "option check_nans",
        path, own.name);
    require(file.tensors.emplace(own.name, values[i]).second,
            "cannot save \"{}\": an extra tensor has the name of the variable \"{}\"", path,
            own.name);
    if (own.owner == Owner::metric) file.metadata[std::string(kTotal) + own.total] = own.name;
  }
  return file;
}

void write_checkpoint(const std::string& path, TensorFile file) {
  add_checksums(file);
  write_safetensors(path, file);
}

TensorFile read_verified(const std::string& path) {
  TensorFile file = read_safetensors(path);
  if (reading(path, [&] { return verify_checkpoint(path, file); })) return file;
  throw Damage(path, "it is not a checkpoint; import_weights reads other safetensors files");
}

TensorFile assign(SessionState& session, const std::string& path, TensorFile file) {
  const std::vector<Node*> variables = lasting_variables(session);
  const std::map<const Node*, std::string> totals = totals_in(file, variables);
  std::vector<std::pair<const Node*, Tensor>> values;
  for (const Node* variable : variables) {
    if (info(variable).owner != Owner::metric) {
      values.emplace_back(variable, take_value(file, path, variable));
    } else {
      values.emplace_back(variable, totals.contains(variable) ? file.tensors.at(totals.at(variable))
                                                              : zeros_for(variable));
    }
  }
  // No total may stay among the extras, where it would clash with its namesake at the next save.
  for (const auto& [total, name] : totals) file.tensors.erase(name);
  for (const Node* variable : variables) file.tensors.erase(info(variable).name);
  session.set(values, RandomState{*integer_in<std::uint64_t>(file.metadata.at(kSeed)),
                                  *integer_in<std::uint64_t>(file.metadata.at(kRandomSteps))});
  const std::scoped_lock lock(session.graph().mutex);
  session.lineage().goes_on = true;
  session.lineage().earlier_runs = runs_of(file);
  return without_own_keys(std::move(file));
}

std::vector<std::string> runs_of(const TensorFile& file) {
  std::istringstream names(file.metadata.contains(kRuns) ? file.metadata.at(kRuns) : "");
  return {std::istream_iterator<std::string>(names), {}};
}

TensorFile without_own_keys(TensorFile file) {
  if (file.metadata.contains(kGraph))
    std::erase_if(file.tensors, [](const auto& entry) { return entry.first.starts_with(kGraph); });
  std::erase_if(file.metadata, [](const auto& entry) { return entry.first.starts_with(kOwnKeys); });
  return file;
}

}  // namespace internal

using namespace internal;

void save_checkpoint(Session& session, const std::string& path, const TensorFile& extras) {
  SessionState& state = SessionAccess::state(session);
  TensorFile file = checkpoint_of(state, path, extras);
  if (state.is_first_process()) write_checkpoint(path, std::move(file));
}

TensorFile load_checkpoint(Session& session, const std::string& path) {
  return assign(SessionAccess::state(session), path, read_verified(path));
}

TensorFile read_checkpoint(const std::string& path) {
  return without_own_keys(read_verified(path));
}

}  // namespace freshet
