// Runs the rows of a batch through a loop on separate threads, if the loop never mixes them.
//
// The loop is copied for each group of rows, so its threads meet only at its end. The ops'
// sharding rules, which mirroring uses too, say what does not mix rows.
#include <algorithm>

#include "core/build/frames.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

constexpr std::int64_t kFewestRows = 4;
/// The elements that an iteration must compute for each thread.
constexpr std::int64_t kLeastElements = 4096;
/// Each thread reads all the weights, which takes rows enough to pay for. Larger weights are better
/// shared out by column, in each product.
constexpr std::int64_t kWeightBytesPerRow = 128 << 10;

/// Views of a Shard of each item of a list.
const Primitive& list_rows_record() {
  static const Primitive record{
      .name = "list_rows",
      .infer =
          [](const Signature& s) {
            return Types{{s.dtype(0), s.shape(0).with(0, s.get<Shard>().count), 1}};
          },
      .cpu = [](const Signature& s) -> Kernel {
        return [shard = s.get<Shard>()](const KernelContext& c) {
          c.output_tensor(0) = map_list(c.input_tensor(0), [&](const Tensor& item) {
            return item.rows(shard.first, shard.first + shard.count);
          });
        };
      },
      .traits = {.makes_outputs = true, .pure = true}};
  return record;
}

Kernel stack_rows_kernel(const Signature& s) {
  return [lists = s.inputs.size(), shape = s.outputs[0].shape](const KernelContext& c) {
    const std::size_t bytes = c.output_tensor(0).bytes().size() / shape[0];
    c.parallel_for(
        shape[0], cpu::grain_for(shape.elements() / shape[0]),
        [&](std::int64_t i, std::int64_t last) {
          for (auto* next = c.output<std::byte>(0) + (i * bytes); i < last; ++i) {
            for (std::size_t k = 0; k < lists; ++k)
              next = std::ranges::copy(list_items(c.input_tensor(k))->at(i).bytes(), next).out;
          }
        });
  };
}

/// Stacks the items that several lists have some rows each of. The attribute is the result's type.
const Primitive& stack_rows_record() {
  static const Primitive record{.name = "stack_rows",
                                .infer = [](const Signature& s) { return s.get<Types>(); },
                                .cpu = stack_rows_kernel,
                                .traits = {.pure = true}};
  return record;
}

/// For each list that a split loop collects, the list of each copy.
using SplitLists = std::map<Port, Ports>;

class Splitter {
 public:
  Splitter(Editor& editor, Node& loop, SplitLists& lists)
      : editor_(editor),
        graph_(editor.graph()),
        loop_(loop),
        frame_(loop_frame(loop)),
        lists_(lists) {}

  bool is_possible() {
    const auto first = std::ranges::find_if(frame_.nodes, [](const Node* node) {
      return node->role == Role::carried && node->types[0].shape.rank() > 1;
    });
    trips_ = trips_of(loop_).value_or(kUnknown);
    if (first == frame_.nodes.end() || trips_ < 2 || !editor_.is_on_cpu(**first)) return false;
    device_ = (*first)->device;
    batch_ = {.axis = 0, .batch = (*first)->types[0].shape[0]};
    if (batch_.batch < 2 * kFewestRows ||
        !std::ranges::all_of(frame_.nodes, [this](const Node* node) { return can_split(*node); }))
      return false;
    parts_ = std::min({std::int64_t{editor_.options.threads}, batch_.batch / kFewestRows,
                       elements_ / kLeastElements});
    return parts_ > 1 &&
           std::cmp_less_equal(weight_bytes_, kWeightBytesPerRow * (batch_.batch / parts_)) &&
           std::ranges::all_of(frame_.nodes, [this](Node* node) {
             return node->role != Role::carried || (is_split(node->inputs[1]) == is_split({node}) &&
                                                    node->inputs[1].type() == node->types[0]);
           });
  }

  void split() {
    std::vector<Ports> results(frame_.exits.size());
    std::vector<Node*> loops;
    for (std::int64_t part = 0; part < parts_; ++part) {
      const std::int64_t first = batch_.batch * part / parts_;
      loops.push_back(copy_loop(part, {first, (batch_.batch * (part + 1) / parts_) - first}));
      for (std::size_t i = 0; i < results.size(); ++i) {
        const Node& exit = *frame_.exits[i];
        const Port inside = copy_of(editor_.resolved(exit.inputs[1]));
        results[i].push_back(exit.role == Role::last
                                 ? add_last(graph_, inside)
                                 : add_collect(graph_, &loop_frame(*loops.back()), inside,
                                               exit.get<Collect>().reversed));
      }
    }
    graph_.context.device = device_;
    for (std::size_t i = 0; i < results.size(); ++i) {
      Node& exit = *frame_.exits[i];
      const Port whole = is_split(exit.inputs[1]) ? joined(exit, results[i]) : results[i][0];
      editor_.replace({&exit}, whole);
      editor_.supersede(exit, *whole.node);
    }
    editor_.replace({&loop_}, add_constant(graph_, trips_));
    editor_.supersede(loop_, *add_group(graph_, loops));
  }

 private:
  bool is_split(Port port) const { return split_.contains(port.node); }

  bool can_split(const Node& node) {
    const auto stays_inside = [this](const Node* user) {
      return user != nullptr &&
             (user->frame == &frame_ || std::ranges::count(frame_.exits, user) > 0);
    };
    const Type type = node.types.empty() ? Type{} : node.types[0];
    if (!node.controls.empty() || !std::ranges::all_of(editor_.users(node), stays_inside) ||
        !type.shape.known() || type.list_depth > 0)
      return false;
    if (node.role == Role::carried || node.role == Role::item) {
      if (type.shape.rank() > 0 && type.shape[0] == batch_.batch && type.dtype != DType::none)
        split_.insert(&node);
      return node.role == Role::item || !node.get<bool>();
    }
    return editor_.is_pure(node) && node.device == device_ && choose_sharding(node);
  }

  bool choose_sharding(const Node& node) {
    const auto kept =
        std::ranges::find_if(node.inputs, [this](Port input) { return is_split(input); });
    if (kept == node.inputs.end()) return true;  // each copy computes it
    Splits splits{signature_of(node)};
    for (const Port input : node.inputs)
      splits.shardings.push_back(is_split(input) ? batch_ : Sharding());
    splits.kept = kept - node.inputs.begin();
    const MaybeSharding chosen =
        node.primitive->split ? node.primitive->split(splits) : MaybeSharding();
    if (!chosen || std::ranges::count(chosen->outputs, batch_) != std::ssize(node.types))
      return false;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Port input = node.inputs[i];
      if (chosen->inputs[i] != splits.shardings[i] &&
          !(chosen->inputs[i] == batch_ && is_outside(input, frame_)))
        return false;
      if (!chosen->inputs[i].is_split())
        weight_bytes_ += byte_size(input.type().dtype, input.type().shape);
    }
    elements_ += node.types[0].shape.elements();
    chosen_.emplace(&node, *chosen);
    split_.insert(&node);
    return true;
  }

  Port copy_of(Port port) const {
    return is_outside(port, frame_) ? port : Port{copies_.at(port.node), port.index};
  }

  /// A copy's share of a value from outside, made before the loop.
  Port share_of(Port port, std::int64_t part, Shard shard) {
    const ContextGuard before(graph_, frame_.parent);
    graph_.context.device = device_;
    const Type& type = port.type();
    if (const auto known = lists_.find(port);
        known != lists_.end() && std::ssize(known->second) == parts_)
      return known->second[part];
    if (type.list_depth > 0)
      return port_of(apply_one(list_rows_record(), {editor_.value(port)}, shard));
    if (type.dtype == DType::none)
      return add_constant(graph_, bare_shape(type.shape.with(0, shard.count)));
    return port_of(slice(editor_.value(port), 0, {shard.first, shard.first + shard.count}));
  }

  void copy(Node& node, std::int64_t part, Shard shard) {
    const auto chosen = chosen_.find(&node);
    Ports inputs;
    for (std::size_t i = 0; i < (node.role == Role::kernel ? node.inputs.size() : 1); ++i) {
      const Port input = editor_.resolved(node.inputs[i]);
      const bool shares =
          chosen != chosen_.end() ? chosen->second.inputs[i].is_split() : is_split({&node});
      inputs.push_back(shares && is_outside(input, frame_) ? share_of(input, part, shard)
                                                           : copy_of(input));
    }
    Node& made = *(copies_[&node] = copy_node(graph_, node, inputs));
    if (chosen != chosen_.end() && chosen->second.attributes)
      made.attributes = chosen->second.attributes(shard);
    for (Type& type : made.types)
      type.shape = is_split({&node}) ? type.shape.with(0, shard.count) : type.shape;
  }

  Node* copy_loop(std::int64_t part, Shard shard) {
    Frame* made = new_frame(graph_, Frame::Kind::loop);
    {
      const ContextGuard inside(graph_, made);
      for (Node* node : frame_.nodes) {
        copy(*node, part, shard);
      }
      for (Node* node : frame_.nodes) {
        if (node->role == Role::carried)
          copies_[node]->inputs.push_back(copy_of(editor_.resolved(node->inputs[1])));
      }
    }
    Node* loop = finish_loop(graph_, made, loop_.inputs[0]);
    loop->controls = loop_.controls;
    return loop;
  }

  Port joined(const Node& exit, const Ports& parts) {
    if (exit.role == Role::last) return port_of(concat(values_of(graph_, parts), 0));
    Type type{exit.types[0].dtype, {trips_}};
    type.shape.append(exit.types[0].shape);
    const Value all = apply_one(stack_rows_record(), values_of(graph_, parts), Types{type});
    const Port list = port_of(unstack_list(all, make_shape(graph_.self, {trips_})));
    lists_[list] = parts;
    return list;
  }

  Editor& editor_;
  GraphState& graph_;
  Node& loop_;
  Frame& frame_;
  SplitLists& lists_;
  const std::string* device_ = nullptr;
  Sharding batch_;
  std::int64_t trips_ = 0;
  std::int64_t parts_ = 0;
  std::int64_t elements_ = 0;
  std::size_t weight_bytes_ = 0;
  std::set<const Node*> split_;
  std::map<const Node*, OpSharding> chosen_;
  std::map<const Node*, Node*> copies_;
};

}  // namespace

void split_rows(Editor& editor) {
  SplitLists lists;
  editor.rebuild(*editor.graph().root(), [&](Node& node) {
    skip_restacking(editor, node);
    if (node.role != Role::loop) return;
    Splitter splitter(editor, node, lists);
    if (splitter.is_possible()) splitter.split();
  });
}

}  // namespace freshet::internal
