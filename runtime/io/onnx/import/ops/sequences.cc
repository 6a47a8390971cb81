// Splits, and sequences. A sequence exists only while the model is imported.
#include <algorithm>

#include "runtime/io/onnx/import/importer.h"

namespace freshet::internal::onnx {
namespace {

using C = const Call&;

Terms parts(const Term& x, std::int64_t axis, const Sizes& sizes) {
  Terms all;
  const int place = x.place(axis);
  if (std::ranges::none_of(sizes, [](const Size& size) { return size.value.defined(); })) {
    Ints numbers;
    for (const Size& size : sizes) numbers.push_back(size.number);
    for (const Value& part : split(x.stored, numbers, place)) all.push_back(x.with(part));
    return all;
  }
  Value start = x.stored.graph().constant(std::int64_t{0});
  for (const Size& size : sizes) {
    all.push_back(x.with(slice_at(x.stored, place, start, size)));
    start += size_value(start.graph(), size, "Split");
  }
  return all;
}

/// Parts of the size `most`, and a last one of what is left.
Sizes chunks(C c, const Value& size, const Value& most, std::int64_t count) {
  constexpr std::int64_t kMostParts = 4096;
  require(count > 0 && count <= kMostParts, "it cannot make {} parts", count);
  Sizes sizes;
  for (std::int64_t i = 0; i < count; ++i)
    sizes.push_back(c.size(clip(size - (most * i), 0, most)));
  return sizes;
}

Terms split_up(C c) {
  const std::int64_t axis = c.integer("axis", 0);
  if (c.has(1) || c.find<Ints>("split") != nullptr) return parts(c[0], axis, c.sizes(1, "split"));
  const auto count = std::ssize(c.operation.outputs);
  const Value size = dim(c[0].stored, c[0].place(axis), i64);
  return parts(c[0], axis, chunks(c, size, (size + (count - 1)) / count, count));
}

const Sequence& sequence_in(C c) {
  require(c.has(0) && c.inputs[0].sequence, "it takes a sequence");
  return *c.inputs[0].sequence;
}

Terms split_to_sequence(C c) {
  const std::int64_t axis = c.integer("axis", 0);
  if (c.has(1) && c[1].rank() > 0) return Term(Sequence{.items = parts(c[0], axis, c.sizes(1))});
  const int place = c[0].place(axis);
  const Value size = dim(c[0].stored, place, i64);
  const Value most = c.has(1) ? cast(c.plain(1), i64) : ones_like(size);
  const bool are_single = is_number(c.size(most), 1);
  // PyTorch unbinds with a size of 1, and relies on runtimes to drop the axis all the same.
  const bool drops = are_single && !c.flag("keepdims", true);
  const Size count = c.size((size + most - 1) / most);
  if (count.value.defined()) {
    require(are_single, "the number of its parts must be known");
    const Value stacked = move_axis(c.plain(0), c[0].axis(axis), 0);
    return Term(Sequence{.stacked = drops ? stacked : expand_dims(stacked, c[0].axis(axis) + 1)});
  }
  Terms all = parts(c[0], axis, chunks(c, size, most, count.number));
  for (Term& part : all) {
    if (drops) part = part.without(squeeze(part.stored, place), {place});
  }
  return Term(Sequence{.items = all});
}

/// The position in input `input`, among `count`.
std::int64_t position(C c, std::size_t input, std::int64_t count) {
  require(sequence_in(c).is_listed(), "it needs to know the length of its sequence");
  const Ints given = c.numbers(input).value_or(Ints());
  const auto length = std::ssize(sequence_in(c).items);
  require(given.size() == 1 && given[0] >= -length && given[0] < count,
          "its position is outside the {} items", length);
  return given[0] < 0 ? given[0] + length : given[0];
}

Terms item_at(C c) {
  const Sequence& all = sequence_in(c);
  if (all.is_listed() && c.known(1)) return all.items[position(c, 1, std::ssize(all.items))];
  const Value stacked = all.whole();
  return gather(stacked, from_end(reshape(c.plain(1), {}), dim(stacked, 0, i64)));
}

Terms inserted(C c) {
  Sequence all = sequence_in(c);
  const auto length = std::ssize(all.items);
  all.items.insert(all.items.begin() + (c.has(2) ? position(c, 2, length + 1) : length), c[1]);
  return Term(all);
}

Terms length_of(C c) {
  const Sequence& all = sequence_in(c);
  return all.is_listed() ? c.graph().constant(std::int64_t{std::ssize(all.items)})
                         : dim(all.whole(), 0, i64);
}

Terms joined(C c) {
  const Sequence& all = sequence_in(c);
  if (all.is_listed() && !c.flag("new_axis")) {
    Values values;
    for (const Term& item : all.items) values.push_back(item.plain());
    require(!values.empty(), "its sequence is empty");
    return concat(values, all.items[0].axis(c.integer("axis")));
  }
  const Value stacked = all.whole();
  const std::int64_t given = c.integer("axis");
  if (c.flag("new_axis")) return move_axis(stacked, 0, Term(stacked).axis(given));
  const int axis = Term(stacked).axis(given < 0 ? given : given + 1) - 1;
  require(axis >= 0, "its items have no axis {}", given);
  const Value moved = move_axis(stacked, 0, axis);
  Sizes sizes = dims(moved);
  sizes.erase(sizes.begin() + axis);
  sizes[axis] = count_along(moved, {axis, axis + 1}, i64);
  return reshape(moved, sizes);
}

constexpr std::array kOps = std::to_array<Translator>({
    {"ConcatFromSequence", "axis new_axis", joined},
    {"SequenceAt", "", item_at},
    {"SequenceConstruct", "", [](C c) -> Terms { return Term(Sequence{.items = c.all()}); }},
    {"SequenceEmpty", "dtype", [](C /*call*/) -> Terms { return Term(Sequence()); }},
    {"SequenceInsert", "", inserted},
    {"SequenceLength", "", length_of},
    {"Split", "axis num_outputs split", split_up},
    {"SplitToSequence", "axis keepdims", split_to_sequence},
});

}  // namespace

Value Sequence::whole() const {
  require(loop_variable == nullptr, "a loop's body can only append to a sequence that it carries");
  Values values;
  if (stacked.defined()) values.push_back(stacked);
  for (const Term& item : items) values.push_back(expand_dims(item.plain(), 0));
  require(!values.empty(), "its sequence is empty");
  return concat(values, 0);
}

Translators sequence_ops() { return kOps; }

}  // namespace freshet::internal::onnx
