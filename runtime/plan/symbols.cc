// Symbolic sizes.
#include "runtime/plan/symbols.h"

#include <algorithm>

#include "core/build/inference.h"

namespace freshet::internal {
namespace {

/// Threads, and what to compute twice, are chosen by cost, which changes no result. Those choices
/// are kept while every array stays within this factor of its first size, or is small.
constexpr std::int64_t kMostGrowth = 4;
constexpr std::int64_t kSmall = 16 << 10;

SymbolSet bit(std::size_t index) { return SymbolSet{1} << std::min<std::size_t>(index, 63); }

template <class Shaped, class ShapeOf>
SizeList sizes_in(const std::vector<Shaped>& all, const ShapeOf& shape_of) {
  SizeList sizes;
  for (const Shaped& each : all) {
    const Shape& shape = std::invoke(shape_of, each);
    sizes.insert(sizes.end(), shape.begin(), shape.end());
    sizes.push_back(Shape::kUnknown);  // which keeps the ranks apart
  }
  return sizes;
}

std::string key_of(const Primitive& primitive, const Signature& s, bool is_derived,
                   SizeList more = {}) {
  const SizeList sizes = sizes_in(s.inputs, &Type::shape);
  more.insert(more.end(), sizes.begin(), sizes.end());
  more.push_back(reinterpret_cast<std::intptr_t>(&primitive));
  const std::string text = s.attributes.text();
  if (is_derived || !s.attributes.is_data())
    more.push_back(reinterpret_cast<std::intptr_t>(s.attributes.identity()));
  for (const Type& type : s.inputs)
    more.push_back((16 * type.list_depth) + static_cast<int>(type.dtype));
  return std::string(reinterpret_cast<const char*>(more.data()), more.size() * sizeof(more[0])) +
         text;
}

/// The axis as a negative number, which is no size, and then the sizes.
void append(SizeList& sizes, const Shardings& shardings) {
  for (const Sharding& s : shardings)
    sizes.insert(sizes.end(), {-10 - s.axis, s.outer, s.batch, s.inner, s.size()});
}

}  // namespace

std::int64_t Binding::operator()(std::int64_t size) const {
  const auto found = symbols_->indices_.find(size);
  if (found != symbols_->indices_.end()) {
    used_ |= bit(found->second);
    return sizes_[found->second];
  }
  if (recording_ != nullptr) recording_->fixed_.insert(size);
  return size;
}

Shape Binding::operator()(const Shape& shape) const {
  Shape bound;
  for (const std::int64_t size : shape) bound.push_back((*this)(size));
  return bound;
}

Types Binding::operator()(Types types) const {
  for (Type& type : types) type.shape = (*this)(type.shape);
  return types;
}

const Attributes& Binding::operator()(const Attributes& attributes) const {
  const auto found = symbols_->attribute_indices_.find(attributes.identity());
  if (found == symbols_->attribute_indices_.end()) return attributes;
  used_ |= found->second.second;
  return attributes_[found->second.first];
}

Symbols::Symbols() : first_(*this) { first_.recording_ = this; }

void Symbols::fix(std::span<const std::int64_t> sizes) {
  fixed_.insert(sizes.begin(), sizes.end());
}

void Symbols::fix(SymbolSet symbols) {
  for (std::size_t i = 0; i < first_.sizes_.size(); ++i) {
    if ((symbols & bit(i)) != 0) fixed_.insert(first_.sizes_[i]);
  }
}

/// Gives those that were symbols already.
SymbolSet Symbols::add(const SizeList& sizes) {
  SymbolSet known = 0;
  for (const std::int64_t size : sizes) {
    if (const auto found = indices_.find(size); found != indices_.end()) {
      known |= bit(found->second);
    } else if (size > 0 && !fixed_.contains(size)) {
      indices_[size] = first_.sizes_.size();
      first_.sizes_.push_back(size);
    }
  }
  return known;
}

void Symbols::feed(const std::vector<Shape>& shapes) {
  add(fed_ = sizes_in(shapes, std::identity()));
}

SizeList Symbols::derive(std::function<SizeList(const Binding&)> compute,
                         const std::function<std::string()>& key) {
  SizeList sizes;
  const SymbolSet used = used_by([&](const Binding& b) { sizes = compute(b); });
  if (used == 0) {
    fix(sizes);
  } else if (!key || keys_.insert(key()).second) {
    const std::size_t next = first_.sizes_.size();
    steps_.push_back(
        {used | add(sizes), [this, compute = std::move(compute), sizes, next](Binding& b) {
           return match(b, sizes, compute(b), next);
         }});
  }
  return sizes;
}

Attributes Symbols::derive_attributes(std::function<Attributes(const Binding&)> compute) {
  Attributes attributes;
  const SymbolSet used = used_by([&](const Binding& b) { attributes = compute(b); });
  if (used == 0) return attributes;
  const std::size_t index = first_.attributes_.size();
  first_.attributes_.push_back(attributes);
  attribute_indices_[attributes.identity()] = {index, used};
  steps_.push_back({used, [compute = std::move(compute), index](Binding& b) {
                      return (b.attributes_[index] = compute(b)).has_value();
                    }});
  return attributes;
}

std::optional<Types> Symbols::infer(const Node& node, const Signature& signature) {
  const SymbolSet used = used_by([&](const Binding& b) {
    b(signature.attributes);
    for (const Type& type : signature.inputs) std::ranges::for_each(type.shape, std::cref(b));
  });
  Types types;
  try {
    types = internal::infer(node, signature);
  } catch (const std::bad_alloc&) {
    throw;  // it may pass, and must not shape a plan that is kept
  } catch (...) {
    fix(used);
    return {};
  }
  const Primitive* primitive = node.primitive;
  if (used == 0) {
    for (const Type& type : types) fix(type.shape);
  } else if (keys_.insert(key_of(*primitive, signature, is_derived(signature.attributes))).second) {
    derive([primitive, policy = node.marks.policy, attributes = signature.attributes,
            inputs = signature.inputs](const Binding& b) {
      return sizes_in(internal::infer(*primitive, {b(attributes), b(inputs)}, policy),
                      &Type::shape);
    });
    for (const Type& type : types) {
      if (type.shape.known() && keys_.insert("shape " + to_string(type.shape)).second)
        shapes_.push_back(type.shape);
    }
  }
  return types;
}

std::optional<OpSharding> Symbols::shard(const Primitive& primitive, const Splits& splits) {
  const auto ask = [&primitive, attributes = splits.attributes, inputs = splits.inputs,
                    outputs = splits.outputs, shardings = splits.shardings,
                    kept = splits.kept](const Binding& b) {
    Splits s{{b(attributes)}};
    std::tie(s.inputs, s.outputs, s.shardings, s.kept) =
        std::tuple(b(inputs), b(outputs), shardings, kept);
    for (Sharding& each : s.shardings)
      each = {each.axis, b(each.outer), b(each.batch), b(each.inner)};
    return primitive.split(s);
  };
  std::optional<OpSharding> chosen;
  const SymbolSet used = used_by([&](const Binding& b) { chosen = ask(b); });
  SizeList given{-1 - static_cast<std::int64_t>(splits.kept)};
  append(given, splits.shardings);
  derive(
      [ask](const Binding& b) {
        SizeList sizes;
        if (const std::optional<OpSharding> answer = ask(b)) {
          append(sizes, answer->inputs);
          append(sizes, answer->outputs);
          sizes.push_back(answer->attributes ? 1 : 0);
        }
        return sizes;
      },
      [&] { return key_of(primitive, splits, is_derived(splits.attributes), given); });
  if (used == 0 || !chosen || !chosen->attributes) return chosen;
  chosen->attributes = [this, ask](Shard shard) {
    return derive_attributes([ask, shard](const Binding& b) {
      return ask(b)->attributes({b(shard.first), b(shard.count)});
    });
  };
  return chosen;
}

SizeList Symbols::names() const {
  SizeList sizes = first_.sizes_;
  std::ranges::replace_if(sizes, [&](std::int64_t size) { return fixed_.contains(size); }, -2);
  return sizes;
}

bool Symbols::match(Binding& binding, const SizeList& planned, const SizeList& actual,
                    std::size_t next) const {
  return std::ranges::equal(planned, actual, [&](std::int64_t before, std::int64_t now) {
    if (next == first_.sizes_.size() || first_.sizes_[next] != before)
      return binding(before) == now;
    if (now != before) binding.changed_ |= bit(next);
    binding.sizes_[next++] = now;
    return now == before || (now > 0 && !fixed_.contains(now) && !fixed_.contains(before));
  });
}

bool Symbols::suits(const Binding& binding) const {
  SizeList sizes = binding.sizes_;
  std::ranges::sort(sizes);
  const auto is_near = [&](const Shape& shape) {
    const std::int64_t before = std::max(shape.elements(), kSmall);
    const std::int64_t now = std::max(binding(shape).elements(), kSmall);
    return std::max(before, now) <= kMostGrowth * std::min(before, now);
  };
  return std::ranges::adjacent_find(sizes) == sizes.end() && std::ranges::all_of(shapes_, is_near);
}

std::optional<Binding> Symbols::bind(const std::vector<Tensor>& feeds) const try {
  Binding binding(*this);
  std::tie(binding.sizes_, binding.attributes_) = std::tie(first_.sizes_, first_.attributes_);
  const auto holds = [&](const Step& step) {
    return !binding.changes(step.inputs) || step.repeat(binding);
  };
  if (!match(binding, fed_, sizes_in(feeds, &Tensor::shape), 0) ||
      !std::ranges::all_of(steps_, holds) || !suits(binding))
    return {};
  return binding;
} catch (const std::bad_alloc&) {
  throw;
} catch (...) {
  return {};  // a plan of their own will say what is wrong with these sizes
}

}  // namespace freshet::internal
