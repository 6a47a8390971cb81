// Checkpoints: a session's state in a safetensors file, as docs/formats.md describes it.
#include "runtime/storage/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "runtime/data/file.h"
#include "runtime/storage/checksums.h"
#include "runtime/storage/output_file.h"

namespace freshet {

using namespace internal;
namespace fs = std::filesystem;

namespace {

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kSuffix = ".safetensors";

TensorFile read_verified(const std::string& path) {
  TensorFile file = read_safetensors(path);
  if (reading(path, [&] { return verify_checkpoint(path, file); })) return file;
  throw Damage(path, "it is not a checkpoint; import_weights reads other safetensors files");
}

TensorFile without_own_keys(TensorFile file) {
  std::erase_if(file.metadata, [](const auto& entry) { return entry.first.starts_with(kOwnKeys); });
  return file;
}

TensorFile assign(SessionState& session, const std::string& path, TensorFile file) {
  std::vector<std::pair<const Node*, Tensor>> values;
  for (const Node* variable : lasting_variables(session)) {
    const std::string& name = variable->get<VariableInfo>().name;
    const auto entry = file.tensors.extract(name);
    require(!entry.empty(),
            "cannot load \"{}\": it has no \"{}\"; to load a part of a model, use import_weights",
            path, name);
    const Type stored{entry.mapped().dtype(), entry.mapped().shape()};
    require(stored == variable->types[0],
            "cannot load \"{}\": its \"{}\" is {}, but the graph's is {}", path, name, stored,
            variable->types[0]);
    values.emplace_back(variable, entry.mapped());
  }
  session.set(values, RandomState{*integer_in<std::uint64_t>(file.metadata.at(kSeed)),
                                  *integer_in<std::uint64_t>(file.metadata.at(kRandomSteps))});
  return without_own_keys(std::move(file));
}

void require_folder(const std::string& folder) {
  require(!folder.empty(), "this Checkpoints has been moved from");
}

std::vector<fs::path> files_in(const std::string& folder) {
  std::error_code error;
  std::vector<fs::path> files;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator();
       next.increment(error))
    files.push_back(next->path());
  require(!error || error == std::errc::no_such_file_or_directory, "cannot list \"{}\": {}", folder,
          error.message());
  return files;
}

std::optional<std::int64_t> step_of(std::string_view name) {
  if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) return {};
  return integer_in<std::int64_t>(
      name.substr(kPrefix.size(), name.size() - kPrefix.size() - kSuffix.size()));
}

std::multimap<std::int64_t, fs::path> by_step(const std::string& folder) {
  std::multimap<std::int64_t, fs::path> found;
  for (const fs::path& path : files_in(folder)) {
    if (const auto step = step_of(path.filename().string())) found.emplace(*step, path);
  }
  return found;
}

/// The newest that is not damaged, and its path.
std::optional<std::pair<std::string, TensorFile>> newest(std::vector<std::string> paths) {
  for (; !paths.empty(); paths.pop_back()) {
    try {
      return std::pair(paths.back(), read_verified(paths.back()));
    } catch (const Damage& damage) {
      if (paths.size() == 1) throw;
      warn(message("{}; trying the checkpoint before it", damage.what()));
    }
  }
  return {};
}

/// Every process takes part, since some variables must be added up.
TensorFile contents(SessionState& state, const std::string& path, const TensorFile& extras) {
  const std::vector<Node*> variables = lasting_variables(state);
  TensorFile file = extras;
  for (const auto& [key, value] : extras.metadata)
    require(!key.starts_with(kOwnKeys), "cannot save \"{}\": the key \"{}\" is reserved", path,
            key);
  const std::vector<Tensor> values = state.snapshot(variables);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::string& name = variables[i]->get<VariableInfo>().name;
    require(file.tensors.emplace(name, values[i]).second,
            "cannot save \"{}\": an extra tensor has the name of the variable \"{}\"", path, name);
  }
  const RandomState random = state.random_state();
  file.metadata.insert({{kFormat, kVersion},
                        {kSeed, std::to_string(random.seed)},
                        {kRandomSteps, std::to_string(random.steps)}});
  return file;
}

void write(const std::string& path, TensorFile& file) {
  add_checksums(file);
  write_safetensors(path, file);
}

void remove_unfinished(const std::string& folder) {
  std::error_code ignored;  // a file that cannot be removed only takes room
  for (const fs::path& path : files_in(folder)) {
    const std::string name = path.filename();
    const std::size_t mark = name.find(kUnfinished);
    if (mark != std::string::npos && step_of(name.substr(0, mark))) fs::remove(path, ignored);
  }
}

void keep_only(const std::string& folder, std::int64_t step, int count) {
  std::error_code ignored;
  auto older = by_step(folder);
  older.erase(older.lower_bound(step), older.end());
  for (; std::ssize(older) >= count; older.erase(older.begin()))
    fs::remove(older.begin()->second, ignored);
}

}  // namespace

std::vector<Node*> internal::lasting_variables(SessionState& session) {
  const std::scoped_lock lock(session.graph().mutex);
  std::vector<Node*> variables = session.graph().variables;
  std::erase_if(variables,
                [](const Node* node) { return node->get<VariableInfo>().options.transient; });
  return variables;
}

void save_checkpoint(Session& session, const std::string& path, const TensorFile& extras) {
  SessionState& state = SessionAccess::state(session);
  TensorFile file = contents(state, path, extras);
  if (state.is_first_process()) write(path, file);
}

TensorFile load_checkpoint(Session& session, const std::string& path) {
  return assign(SessionAccess::state(session), path, read_verified(path));
}

TensorFile read_checkpoint(const std::string& path) {
  return without_own_keys(read_verified(path));
}

Checkpoints::Checkpoints(std::string folder, int keep) : folder_(std::move(folder)), keep_(keep) {
  require(!folder_.empty(), "checkpoints need the name of a folder");
  require(keep > 0, "at least one checkpoint must be kept, not {}", keep);
}

std::string Checkpoints::save(Session& session, std::int64_t step, const TensorFile& extras) const {
  require(step >= 0, "a checkpoint's step cannot be {}", step);
  require_folder(folder_);
  SessionState& state = SessionAccess::state(session);
  std::string path = fs::path(folder_) / fmt::format("{}{:09}{}", kPrefix, step, kSuffix);
  TensorFile file = contents(state, path, extras);
  // The others wait for the first, or they might read too early, or exit and so have it killed.
  try {
    if (state.is_first_process()) {
      make_folder(folder_);
      remove_unfinished(folder_);
      write(path, file);
      keep_only(folder_, step, keep_);
    }
  } catch (...) {
    state.largest_of_all(1);
    throw;
  }
  require(state.largest_of_all(0) == 0, "cannot save \"{}\": the first process failed to", path);
  return path;
}

std::vector<std::string> Checkpoints::paths() const {
  require_folder(folder_);
  std::vector<std::string> all;
  for (const auto& [step, path] : by_step(folder_)) all.push_back(path);
  return all;
}

std::optional<TensorFile> Checkpoints::restore(Session& session) const {
  auto found = newest(paths());
  if (!found) return {};
  return assign(SessionAccess::state(session), found->first, std::move(found->second));
}

std::optional<TensorFile> Checkpoints::read() const {
  auto found = newest(paths());
  return found ? std::optional(without_own_keys(std::move(found->second))) : std::nullopt;
}

}  // namespace freshet
