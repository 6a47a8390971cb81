// The IR as text.
#include "core/ir/text.h"

#include <freshet/inspect.h>

#include <algorithm>

#include "core/build/builder.h"

namespace freshet {
namespace internal {
namespace {

template <class Items, class Text>
std::string joined(const Items& items, const Text& text_of_item) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + text_of_item(item);
  return text;
}

std::string attributes_text(const Node& node) {
  if (node.role == Role::variable) return Attributes(node.get<VariableInfo>().name).text();
  if (node.role == Role::collect) return Attributes(ItemInfo{node.get<Collect>().reversed}).text();
  if (node.role != Role::constant) return is_construct(node) ? "" : node.attributes.text();
  const auto& tensor = node.get<Tensor>();
  if (tensor.dtype() == DType::none || tensor.size() > 8) return "";
  return joined(tensor.to_vector<double>(), [](double number) { return text_of(number); });
}

class Printer {
 public:
  Printer(const std::vector<bool>& shown, const std::vector<std::int64_t>& symbols)
      : shown_(shown), symbols_(symbols) {}

  void print(const Frame& frame) {
    const std::string indent(2 * static_cast<std::size_t>(frame.depth), ' ');
    for (std::size_t i = 0; i < frame.nodes.size(); ++i) {
      const Node& node = *frame.nodes[i];
      if (i > 0 && i == frame.body_start) text += indent.substr(2) + "do\n";
      if (!shown_[node.id]) continue;
      text += indent + escaped(line_of(node)) + "\n";
      if (!is_construct(node)) continue;
      const std::vector<Frame*>& frames = node.get<Construct>().frames;
      print(*frames[0]);
      if (frames.size() > 1 && !frames[1]->nodes.empty()) {
        text += indent + "else\n";
        print(*frames[1]);
      }
      text += indent + "end\n";
    }
  }

  std::string text;

 private:
  std::string type_text(const Type& type) const {
    const std::string sizes = joined(type.shape, [&](std::int64_t size) {
      const auto symbol = std::ranges::find(symbols_, size);
      if (symbol != symbols_.end()) return message("n{}", symbol - symbols_.begin());
      return size < 0 ? std::string("?") : text_of(size);
    });
    std::string all =
        message("{}[{}]", type.dtype == DType::none ? "shape" : to_string(type.dtype), sizes);
    for (int i = 0; i < type.list_depth; ++i) all += " list";
    return all;
  }

  std::string line_of(const Node& node) const {
    std::string line =
        message("%{} = {}", node.id,
                node.role == Role::kernel ? node.primitive->name : Attributes(node.role).text());
    const auto add = [&](std::string_view before, const std::string& part, std::string_view after) {
      if (!part.empty()) line.append(before).append(part).append(after);
    };
    std::vector<Node*> controls = node.controls;
    if (node.after != nullptr) controls.push_back(node.after);
    add("(", joined(node.inputs, port_text), ")");
    add(" ", attributes_text(node), "");
    add(" : ", joined(node.types, [&](const Type& type) { return type_text(type); }), "");
    add(" after ", joined(controls, [](Node* control) { return message("%{}", control->id); }), "");
    add(" on ", *node.device, "");
    add("  # ", *node.scope, "");
    return line;
  }

  const std::vector<bool>& shown_;
  const std::vector<std::int64_t>& symbols_;
};

}  // namespace

std::string port_text(Port port) {
  return message(port.node->types.size() > 1 ? "%{}.{}" : "%{}", port.node->id, port.index);
}

std::string ir_text(const GraphState& graph, const std::vector<bool>& shown,
                    const std::vector<std::int64_t>& symbols) {
  Printer printer(shown, symbols);
  printer.print(graph.frames.front());
  return std::move(printer.text);
}

}  // namespace internal

std::string to_text(const Graph& graph) {
  internal::GraphState& state = internal::graph_of(graph);
  const std::scoped_lock lock(state.mutex);
  return internal::ir_text(state, std::vector(state.nodes.size(), true), {});
}

}  // namespace freshet
