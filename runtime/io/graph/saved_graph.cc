// Saved graphs as files: checkpoints that also hold a graph's text and constants.
#include <freshet/saved_graph.h>

#include "core/build/builder.h"
#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/checkpoint.h"
#include "runtime/io/checksums.h"
#include "runtime/io/graph/reader.h"
#include "runtime/io/graph/writer.h"
#include "runtime/io/safetensors.h"

namespace freshet {

using namespace internal;

namespace {

constexpr std::size_t kLongestCause = 1500;

Registry registry_of(const Records& ops) {
  for (const Primitive* op : ops) {
    require(op != nullptr && (op->decompose || (op->infer && op->cpu)),
            "each of the program's ops needs a shape rule and a kernel, or else a decomposition");
  }
  Registry registry;
  registry.add(ops);
  return registry;
}

void require_text_fits(const Shape& shape) {
  require(shape.elements() <= stored::kLongestText,
          "its graph has {} bytes of text, and the most is {}", shape.elements(),
          stored::kLongestText);
}

/// Adds the graph to what a checkpoint has, and makes sure that it can be loaded.
void add_graph(TensorFile& file, const std::string& path, GraphState& graph,
               const Interface& interface, const StartingValues& values, bool resumes) try {
  const std::scoped_lock lock(graph.mutex);
  const Records users_ops = write_graph(graph, interface, values, resumes, file);
  file.metadata.insert_or_assign(kGraph, std::string(stored::kGraphVersion));
  require_text_fits(file.tensors.at(kGraph).shape());
  const Graph trial;
  read_graph(graph_of(trial), file, registry_of(users_ops));
} catch (...) {
  fail("cannot save \"{}\": {}", path, current_exception_text());
}

/// All that the header alone shows, before any tensor is read.
void check_header(const OpenFile& file) {
  const auto version = file.metadata.find(kGraph);
  require(version != file.metadata.end(), "it is not a saved graph; {} reads it",
          file.metadata.contains(kFormat) ? "load_checkpoint" : "import_weights");
  require(version->second == stored::kGraphVersion,
          "its graph has format version {}, which needs a newer Freshet", excerpt(version->second));
  require(file.items.contains(kGraph), "it is damaged: it lacks its graph");
  require_text_fits(file.items.at(kGraph).shape);
}

}  // namespace

void save_graph(const Graph& graph, const std::string& path, const Interface& interface) {
  GraphState& state = graph_of(graph);
  TensorFile file = bare_checkpoint(path, {.metadata = interface.metadata},
                                    state.random_start.value_or(RandomState{}));
  add_graph(file, path, state, interface, {}, state.random_start.has_value());
  write_checkpoint(path, std::move(file));
}

void save_graph(Session& session, const std::string& path, const Interface& interface) {
  SessionState& state = SessionAccess::state(session);
  TensorFile file = checkpoint_of(state, path, {.metadata = interface.metadata});
  StartingValues values;
  std::vector<Node*> transient;
  std::unique_lock lock(state.graph().mutex);
  for (Node* variable : state.graph().variables) {
    const auto& info = variable->get<VariableInfo>();
    if (info.options.transient)
      transient.push_back(variable);
    else if (file.tensors.contains(info.name))
      values[variable] = file.tensors.at(info.name);
  }
  lock.unlock();
  // These too may have started from another variable's first value, which is gone.
  const std::vector<Tensor> starts =
      transient.empty() ? std::vector<Tensor>() : state.snapshot(transient);
  for (std::size_t i = 0; i < starts.size(); ++i) values[transient[i]] = starts[i];
  add_graph(file, path, state.graph(), interface, values, true);
  if (state.is_first_process()) write_checkpoint(path, std::move(file));
}

Interface load_graph(Graph& graph, const std::string& path, const LoadOptions& options) {
  const GraphState& old = graph_of(graph);
  require(old.nodes.empty() && old.strings.size() == 1 && old.frozen_scopes.empty() &&
              old.cast == nullptr && old.weak_from_this().use_count() == 1,
          "cannot load \"{}\": it needs a new Graph, with no nodes, scopes or sessions yet", path);
  const OpenFile opened = open_safetensors(path);
  return reading(path, [&] {
    check_header(opened);
    TensorFile file{.metadata = opened.metadata};
    for (const auto& [name, item] : opened.items) file.tensors[name] = item.read();
    require(verify_checkpoint(path, file), "it is damaged: it has no checksums");
    Graph loaded;
    Interface interface;
    try {
      interface = read_graph(graph_of(loaded), file, registry_of(options.ops));
    } catch (const Error& error) {
      fail("{}", valid_utf8(std::string_view(error.what()).substr(0, kLongestCause)));
    }
    interface.metadata = without_own_keys({.metadata = file.metadata}).metadata;
    graph = std::move(loaded);
    return interface;
  });
}

}  // namespace freshet
