// Loops as Loop, and branches as If. A loop's list is its items stacked, and a branch's is the
// item.
#include "core/build/frames.h"

#include <algorithm>
#include <limits>

#include "runtime/io/onnx/export/translator.h"

namespace freshet::internal::onnx::exporting {
namespace {

/// A loop is written twice to find its variables' best layouts, and so those in it are too.
constexpr int kDeepestRewritten = 4;

/// Only arrays can cross a subgraph's border, so a shape does as a vector.
Term packed(Builder& b, const Term& x) {
  return x.dtype == DType::none ? b.term(b.vector(x.sizes), i64, {x.rank()}) : x;
}

Term unpacked(Builder& b, const Term& x, const Type& type) {
  if (type.dtype != DType::none || type.list_depth > 0) return x;
  Ints sizes(type.shape.begin(), type.shape.end());
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis] == kUnknown)
      sizes[axis] = b.size_from(b.term(b.op("Gather", {b.as_is(x), b.scalar(axis)}), i64, {}));
  }
  return b.term({}, DType::none, sizes);
}

/// Makes `x` an output of the current subgraph, which must compute that itself.
void give(Builder& b, Block& block, Term x, const Layout& layout) {
  x.name = b.emit("Identity", {b.in(x, layout)}, 1)[0];
  x.layout = layout;
  block.body.outputs.push_back(declared(x));
}

/// The sizes without the symbols that were made after `last`, in a subgraph.
Ints seen_outside(Ints sizes, std::int64_t last) {
  std::ranges::replace_if(sizes, [last](std::int64_t size) { return size < last; }, kUnknown);
  return sizes;
}

/// The list that `exit` gives, from a Loop's output with `count` items like `x`.
Term stacked(Builder& b, Term x, std::int64_t count, const Node& exit) {
  if (std::ranges::count(x.sizes, kUnknown) > 0 && exit.types[0].list_depth > 1) {
    x.name = b.refusal(message(
        "{}: a gradient saves values of an inner loop or branch whose sizes may differ from pass "
        "to pass",
        describe(*exit.inputs[0].node)));
  }
  const bool has_symbols = std::ranges::any_of(x.sizes, is_symbol);
  x.sizes.insert(x.sizes.begin(), count);
  for (int& axis : x.layout) ++axis;
  x.layout.insert(x.layout.begin(), 0);
  x = b.term(x.name, x.dtype, x.sizes, x.layout);
  // With no passes, a runtime knows only the sizes that are numbers.
  if (has_symbols && count <= 0)
    x.name = b.op("Reshape", {x.name, b.vector(permuted(x.sizes, x.layout))}, {{"allowzero", 1}});
  if (!exit.get<Collect>().reversed) return x;
  const Name back = b.constant(Ints{-1});
  const Name start = b.constant(Ints{std::numeric_limits<std::int64_t>::min()});
  x.name = b.op("Slice", {x.name, back, start, b.vector({0}), back});
  return x;
}

/// The sizes and layout of an If's result, whose symbols up to `outer` are from outside.
Term merged(const std::optional<Term>& yes, const std::optional<Term>& no, std::int64_t outer) {
  Term y = yes ? *yes : *no;
  y.sizes = seen_outside(y.sizes, outer);
  if (!no) return y;
  if (std::ranges::is_sorted(y.layout)) y.layout = no->layout;
  for (int axis = 0; axis < y.rank(); ++axis) {
    if (no->sizes[axis] != y.sizes[axis]) y.sizes[axis] = kUnknown;
  }
  return y;
}

Attribute subgraph(Block& block) { return std::make_shared<const Body>(std::move(block.body)); }

bool is_counted(const Node& loop) { return loop.inputs[0].type().dtype != boolean; }

}  // namespace

struct Translator::Loop {
  Block block{};
  Terms next{};
  /// What each pass adds to each list.
  Terms items{};
};

std::vector<Node*> Translator::exits_of(const Node& owner) const {
  std::vector<Node*> exits;
  for (const Frame* frame : owner.get<Construct>().frames) {
    std::ranges::copy_if(frame->exits, std::back_inserter(exits),
                         [&](const Node* exit) { return needed_[exit->id]; });
  }
  return exits;
}

Term Translator::item(const Node& node) {
  const Term& list = values.at(node.inputs[0]);
  if (node.frame->kind == Frame::Kind::branch) return unpacked(b_, list, node.types[0]);
  Name index = passes_.at(node.frame);
  if (node.get<ItemInfo>().reversed) index = b_.op("Sub", {b_.constant(std::int64_t{-1}), index});
  Term row = list.without(0);
  row.name = b_.op("Gather", {b_.as_is(list), index}, {{"axis", list.position(0)}});
  return unpacked(b_, row, node.types[0]);
}

// ONNX tests at the end of a pass, so the test is written before the loop and there; and once more
// at the start, in case the body uses its values.
Translator::Loop Translator::loop_body(const Node& owner, const std::vector<Node*>& carried,
                                       const Terms& initial) {
  const Frame& frame = *owner.get<Construct>().frames[0];
  const std::int64_t outer = b_.last_symbol();
  Loop made;
  const ScopeGuard inside = b_.enter(made.block);
  const Term pass = b_.term(passes_[&frame] = b_.fresh(), i64, {});
  Term goes_on = b_.term(b_.fresh(), boolean, {});
  made.block.body.inputs = {declared(pass), declared(goes_on)};
  for (std::size_t i = 0; i < carried.size(); ++i) {
    const Term& x = initial[i];
    made.block.body.inputs.push_back(
        declared(values[{carried[i]}] = b_.term(b_.fresh(), x.dtype, x.sizes, x.layout)));
  }
  const bool repeated = std::exchange(shared_.repeats, true);
  translate(frame, 0, frame.body_start);
  shared_.repeats = repeated;
  translate(frame, frame.body_start, frame.nodes.size());

  // The symbols from inside that a variable which keeps its shape shows to equal outer sizes.
  std::map<std::int64_t, std::int64_t> kept;
  for (std::size_t i = 0; i < carried.size(); ++i) {
    const Term& next = made.next.emplace_back(values.at(carried[i]->inputs[1]));
    for (int axis = 0; axis < next.rank(); ++axis) {
      if (next.sizes[axis] < outer && initial[i].sizes[axis] != kUnknown)
        kept[next.sizes[axis]] = initial[i].sizes[axis];
    }
  }
  for (const Node* exit : exits_of(owner)) {
    if (exit->role != Role::collect) continue;
    Term& x = made.items.emplace_back(packed(b_, values.at(exit->inputs[1])));
    for (std::int64_t& size : x.sizes) size = kept.contains(size) ? kept.at(size) : size;
  }
  if (!is_counted(owner)) {
    for (std::size_t i = 0; i < carried.size(); ++i) values[{carried[i]}] = made.next[i];
    translate(frame, 0, frame.body_start);
    goes_on = values.at(owner.inputs[0]);
  }
  give(b_, made.block, goes_on, {});
  for (std::size_t i = 0; i < carried.size(); ++i)
    give(b_, made.block, made.next[i], initial[i].layout);
  for (const Term& x : made.items) give(b_, made.block, x, x.layout);
  give(b_, made.block, pass, {});  // a list that tells how many there were
  return made;
}

void Translator::loop(Node& owner) {
  const Frame& frame = *owner.get<Construct>().frames[0];
  std::vector<Node*> carried;
  Terms initial;
  for (Node* node : frame.nodes) {
    if (node->role != Role::carried || !needed_[node->id]) continue;
    carried.push_back(node);
    Term& x = initial.emplace_back(values[{node}] = values.at(node->inputs[0]));
    const Shape& shape = node->types[0].shape;
    if (node->get<CarriedInfo>().changes_shape) x.sizes.assign(shape.begin(), shape.end());
  }
  translate(frame, 0, frame.body_start);
  const Term condition = values.at(owner.inputs[0]);
  std::int64_t count = is_counted(owner) ? b_.size_from(condition) : kUnknown;
  Names inputs{"", ""};
  inputs[is_counted(owner) ? 0 : 1] = b_.plain(condition);

  const std::int64_t outer = b_.last_symbol();
  const std::set<Name> spent = shared_.spent_keys;
  Loop made = loop_body(owner, carried, initial);
  if (frame.depth <= kDeepestRewritten &&
      !std::ranges::equal(initial, made.next, {}, &Term::layout, &Term::layout)) {
    for (std::size_t i = 0; i < carried.size(); ++i) initial[i].layout = made.next[i].layout;
    shared_.spent_keys = spent;
    made = loop_body(owner, carried, initial);
  }
  b_.scope = *owner.scope;
  for (std::size_t i = 0; i < carried.size(); ++i)
    inputs.push_back(b_.in(values.at(carried[i]->inputs[0]), initial[i].layout));
  const Names outputs = b_.emit("Loop", inputs, carried.size() + made.items.size() + 1,
                                {{"body", subgraph(made.block)}});
  count = b_.term(outputs.back(), i64, {count}).sizes[0];
  values[{&owner}] = count >= 0 ? constant_term(count) : b_.term(b_.scalar(count), i64, {});

  std::size_t lists = 0;
  for (Node* exit : exits_of(owner)) {
    if (exit->role == Role::last) {
      const auto i = std::ranges::find(carried, exit->inputs[1].node) - carried.begin();
      values[{exit}] = b_.term(outputs[i], initial[i].dtype, initial[i].sizes, initial[i].layout);
      continue;
    }
    Term item = made.items[lists];
    item.name = outputs[carried.size() + lists++];
    item.sizes = seen_outside(item.sizes, outer);
    values[{exit}] = stacked(b_, item, count, *exit);
  }
}

void Translator::inline_branch(const Node& owner, std::size_t side) {
  const std::vector<Frame*>& frames = owner.get<Construct>().frames;
  shared_.can_run.emplace(frames[1 - side], false);
  shared_.can_run[frames[side]] = true;
  translate(*frames[side]);
  for (Node* exit : exits_of(owner)) {
    const Port port = leaving_value(*exit, frames[side], side);
    if (port.node == nullptr) {
      values[{exit}] = refused(*exit, "it comes from a branch that is never taken")[0];
    } else {
      values[{exit}] = exit->role == Role::merge ? values.at(port) : packed(b_, values.at(port));
    }
  }
}

void Translator::branch(const Node& owner) {
  const std::vector<Frame*>& frames = owner.get<Construct>().frames;
  const Term predicate = values.at(owner.inputs[0]);
  if (frames[0]->always_taken) return inline_branch(owner, 0);
  if (predicate.tensor && predicate.variable.empty())
    return inline_branch(owner, predicate.tensor->item<bool>() ? 0 : 1);

  const std::int64_t outer = b_.last_symbol();
  const std::vector<Node*> exits = exits_of(owner);
  std::array<Block, 2> blocks;
  // Each exit's value on each side. A side that does not save one gives zeros in its place.
  std::vector<std::array<std::optional<Term>, 2>> given(exits.size());
  for (const std::size_t side : {0, 1}) {
    const ScopeGuard inside = b_.enter(blocks.at(side));
    shared_.can_run[frames[side]] = true;
    translate(*frames[side]);
    for (std::size_t i = 0; i < exits.size(); ++i) {
      const Port port = leaving_value(*exits[i], frames[side], side);
      if (port.node != nullptr) given[i].at(side) = packed(b_, values.at(port));
    }
  }
  b_.scope = *owner.scope;
  Terms results;
  for (const auto& [yes, no] : given) {
    const Term& y = results.emplace_back(merged(yes, no, outer));
    Ints empty = y.sizes;
    std::ranges::replace(empty, kUnknown, 0);
    for (std::size_t side = 0; const std::optional<Term>& x : {yes, no}) {
      Block& block = blocks.at(side++);
      const ScopeGuard inside = b_.enter(block);
      give(b_, block, x ? *x : b_.term(b_.full(empty, 0, y.dtype), y.dtype, empty), y.layout);
    }
  }
  const Names outputs =
      b_.emit("If", {b_.plain(predicate)}, exits.size(),
              {{"then_branch", subgraph(blocks[0])}, {"else_branch", subgraph(blocks[1])}});
  for (std::size_t i = 0; i < exits.size(); ++i) {
    const Term& y = results[i];
    values[{exits[i]}] =
        unpacked(b_, b_.term(outputs[i], y.dtype, y.sizes, y.layout), exits[i]->types[0]);
  }
}

}  // namespace freshet::internal::onnx::exporting
