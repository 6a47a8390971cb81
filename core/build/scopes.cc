// The scopes that nodes are built under: names, devices and control dependencies.
#include "core/build/scopes.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "core/build/builder.h"

namespace freshet {
namespace internal {
namespace {

std::string_view trim_slashes(std::string_view name) {
  while (name.starts_with('/')) name.remove_prefix(1);
  while (name.ends_with('/')) name.remove_suffix(1);
  return name;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

/// Runs `undo` on the build context when the guard goes, if the graph is still there.
template <class Undo>
ScopeGuard undoing(GraphState& graph, Undo undo) {
  return ScopeGuard([weak = graph.weak_from_this(), undo] {
    if (const auto alive = weak.lock()) undo(alive->context);
  });
}

}  // namespace

std::string join_names(std::string_view scope, std::string_view name) {
  if (name.starts_with('/')) scope = {};
  name = trim_slashes(name);
  return message("{}{}{}", scope, scope.empty() || name.empty() ? "" : "/", name);
}

bool under_scope(std::string_view name, std::string_view prefix) {
  prefix = trim_slashes(prefix);
  return prefix.empty() ||
         (name.starts_with(prefix) && (name.size() == prefix.size() || name[prefix.size()] == '/'));
}

bool matches_scope(std::string_view name, std::string_view pattern) {
  pattern = trim_slashes(pattern);
  return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1))
                                : under_scope(name, pattern);
}

bool is_frozen(const GraphState& graph, std::string_view name) {
  return std::ranges::any_of(graph.frozen_scopes, [&](const std::string& pattern) {
    return matches_scope(name, pattern);
  });
}

void require_scope(const GraphState& graph, std::string_view prefix, std::string_view what) {
  if (graph.self.has_scope(prefix)) return;
  Check(graph, what)
      .fail("there are no variables and no scope called \"{}\", which has_scope would tell; {}",
            prefix, near_names(graph, prefix));
}

void require_frozen_scopes(const GraphState& graph) {
  for (const std::string& pattern : graph.frozen_scopes) {
    const auto matches = [&](const auto& entry) { return matches_scope(entry.first, pattern); };
    if (std::ranges::any_of(graph.variables_by_name, matches)) continue;
    fail("freeze: there is no scope \"{}\" with variables, so nothing was frozen; {}", pattern,
         near_names(graph, pattern));
  }
}

std::string near_names(const GraphState& graph, std::string_view name) {
  std::multimap<std::size_t, std::string> ranked;
  for (const auto& [other, node] : graph.variables_by_name) {
    ranked.emplace(edit_distance(name, other), message("\"{}\" {}", other, node->types.front()));
  }
  if (ranked.empty()) return "the graph has no variables yet";
  std::string text = "the nearest names are";
  int listed = 0;
  for (auto it = ranked.begin(); it != ranked.end() && listed < 3; ++it) {
    text += (listed++ == 0 ? " " : ", ") + it->second;
  }
  return text;
}

std::string canonical_device(std::string_view name) {
  const std::string_view kind = name.substr(0, name.find(':'));
  std::uint8_t index = 0;
  bool valid = kind == "cpu" || kind == "gpu";
  if (valid && kind != name) {
    const auto [end, error] =
        std::from_chars(name.data() + kind.size() + 1, name.data() + name.size(), index);
    valid = error == std::errc() && end == name.data() + name.size();
  }
  require(valid, R"("{}" is not a device; write "cpu:0", "gpu:0", "gpu:1" and so on, up to 255)",
          name);
  return message("{}:{}", kind, index);
}

}  // namespace internal

using internal::BuildContext;
using internal::graph_of;
using internal::GraphState;

ScopeGuard Graph::scope(std::string_view name, Reuse reuse, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  const BuildContext before = graph.context;
  graph.context.scope = graph.intern(internal::join_names(*before.scope, name));
  if (reuse != Reuse::inherit) graph.context.reuse = reuse;
  return internal::undoing(graph, [before](BuildContext& context) {
    context.scope = before.scope;
    context.reuse = before.reuse;
  });
}

ScopeGuard Graph::scope(std::string_view name, bool reuse, Site site) {
  return scope(name, reuse ? Reuse::yes : Reuse::inherit, site);
}

bool Graph::has_scope(std::string_view name) const {
  const GraphState& graph = graph_of(*this);
  const std::string whole(internal::trim_slashes(name));
  const auto inner = graph.strings.lower_bound(whole + "/");
  const auto variable = graph.variables_by_name.lower_bound(whole + "/");
  return graph.strings.contains(whole) || graph.variables_by_name.contains(whole) ||
         (inner != graph.strings.end() && internal::under_scope(*inner, whole)) ||
         (variable != graph.variables_by_name.end() &&
          internal::under_scope(variable->first, whole));
}

ScopeGuard Graph::layer_scope(std::string_view kind, std::string_view name, Site /*site*/) {
  if (!name.empty()) return scope(name);
  GraphState& graph = graph_of(*this);
  const std::string base = internal::join_names(*graph.context.scope, kind);
  if (graph.context.reuse != Reuse::no) {
    internal::Check(graph, kind)
        .fail(
            "an unnamed layer cannot be shared, and this scope reuses variables; name the layer, "
            "as in {{.name = \"{}1\"}}; {}",
            kind, near_names(graph, base));
  }
  while (true) {
    const int count = graph.layer_counts[base]++;
    const std::string unique = count == 0 ? base : internal::message("{}_{}", base, count);
    const auto next = graph.variables_by_name.lower_bound(unique + "/");
    if (next == graph.variables_by_name.end() || !internal::under_scope(next->first, unique)) {
      return scope("/" + unique);
    }
  }
}

ScopeGuard Graph::device(std::string_view name, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  const std::string* before = graph.context.device;
  try {
    graph.context.device = graph.intern(name.empty() ? "" : internal::canonical_device(name));
  } catch (const Error& error) {
    internal::Check(graph, "device").fail("{}", error.what());
  }
  return internal::undoing(graph, [before](BuildContext& context) { context.device = before; });
}

ScopeGuard Graph::colocate_with(const Variable& variable) {
  return device(*internal::port_in(graph_of(*this), variable).node->device);
}

ScopeGuard Graph::colocate_with(const Value& value) {
  return device(*internal::port_in(graph_of(*this), value).node->device);
}

ScopeGuard Graph::control_dependencies(const Ops& ops, Site /*site*/) {
  GraphState& graph = graph_of(*this);
  internal::Node* before = graph.context.after;
  // The group is itself built under the enclosing dependencies, so one edge per node carries all.
  if (!ops.empty()) graph.context.after = add_group(graph, nodes_in(graph, ops));
  return internal::undoing(graph, [before](BuildContext& context) { context.after = before; });
}

}  // namespace freshet
