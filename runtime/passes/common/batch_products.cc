// Takes matrix products out of loops, where one large product does the work of many thin ones.
//
// What depends only on a loop's items is multiplied before the loop. What the loop only collects or
// adds up, such as the gradients of its inputs and weights, is multiplied after it.
//
//   %2 = unstack(%0) : f32[n1, 8] list          %6 = matmul(%0 as rows, %1) : f32[n2, 4]
//   %5 = loop                                   %7 = unstack(%6) : f32[n1, 4] list
//     %3 = item(%2) : f32[n1, 8]          =>    %5 = loop
//     %4 = matmul(%3, %1) : f32[n1, 4]            %8 = item(%7) : f32[n1, 4]
//   end                                         end
#include <algorithm>

#include "core/build/frames.h"
#include "core/tensor/elements.h"
#include "core/tensor/storage.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/internal.h"
#include "ops/defs/records.h"
#include "runtime/passes/editor.h"

namespace freshet::internal {
namespace {

/// A product with more rows is as efficient where it is.
constexpr std::int64_t kMostRows = 256;
/// The largest operand or result that is held for all iterations at once.
constexpr std::int64_t kMostElements = std::int64_t{32} << 20U;
/// How many ops may lie between a loop's items and a product that is computed before it.
constexpr int kLongestChain = 6;

/// A cast that changes nothing would still hide the value from the next step.
Value in_dtype(const Value& value, DType dtype) {
  return value.dtype() == dtype ? value : cast(value, dtype);
}

class LoopEditor;
using Loops = std::map<const Node*, LoopEditor>;

class LoopEditor {
 public:
  LoopEditor(Editor& editor, Node& loop, std::int64_t trips)
      : editor_(editor),
        graph_(editor.graph()),
        loop_(loop),
        frame_(loop_frame(loop)),
        trips_(trips) {
    const auto item = std::ranges::find(frame_.nodes, Role::item, &Node::role);
    takes_items_ = item != frame_.nodes.end();
    reversed_ = takes_items_ && (*item)->get<ItemInfo>().reversed;
  }

  /// Gives each part of a joined input, or of a result that is split, a product of its own.
  void separate() {
    editor_.rebuild(frame_, [this](Node& node) {
      narrow_parts(node);
      if (applies_weights(node)) separate_inputs(node);
      if (editor_.is(node, split_record())) separate_outputs(node);
    });
  }

  void move_before() {
    editor_.rebuild(frame_, [this](Node& node) {
      if (!applies_weights(node) || !fits_before(node) || !is_known_before(node.inputs[0], 0))
        return;
      Value list;
      {
        const ContextGuard before(graph_, frame_.parent);
        list = unstack_list(multiply_all(for_all_iterations(node.inputs[0]),
                                         editor_.value(node.inputs[1]), node.get<Matmul>()),
                            length());
      }
      editor_.replace({&node}, add_item(graph_, port_of(list), reversed_));
    });
  }

  /// For one of the loop's exits, at its place after the loop.
  void move_after(Node& exit, Loops& others) {
    if (exit.role == Role::collect) return collect_after(exit);
    const Node& total = *exit.inputs[1].node;
    if (is_half(total.types[0].dtype)) return;  // it is rounded in every iteration
    std::vector<const Node*> terms = terms_of(total.inputs[1], &total);
    // Its only users are the sum and this exit.
    if (total.get<CarriedInfo>().changes_shape || editor_.users(total).size() != 2 ||
        std::erase(terms, &total) != 1)
      return;
    if (!std::ranges::all_of(terms, [this](const Node* term) { return adds_up_after(*term); }))
      return;
    Value sum = editor_.value(editor_.resolved(total.inputs[0]));
    for (const Node* term : terms) {
      editor_.stand_in_for(*term);
      sum = sum + in_dtype(sum_after(unwidened(*term), others), sum.dtype());
    }
    editor_.replace({&exit}, port_of(sum));
  }

 private:
  bool is_movable(const Node& node) const {
    return node.frame == &frame_ && editor_.is_pure(node) && node.controls.empty();
  }
  bool is_thin_product(const Node& node) const {
    return node.primitive == &matmul_record() && is_movable(node) &&
           node.types[0].shape.rank() == 2 &&
           editor_.symbols.decide([rows = node.inputs[0].type().shape[0]](const Binding& b) {
             return b(rows) <= kMostRows;
           }) &&
           std::ranges::all_of(node.inputs, [](Port in) { return in.type().shape.elements() > 0; });
  }
  /// Whether it multiplies rows that change by a matrix that does not.
  bool applies_weights(const Node& node) const {
    return is_thin_product(node) && !node.get<Matmul>().transpose_a &&
           is_outside(node.inputs[1], frame_) && !is_outside(node.inputs[0], frame_);
  }
  bool joins_columns(const Node& node) const {
    return node.primitive == &concat_record() && is_movable(node) && node.get<Along>().axis == 1 &&
           std::ranges::all_of(node.inputs, [](Port in) { return in.type().shape.elements() > 0; });
  }
  /// Under mixed precision, the product that a value is widened from; else the value's own node. In
  /// f16, a sum over all iterations could overflow where its terms do not.
  const Node& unwidened(const Node& node) const {
    if (node.primitive != &cast_record() || !is_movable(node) || node.types[0].dtype != f32)
      return node;
    const Node& source = *node.inputs[0].node;
    return source.types[0].dtype == bf16 && is_thin_product(source) &&
                   editor_.users(source).size() == 1
               ? source
               : node;
  }
  bool fits_before(const Node& node) const {
    return trips_ > 1 && fits(node.types[0]) && fits(node.inputs[0].type());
  }
  /// A loop that takes no lists may be meant to run in constant memory, however long it is.
  bool fits(const Type& type) const {
    return takes_items_ &&
           editor_.symbols.decide([shape = type.shape, trips = trips_](const Binding& b) {
             return b(shape).elements() <= kMostElements / std::max<std::int64_t>(b(trips), 1);
           });
  }

  /// Whether it is the same in all iterations, or comes from items alone.
  bool is_known_before(Port port, int depth) const {
    const Node& node = *port.node;
    if (is_outside(port, frame_)) return true;
    if (node.role == Role::item)
      return node.get<ItemInfo>().reversed == reversed_ && node.controls.empty() &&
             port.type().shape.known();
    const bool repeats = table_op(node.primitive) || node.primitive == &cast_record() ||
                         node.primitive == &reshape_record();
    return repeats && depth < kLongestChain && is_movable(node) && port.type().shape.rank() <= 2 &&
           node.inputs[0].type().shape.rank() <= 2 &&
           !std::ranges::all_of(
               node.inputs, [&](Port in) { return is_outside(in, frame_); }) &&
           std::ranges::all_of(
               node.inputs, [&](Port in) { return is_known_before(in, depth + 1); });
  }

  /// Such a value that does change, for all iterations, along a new first axis.
  Value for_all_iterations(Port port) {
    const Node& node = *port.node;
    if (node.role == Role::item) return stacked(port, reversed_);
    if (const auto known = stacks_.find({port, reversed_}); known != stacks_.end())
      return known->second;
    const auto with_rank = [&](const Value& all, const Shape& shape) {
      Sizes sizes(shape);
      sizes.insert(sizes.begin(), port.type().shape.rank() - shape.rank(), Size(1));
      sizes.insert(sizes.begin(), Size(trips_));
      return reshape(all, sizes);
    };
    Value& result = stacks_[{port, reversed_}];
    if (node.primitive == &reshape_record())
      return result = with_rank(for_all_iterations(node.inputs[0]), port.type().shape);
    Values inputs;
    for (const Port input : node.inputs) {
      inputs.push_back(is_outside(input, frame_)
                           ? editor_.value(input)
                           : with_rank(for_all_iterations(input), input.type().shape));
    }
    return result = apply_one(*node.primitive, inputs, node.attributes);
  }

  Value length() {
    return make_shape(graph_.self, {trips_ >= 0 ? Size(trips_) : Size(editor_.value({&loop_}))});
  }

  /// A value of the loop for all iterations: from the first, or with `reversed` from the last.
  Value stacked(Port port, bool reversed) {
    Value& result = stacks_[{port, reversed}];
    if (result.defined()) return result;
    const bool is_item = port.node->role == Role::item && port.node->frame == &frame_ &&
                         port.node->get<ItemInfo>().reversed == reversed;
    const Port list = is_item ? editor_.resolved(port.node->inputs[0])
                              : add_collect(graph_, &frame_, port, reversed);
    if (editor_.is(*list.node, unstack_record()))
      return result = editor_.value(list.node->inputs[0]);
    return result = stack_list(editor_.value(list), length());
  }

  /// The rows of all iterations, whose number is a size of its own.
  Value rows_of(const Value& all) {
    editor_.symbols.derive_one(
        [rows = all.shape().axes(0, 2)](const Binding& b) { return b(rows).elements(); });
    return reshape(all, {-1, all.shape()[2]});
  }
  Value rows_of(Port port, bool reversed) { return rows_of(stacked(port, reversed)); }

  Value multiply_all(const Value& all, const Value& weights, const Matmul& how) {
    const Value product = multiply(rows_of(all), weights, how);
    return reshape(product, {-1, all.shape()[1], product.shape()[1]});
  }

  /// The part of a product's weights that goes with some columns of its input or of its result.
  Value weights_for(const Node& product, bool of_input, std::int64_t first, std::int64_t count) {
    const ContextGuard before(graph_, frame_.parent);
    const int axis = of_input == product.get<Matmul>().transpose_b ? 1 : 0;
    editor_.symbols.fix(std::array{count});
    return slice(editor_.value(product.inputs[1]), axis, {first, first + count});
  }

  /// Under mixed precision, a cast would hide a concat from its product.
  void narrow_parts(Node& node) {
    if (node.primitive != &cast_record() || !is_movable(node) || node.types[0].dtype != bf16)
      return;
    const Node& joined = *node.inputs[0].node;
    if (!joins_columns(joined) || editor_.users(joined).size() != 1) return;
    Values parts;
    for (const Port part : joined.inputs) parts.push_back(in_dtype(editor_.value(part), bf16));
    editor_.replace({&node}, port_of(concat(parts, 1)));
  }

  void separate_inputs(Node& product) {
    const Node& joined = *product.inputs[0].node;
    const auto comes_from_items = [this](Port part) {
      return !is_outside(part, frame_) && is_known_before(part, 0);
    };
    // In f16, a part could overflow where the whole product does not.
    if (!joins_columns(joined) || !fits_before(product) || product.types[0].dtype == f16 ||
        std::ranges::none_of(joined.inputs, comes_from_items))
      return;
    Value sum;
    std::int64_t first = 0;
    for (const Port part : joined.inputs) {
      const std::int64_t count = part.type().shape[1];
      const Value term = multiply(editor_.value(part), weights_for(product, true, first, count),
                                  product.get<Matmul>());
      sum = sum.defined() ? sum + term : term;
      first += count;
    }
    editor_.replace({&product}, port_of(sum));
  }

  /// Whether the loop only collects the value, alone or in a sum, or does not use it at all.
  bool only_leaves(Port port, int depth) const {
    return std::ranges::all_of(editor_.users(*port.node), [&](Node* user) {
      if (user == nullptr) return false;
      return std::ranges::count(user->inputs, port) == 0 || user->role == Role::collect ||
             (depth > 0 && table_op(user->primitive) == Elementwise::add &&
              only_leaves({user}, depth - 1));
    });
  }

  void separate_outputs(Node& split) {
    const Node& product = unwidened(*split.inputs[0].node);
    if (!applies_weights(product) || editor_.users(*split.inputs[0].node).size() != 1 ||
        !split.controls.empty() || split.get<Split>().axis != 1 ||
        std::ranges::none_of(outputs_of(&split),
                             [this](Port part) { return only_leaves(part, 3); }))
      return;
    std::int64_t first = 0;
    for (const Port part : outputs_of(&split)) {
      const std::int64_t count = part.type().shape[1];
      const Value own = multiply(editor_.value(product.inputs[0]),
                                 weights_for(product, false, first, count), product.get<Matmul>());
      editor_.replace(part, port_of(in_dtype(own, part.type().dtype)));
      first += count;
    }
  }

  void collect_after(Node& exit) {
    const std::vector<const Node*> terms = terms_of(exit.inputs[1], nullptr);
    if (terms.empty() || !std::ranges::all_of(terms, [this](const Node* term) {
          return applies_weights(unwidened(*term)) && fits(unwidened(*term).inputs[0].type());
        }))
      return;
    Value sum;
    for (const Node* term : terms) {
      const Node& product = unwidened(*term);
      editor_.stand_in_for(product);
      const Value all =
          in_dtype(multiply_all(stacked(product.inputs[0], exit.get<Collect>().reversed),
                                editor_.value(product.inputs[1]), product.get<Matmul>()),
                   term->types[0].dtype);
      sum = sum.defined() ? sum + all : all;
    }
    editor_.replace({&exit}, port_of(unstack_list(sum, length())));
  }

  /// What a tree of additions adds up; nothing if something else uses a part other than `shared`.
  std::vector<const Node*> terms_of(Port sum, const Node* shared) const {
    std::vector<const Node*> terms;
    for (std::vector<const Node*> open{sum.node}; !open.empty();) {
      const Node& node = *open.back();
      open.pop_back();
      if (node.types != Types{sum.type()} || (&node != shared && editor_.users(node).size() != 1))
        return {};
      if (table_op(node.primitive) == Elementwise::add && is_movable(node)) {
        open.insert(open.end(), {node.inputs[0].node, node.inputs[1].node});
      } else {
        terms.push_back(&node);
      }
    }
    return terms;
  }

  /// A sum of products over their rows; or the sum of what such a product keeps anyway, if only in
  /// bf16.
  bool adds_up_after(const Node& term) const {
    const auto contracts_rows = [this](const Node* node) {
      return node != nullptr && is_thin_product(*node) && node->get<Matmul>().transpose_a &&
             !node->get<Matmul>().transpose_b && fits(node->inputs[0].type()) &&
             fits(node->inputs[1].type());
    };
    const auto is_kept = [&](Port port) {
      return std::ranges::any_of(editor_.users(*port.node), [&](const Node* user) {
        return contracts_rows(user) && user->inputs[1] == port;
      });
    };
    if (term.primitive != &sum_to_record() || !is_movable(term))
      return contracts_rows(&unwidened(term));
    return is_kept(term.inputs[0]) ||
           std::ranges::any_of(editor_.users(*term.inputs[0].node), [&](Node* user) {
             return user != nullptr && user->primitive == &cast_record() &&
                    user->types[0].dtype == bf16 && user->inputs[0] == term.inputs[0] &&
                    is_kept({user});
           });
  }

  /// The rows of a value, in parts side by side. If an earlier loop saved it as a concat, those are
  /// its parts, which may be there already.
  Values parts_of(Port port, Loops& others) {
    const Node& item = *port.node;
    if (item.role != Role::item || item.frame != &frame_ ||
        item.get<ItemInfo>().reversed != reversed_)
      return {rows_of(port, reversed_)};
    const Node& list = *editor_.resolved(item.inputs[0]).node;
    const auto saver = list.role == Role::collect && list.frame == frame_.parent
                           ? others.find(list.inputs[0].node)
                           : others.end();
    if (saver == others.end() || !saver->second.joins_columns(*list.inputs[1].node))
      return {rows_of(port, reversed_)};
    Values parts;
    for (const Port part : list.inputs[1].node->inputs)
      parts.push_back(saver->second.rows_of(part, list.get<Collect>().reversed));
    return parts;
  }

  Value sum_after(const Node& term, Loops& others) {
    const Port first = editor_.resolved(term.inputs[0]);
    if (term.primitive == &sum_to_record())
      return sum_to_shape(stacked(first, reversed_),
                          graph_.self.constant(bare_shape(term.types[0].shape)));
    const Value right = rows_of(editor_.resolved(term.inputs[1]), reversed_);
    Values products = parts_of(first, others);
    for (Value& part : products) part = multiply(part, right, term.get<Matmul>());
    return products.size() == 1 ? products[0] : concat(products, 0);
  }

  Editor& editor_;
  GraphState& graph_;
  Node& loop_;
  Frame& frame_;
  std::int64_t trips_;
  bool takes_items_;
  /// The order in which it stacks: that in which the loop takes its first list.
  bool reversed_;
  std::map<std::pair<Port, bool>, Value> stacks_;
};

}  // namespace

void batch_products(Editor& editor) {
  Frame& root = *editor.graph().root();
  editor.rebuild_all(root, [&](Node& node) {
    if (node.role != Role::loop) return;
    if (const auto trips = editor.trips_of(node)) LoopEditor(editor, node, *trips).separate();
  });
  editor.tidy();
  Loops loops;
  editor.rebuild_all(root, [&](Node& node) {
    if (node.role == Role::loop) {
      if (const auto trips = editor.trips_of(node))
        loops.try_emplace(&node, editor, node, *trips).first->second.move_before();
    } else if (node.role == Role::last || node.role == Role::collect) {
      if (const auto loop = loops.find(node.inputs[0].node); loop != loops.end())
        loop->second.move_after(node, loops);
    }
    skip_restacking(editor, node);
  });
}

}  // namespace freshet::internal
