// Drawing a graph with Graphviz.
#include <freshet/inspect.h>

#include <algorithm>

#include "core/build/builder.h"
#include "core/build/frames.h"
#include "core/ir/liveness.h"
#include "core/tensor/utf8.h"

namespace freshet {

using namespace internal;

namespace {

/// A string that Graphviz shows as it is. It would read backslashes and HTML's entities.
std::string quoted_text(std::string_view text) {
  std::string result = "\"";
  while (!text.empty()) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    for (const char c : escaped(valid_utf8(text.substr(0, end)))) {
      if (c == '"' || c == '\\') result += '\\';
      result += c == '&' ? "&amp;" : std::string(1, c);
    }
    if (end < text.size()) result += "\\n";
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result + '"';
}

std::vector<std::string> path_of(std::string_view scope) {
  std::vector<std::string> path;
  while (!scope.empty()) {
    const std::size_t end = std::min(scope.find('/'), scope.size());
    path.emplace_back(scope.substr(0, end));
    scope.remove_prefix(std::min(end + 1, scope.size()));
  }
  return path;
}

std::vector<Frame*> frames_of(const Node& node) {
  return is_construct(node) ? node.get<Construct>().frames : std::vector<Frame*>();
}

const char* kind_of(const Frame& frame) {
  if (frame.kind == Frame::Kind::loop) return "loop";
  if (frame.always_taken) return "recompute";
  return frames_of(*frame.owner).front() == &frame ? "if true" : "if false";
}

/// Whether it gives its input and waits for nothing else, so that an edge can pass it by.
bool only_passes_on(const Node& node) {
  return (node.role == Role::read || node.role == Role::identity) && node.inputs.size() == 1 &&
         node.after == nullptr && node.controls.empty();
}

class DotWriter {
 public:
  DotWriter(const GraphState& graph, std::vector<bool> shown, int depth)
      : graph_(graph), shown_(std::move(shown)), depth_(depth), box_(graph.nodes.size(), -1) {}

  std::string text() {
    Cluster root;
    place(graph_.frames.front(), root, {});
    out_ =
        "digraph freshet {\n  fontname=Helvetica; node [fontname=Helvetica, shape=box, "
        "style=rounded]\n";
    write(root);
    for (const Node& node : graph_.nodes) {
      if (box_[node.id] >= 0) connect(node);
    }
    return out_ + "}\n";
  }

 private:
  struct Cluster {
    std::string label{};
    bool is_frame = false;
    std::string nodes{};
    /// The box that stands for all of it, if it is closed.
    int closed = -1;
    std::vector<Cluster> inner{};
    std::map<std::string, std::size_t> scopes{};
  };

  static Cluster& scope_in(Cluster& outer, const std::string& name) {
    const auto [entry, is_new] = outer.scopes.emplace(name, outer.inner.size());
    if (is_new) outer.inner.push_back({.label = name});
    return outer.inner[entry->second];
  }

  static bool is_clutter(const Node& node) {
    return only_passes_on(node) ||
           (!node.types.empty() && node.types[0].dtype == DType::none &&
            node.types[0].list_depth == 0) ||
           (node.role == Role::constant && node.types[0].shape.rank() == 0);
  }

  static std::string attributes_of(const Node& node) {
    const bool is_variable = node.role == Role::variable;
    std::string label = is_variable ? path_of(node.get<VariableInfo>().name).back() : name_of(node);
    if (node.types.size() == 1 && node.role != Role::branch)
      label.append("\n").append(to_string(node.types[0]));
    const char* fill = is_variable                ? "lightyellow"
                       : node.role == Role::input ? "palegreen"
                                                  : nullptr;
    return message("label={}{}", quoted_text(label),
                   fill != nullptr ? message(", style=filled, fillcolor={}", fill) : "");
  }

  /// `outer` is the scope that the frame's own cluster lies in.
  void place(const Frame& frame, Cluster& cluster, const std::vector<std::string>& outer) {
    constexpr std::size_t kDeepest = 64;
    const std::size_t depth = depth_ > 0 ? std::min<std::size_t>(depth_, kDeepest) : kDeepest;
    for (const Node* node : frame.nodes) {
      if (!shown_[node->id] || is_clutter(*node)) continue;
      std::vector<std::string> path = path_of(*node->scope);
      path.resize(std::min(path.size(), depth));
      Cluster* home = &cluster;
      for (auto name = std::ranges::mismatch(path, outer).in1; name != path.end(); ++name)
        home = &scope_in(*home, *name);
      if (path.size() == depth && home != &cluster) {
        if (home->closed < 0) home->closed = node->id;
        close(*node, home->closed);
        continue;
      }
      box_[node->id] = node->id;
      home->nodes += message("n{} [{}]\n", node->id, attributes_of(*node));
      for (const Frame* inner : frames_of(*node))
        place(*inner, home->inner.emplace_back(Cluster{.label = kind_of(*inner), .is_frame = true}),
              path);
    }
  }

  void close(const Node& node, int box) {
    box_[node.id] = box;
    for (const Frame* frame : frames_of(node)) {
      for (const Node* inner : frame->nodes) {
        if (shown_[inner->id] && !is_clutter(*inner)) close(*inner, box);
      }
    }
  }

  void write(const Cluster& cluster) {
    out_ += cluster.nodes;
    for (const Cluster& inner : cluster.inner) {
      if (inner.closed >= 0) {
        out_ += message("n{} [label={}, shape=box3d, style=solid]\n", inner.closed,
                        quoted_text(inner.label));
        continue;
      }
      out_ += message("subgraph cluster{} {{ label={}; {}\n", clusters_++, quoted_text(inner.label),
                      inner.is_frame ? "style=filled; color=steelblue; fillcolor=aliceblue"
                                     : "style=rounded; color=gray");
      write(inner);
      out_ += "}\n";
    }
  }

  void edge(const Node* from, const Node& to, const std::string& style) {
    while (from != nullptr && only_passes_on(*from)) from = from->inputs[0].node;
    if (from == nullptr || box_[from->id] < 0 || box_[from->id] == box_[to.id]) return;
    const std::string line = message("n{} -> n{}{}\n", box_[from->id], box_[to.id], style);
    if (edges_.insert(line).second) out_ += line;
  }

  void connect(const Node& node) {
    for (std::size_t i = 0; i < (restored_value(node).node != nullptr ? 1 : node.inputs.size());
         ++i) {
      const bool goes_back = node.role == Role::carried && i == 1;
      edge(node.inputs[i].node, node, goes_back ? " [color=blue, constraint=false]" : "");
    }
    edge(node.after, node, " [style=dashed]");
    for (const Node* control : node.controls) edge(control, node, " [style=dashed]");
  }

  const GraphState& graph_;
  std::vector<bool> shown_;
  int depth_;
  std::vector<int> box_;  // by node id: the box that shows it, or -1
  std::set<std::string> edges_;
  int clusters_ = 0;
  std::string out_;
};

}  // namespace

std::string to_dot(const Graph& graph, const DrawOptions& options) {
  GraphState& state = graph_of(graph);
  const std::scoped_lock lock(state.mutex);
  require(options.scope_depth >= 0, "to_dot: a scope depth cannot be {}", options.scope_depth);
  std::vector<Node*> roots = nodes_in(state, options.ops);
  if (options.ops.empty()) {
    std::vector<Node*> initial;
    for (const Node* variable : state.variables)
      initial.push_back(variable->get<VariableInfo>().initial.node);
    const std::vector<bool> initializes = needed_by(state, initial, Edges::data);
    for (Node& node : state.nodes) {
      if (!initializes[node.id] && is_complete(node)) roots.push_back(&node);
    }
  }
  return DotWriter(state, needed_by(state, roots, Edges::all), options.scope_depth).text();
}

}  // namespace freshet
