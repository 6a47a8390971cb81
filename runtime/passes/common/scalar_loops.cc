// Turns a loop that only does scalar arithmetic into one kernel for the host.
//
//   %5 = loop(%0)
//     %2 = carried(%1, %3) : f32[]
//   do                                    =>    %7 = loop(%1, %0) : i64[], f32[]
//     %3 = multiply(%2, %2) : f32[]
//   end
//   %6 = last(%5, %2) : f32[]
#include <algorithm>

#include "core/tensor/elements.h"
#include "ops/defs/kernels.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"
#include "runtime/plan/plan.h"

namespace freshet::internal {
namespace {

struct Compiled {
  ScalarLoop loop;
  Types outputs;
};

const Primitive& scalar_loop_record() {
  static const Primitive record{
      .name = "loop",
      .infer = [](const Signature& s) { return s.get<Compiled>().outputs; },
      .cpu = [](const Signature& s) { return cpu::scalar_loop(s.get<Compiled>().loop, s); },
      .cost = [](const Signature&) { return kUnknownCost; }};
  return record;
}

bool is_scalar(const Type& type) {
  return type.shape.rank() == 0 && type.list_depth == 0 && type.dtype != DType::none &&
         !is_half(type.dtype);
}

bool qualifies(const Editor& editor, const Frame& frame) {
  const auto stays_inside = [&](const Node* user) {
    return user != nullptr &&
           (user->frame == &frame || user == frame.owner || user->role == Role::last);
  };
  return std::ranges::all_of(frame.exits,
                             [](const Node* exit) { return exit->role == Role::last; }) &&
         std::ranges::all_of(frame.nodes, [&](const Node* node) {
           const bool computes = editor.is_pure(*node) &&
                                 (table_op(node->primitive) || node->primitive == &cast_record());
           return (computes || node->role == Role::carried) && node->controls.empty() &&
                  is_scalar(node->types[0]) &&
                  std::ranges::all_of(node->inputs, is_scalar, &Port::type) &&
                  std::ranges::all_of(editor.users(*node), stays_inside);
         });
}

class Compiler {
 public:
  explicit Compiler(const Node& owner) : frame_(loop_frame(owner)) {
    // A loop variable's cell is an input of its own, since it is overwritten.
    for (Node* node : frame_.nodes) {
      if (node->role == Role::carried) add_input({variables_.emplace_back(node)}, node->inputs[0]);
    }
    const auto capture = [&](Port port) {
      if (is_outside(port, frame_) && !cells_.contains(port)) add_input(port, port);
    };
    capture(owner.inputs[0]);
    for (const Node* node : frame_.nodes) std::ranges::for_each(node->inputs, capture);
    loop.cells = static_cast<int>(inputs.size());
    for (std::size_t i = 0; i < frame_.nodes.size(); ++i) {
      if (frame_.nodes[i]->role == Role::kernel)
        (i < frame_.body_start ? loop.test : loop.body).push_back(step_for(*frame_.nodes[i]));
    }
    loop.condition = cells_.at(owner.inputs[0]);
    loop.counted = owner.inputs[0].type().dtype != boolean;
    for (const Node* last : frame_.exits) loop.results.push_back(cells_.at(last->inputs[1]));
    update_variables();
  }

  ScalarLoop loop;
  Ports inputs;

 private:
  void add_input(Port name, Port input) {
    cells_[name] = static_cast<int>(inputs.size());
    inputs.push_back(input);
  }

  ScalarLoop::Step step_for(Node& node) {
    ScalarLoop::Step step{table_op(node.primitive),
                          node.inputs.back().type().dtype,
                          node.types[0].dtype,
                          {},
                          loop.cells++};
    step.operands.fill(-1);
    for (std::size_t k = 0; k < node.inputs.size(); ++k)
      step.operands.at(k) = cells_.at(node.inputs[k]);
    cells_[{&node}] = step.result;
    return step;
  }

  /// All take their next values at once. A step writes its variable itself if nothing reads either
  /// afterwards; any other value goes through a spare cell.
  void update_variables() {
    std::vector<int> last_read(loop.cells, -1);
    std::vector<int> writer(loop.cells, -1);
    for (int i = 0; i < std::ssize(loop.body); ++i) {
      writer[loop.body[i].result] = i;
      for (const int cell : loop.body[i].operands) {
        if (cell >= 0) last_read[cell] = i;
      }
    }
    std::vector<int> takers(loop.cells);
    for (const Node* variable : variables_) ++takers[cells_.at(variable->inputs[1])];
    std::vector<ScalarLoop::Step> copies;
    for (Node* variable : variables_) {
      const int cell = cells_.at({variable});
      const int next = cells_.at(variable->inputs[1]);
      if (writer[next] >= std::max(last_read[cell], 0) && last_read[next] < 0 &&
          takers[next] == 1 && takers[cell] == 0) {
        loop.body[writer[next]].result = cell;
        continue;
      }
      const DType dtype = variable->types[0].dtype;
      loop.body.push_back({{}, dtype, dtype, {next}, loop.cells});
      copies.push_back({{}, dtype, dtype, {loop.cells++}, cell});
    }
    loop.body.insert(loop.body.end(), copies.begin(), copies.end());
  }

  const Frame& frame_;
  std::vector<Node*> variables_;
  std::map<Port, int> cells_;
};

}  // namespace

void compile_scalar_loops(Editor& editor) {
  editor.rebuild_all(*editor.graph().root(), [&](Node& node) {
    if (node.role != Role::loop || !qualifies(editor, loop_frame(node))) return;
    Compiler compiler(node);
    Types outputs{{i64}};
    const std::vector<Node*>& lasts = loop_frame(node).exits;
    for (const Node* last : lasts) outputs.push_back(last->types[0]);
    Node& kernel = *add_node(editor.graph(), Role::kernel, compiler.inputs, outputs,
                             Compiled{std::move(compiler.loop), outputs});
    kernel.primitive = &scalar_loop_record();
    kernel.controls = node.controls;
    for (int i = 0; i <= std::ssize(lasts); ++i) {
      Node& old = i == 0 ? node : *lasts[i - 1];
      editor.replace({&old}, {&kernel, i});
      editor.supersede(old, kernel);
    }
  });
}

}  // namespace freshet::internal
