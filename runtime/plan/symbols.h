// Symbolic sizes, which let one plan serve many shapes.
//
// A plan is made for the sizes that are fed first. Each size that follows from those, and is not
// among the graph's own, is a *symbol*, named by the number that it has then. So types hold plain
// numbers, and comparing two compares symbols. Whatever else planning does with a size goes
// through `Symbols`, which keeps the computation. Binding other feeds repeats those computations.
// It succeeds if every decision comes out the same and different sizes stay different, so a plan
// that it accepts is the one that planning for those feeds would have made.
#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "core/ir/ir.h"

namespace freshet::internal {

class Symbols;
/// A bit for each symbol. All from the 64th on share the last.
using SymbolSet = std::uint64_t;
using SizeList = std::vector<std::int64_t>;

/// Values for the symbols. Given something of the plan, it gives what that is with these values.
class Binding {
 public:
  std::int64_t operator()(std::int64_t size) const;
  Shape operator()(const Shape& shape) const;
  Types operator()(Types types) const;
  const Attributes& operator()(const Attributes& attributes) const;
  /// Whether any of those symbols has another value than the plan was made for.
  bool changes(SymbolSet symbols) const { return (symbols & changed_) != 0; }

 private:
  friend class Symbols;
  explicit Binding(const Symbols& symbols) : symbols_(&symbols) {}

  const Symbols* symbols_;
  SizeList sizes_;
  std::vector<Attributes> attributes_;
  SymbolSet changed_ = 0;
  /// While the plan is made: the symbols again, and those that a computation has looked at.
  Symbols* recording_ = nullptr;
  mutable SymbolSet used_ = 0;
};

/// The functions that it is given are kept, so they capture by value. They must take every size
/// through their Binding.
class Symbols {
 public:
  Symbols();
  Symbols(const Symbols&) = delete;
  Symbols& operator=(const Symbols&) = delete;
  Symbols(Symbols&&) = delete;
  Symbols& operator=(Symbols&&) = delete;
  ~Symbols() = default;

  /// The plan holds only for these very sizes.
  void fix(std::span<const std::int64_t> sizes);
  void fix(SymbolSet symbols);
  /// Makes symbols of the fed sizes that are not fixed.
  void feed(const std::vector<Shape>& shapes);

  /// The symbols that `function` looks at.
  template <class F>
  SymbolSet used_by(const F& function) {
    first_.used_ = 0;
    function(first_);
    return first_.used_;
  }
  /// A choice that the plan depends on.
  template <class F>
  auto decide(F choose) {
    decltype(choose(first_)) choice{};
    if (const SymbolSet used = used_by([&](const Binding& b) { choice = choose(b); }))
      steps_.push_back({used, [choose, choice](Binding& b) { return choose(b) == choice; }});
    return choice;
  }
  /// Sizes that follow from others. A `key` that was given before stands for the same function.
  SizeList derive(std::function<SizeList(const Binding&)> compute,
                  const std::function<std::string()>& key = {});
  template <class F>
  std::int64_t derive_one(F compute) {
    return derive([compute](const Binding& b) { return SizeList{compute(b)}; })[0];
  }
  /// Attributes, or a constant's tensor, that follow from sizes.
  Attributes derive_attributes(std::function<Attributes(const Binding&)> compute);
  bool is_derived(const Attributes& attributes) const {
    return attribute_indices_.contains(attributes.identity());
  }

  /// A kernel's output types for those inputs; none if they do not fit, so that it fails if it
  /// runs.
  std::optional<Types> infer(const Node& node, const Signature& signature);
  /// Asks a sharding rule. Its `attributes` take a Shard of derived sizes.
  std::optional<OpSharding> shard(const Primitive& primitive, const Splits& splits);

  /// By symbol: the size that it has now, or a negative number if it has been fixed.
  SizeList names() const;
  /// None unless the plan holds for those feeds. Several threads may call it, once the plan is
  /// made.
  std::optional<Binding> bind(const std::vector<Tensor>& feeds) const;

 private:
  friend class Binding;
  struct Step {
    SymbolSet inputs;
    std::function<bool(Binding&)> repeat;
  };

  SymbolSet add(const SizeList& sizes);
  /// Gives the symbols from `next` on their values, and checks the other sizes.
  bool match(Binding& binding, const SizeList& planned, const SizeList& actual,
             std::size_t next) const;
  bool suits(const Binding& binding) const;

  Binding first_;
  std::unordered_map<std::int64_t, std::size_t> indices_;
  std::unordered_set<std::int64_t> fixed_{0, 1};
  std::unordered_map<const void*, std::pair<std::size_t, SymbolSet>> attribute_indices_;
  std::unordered_set<std::string> keys_;
  SizeList fed_;
  std::vector<Step> steps_;
  /// Those of the outputs that follow from symbols.
  std::vector<Shape> shapes_;
};

}  // namespace freshet::internal
