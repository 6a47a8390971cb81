// Runs the rows of a batch through a loop on separate threads, if the loop never mixes them.
//
// The loop is copied for each group of rows, so its threads meet only at its end. The ops'
// sharding rules, which mirroring uses too, say what does not mix rows.
//
//   %4 = loop(%0)                               %7 = slice(%1) : f32[n1, 8]
//     %2 = carried(%1, %3) : f32[n0, 8]         %9 = loop(%0) ... %10 = last : f32[n1, 8]
//     %3 = tanh(%2) : f32[n0, 8]          =>    %11 = slice(%1) : f32[n1, 8]
//   end                                         %13 = loop(%0) ... %14 = last : f32[n1, 8]
//   %5 = last(%4, %2) : f32[n0, 8]              %15 = concat(%10, %14) : f32[n0, 8]
#include <algorithm>

#include "core/build/cloner.h"
#include "core/build/frames.h"
#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/array/layout.h"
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

/// Stacks the items that several lists have some rows each of. The attribute is the result's shape.
const Primitive& stack_rows_record() {
  static const Primitive record{
      .name = "stack_rows",
      .infer = [](const Signature& s) { return Types{{s.dtype(0), s.get<Shape>()}}; },
      .cpu = stack_rows_kernel,
      .traits = {.pure = true}};
  return record;
}

/// For each list that a split loop collects, the list of each copy.
using SplitLists = std::map<Port, Ports>;

class Splitter final : public Cloner {
 public:
  Splitter(Editor& editor, Node& loop, SplitLists& lists)
      : Cloner(editor.graph()),
        editor_(editor),
        symbols_(editor.symbols),
        loop_(loop),
        frame_(loop_frame(loop)),
        lists_(lists) {}

  bool is_possible() {
    const auto first = std::ranges::find_if(frame_.nodes, [](const Node* node) {
      return node->role == Role::carried && node->types[0].shape.rank() > 1;
    });
    trips_ = editor_.trips_of(loop_).value_or(kUnknown);
    if (first == frame_.nodes.end() || trips_ < 2 || editor_.backend_of(**first) != editor_.only)
      return false;
    device_ = (*first)->device;
    batch_ = {.axis = 0, .batch = (*first)->types[0].shape[0]};
    if (batch_.batch < 2 ||
        !std::ranges::all_of(frame_.nodes, [this](const Node* node) { return can_split(*node); }))
      return false;
    parts_ =
        symbols_.decide([rows = batch_.batch, threads = std::int64_t{editor_.planning.threads},
                         results = results_, weights = weights_](const Binding& b) -> std::int64_t {
          std::int64_t elements = 0;
          std::size_t bytes = 0;
          for (const Type& type : b(results)) elements += type.shape.elements();
          for (const Type& type : b(weights)) bytes += byte_size(type.dtype, type.shape);
          const std::int64_t parts =
              std::min({threads, b(rows) / kFewestRows, elements / kLeastElements});
          return parts > 1 && std::cmp_less_equal(bytes, kWeightBytesPerRow * (b(rows) / parts))
                     ? parts
                     : 1;
        });
    return parts_ > 1 && std::ranges::all_of(frame_.nodes, [this](Node* node) {
             return node->role != Role::carried || (is_split(node->inputs[1]) == is_split({node}) &&
                                                    node->inputs[1].type() == node->types[0]);
           });
  }

  void split() {
    for (part_ = 0; part_ < parts_; ++part_) {
      const SizeList rows =
          symbols_.derive([rows = batch_.batch, part = part_, parts = parts_](const Binding& b) {
            const std::int64_t first = b(rows) * part / parts;
            return SizeList{first, (b(rows) * (part + 1) / parts) - first};
          });
      shard_ = {rows[0], rows[1]};
      copy_construct(loop_);
    }
    out_.context.device = device_;
    for (Node* each : frame_.exits) {
      Node& exit = *each;
      const Port whole = is_split(exit.inputs[1]) ? joined(exit, exits_[each]) : exits_[each][0];
      editor_.replace({&exit}, whole);
      editor_.supersede(exit, *whole.node);
    }
    editor_.replace({&loop_}, {loops_[0]});
    editor_.supersede(loop_, *add_group(out_, loops_));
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
      return node.role == Role::item || !node.get<CarriedInfo>().changes_shape;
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
        node.primitive->split ? symbols_.shard(*node.primitive, splits) : MaybeSharding();
    if (!chosen || std::ranges::count(chosen->outputs, batch_) != std::ssize(node.types))
      return false;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Port input = node.inputs[i];
      if (chosen->inputs[i] != splits.shardings[i] &&
          !(chosen->inputs[i] == batch_ && is_outside(input, frame_)))
        return false;
      if (!chosen->inputs[i].is_split()) weights_.push_back(input.type());
    }
    results_.push_back(node.types[0]);
    chosen_.emplace(&node, *chosen);
    split_.insert(&node);
    return true;
  }

  Ports copies_of(Port port, const Node& /*user*/) override {
    port = editor_.resolved(port);
    return {is_outside(port, frame_) ? port : Port{copies_.at(port.node), port.index}};
  }

  void note_copies(Node& original, const std::vector<Node*>& copies) override {
    if (&original != &loop_) return exits_[&original].push_back({copies[0]});
    loops_.emplace_back(copies[0])->controls = loop_.controls;
  }

  Frame* open(Frame& frame) override { return new_frame(out_, frame.kind); }

  /// A copy's share of a value from outside, made before the loop.
  Port share_of(Port port) {
    const ContextGuard before(out_, frame_.parent);
    out_.context.device = device_;
    const Type& type = port.type();
    if (const auto known = lists_.find(port);
        known != lists_.end() && std::ssize(known->second) == parts_)
      return known->second[part_];
    if (type.dtype == DType::none && type.list_depth == 0)
      return add_constant(out_, bare_shape(type.shape.with(0, shard_.count)));
    const bool is_list = type.list_depth > 0;
    const Attributes rows =
        symbols_.derive_attributes([is_list, shard = shard_](const Binding& b) -> Attributes {
          if (is_list) return Shard{b(shard.first), b(shard.count)};
          return Slice{{{b(shard.first), b(shard.first) + b(shard.count)}}};
        });
    return port_of(
        apply_one(is_list ? list_rows_record() : slice_record(), {editor_.value(port)}, rows));
  }

  void copy(Node& node) override {
    const auto chosen = chosen_.find(&node);
    Ports inputs;
    for (std::size_t i = 0; i < (node.role == Role::kernel ? node.inputs.size() : 1); ++i) {
      const Port input = editor_.resolved(node.inputs[i]);
      const bool shares =
          chosen != chosen_.end() ? chosen->second.inputs[i].is_split() : is_split({&node});
      inputs.push_back(shares && is_outside(input, frame_) ? share_of(input)
                                                           : copies_of(input, node)[0]);
    }
    Node& made = *(copies_[&node] = copy_node(out_, node, inputs));
    if (chosen != chosen_.end() && chosen->second.attributes)
      made.attributes = chosen->second.attributes(shard_);
    for (Type& type : made.types)
      type.shape = is_split({&node}) ? type.shape.with(0, shard_.count) : type.shape;
  }

  Port joined(const Node& exit, const Ports& parts) {
    if (exit.role == Role::last) return port_of(concat(values_of(out_, parts), 0));
    Shape shape{trips_};
    shape.append(exit.types[0].shape);
    const Value all =
        apply_one(stack_rows_record(), values_of(out_, parts),
                  symbols_.derive_attributes([shape](const Binding& b) { return b(shape); }));
    const Port list = port_of(unstack_list(all, make_shape(out_.self, {trips_})));
    lists_[list] = parts;
    return list;
  }

  Editor& editor_;
  Symbols& symbols_;
  Node& loop_;
  Frame& frame_;
  SplitLists& lists_;
  const std::string* device_ = nullptr;
  Sharding batch_;
  std::int64_t trips_ = 0;
  std::int64_t parts_ = 0;
  /// What an iteration computes in parts, and what each copy reads whole.
  Types results_;
  Types weights_;
  /// The copy that is being made.
  std::int64_t part_ = 0;
  Shard shard_{};
  std::vector<Node*> loops_;
  std::map<const Node*, Ports> exits_;
  std::set<const Node*> split_;
  std::map<const Node*, OpSharding> chosen_;
  std::map<const Node*, Node*> copies_;
};

}  // namespace

void split_rows(Editor& editor) {
  if (editor.planning.threads == 1) return;
  SplitLists lists;
  editor.rebuild(*editor.graph().root(), [&](Node& node) {
    skip_restacking(editor, node);
    if (node.role != Role::loop) return;
    Splitter splitter(editor, node, lists);
    if (splitter.is_possible()) splitter.split();
  });
}

}  // namespace freshet::internal
