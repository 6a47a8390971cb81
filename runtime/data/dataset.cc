// Datasets: the checks of their arguments, and the stages that their functions add.
#include <freshet/data.h>

#include <cmath>

#include "core/tensor/hash.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "runtime/data/source.h"

namespace freshet {

using namespace internal;

const SourcePtr& Source::of(const data::Dataset& dataset) {
  require(dataset.source_ != nullptr, "this Dataset has been moved from");
  return dataset.source_;
}

namespace data {
namespace {

void require_size(Count size) {
  require(size.value_or(0) >= 0, "a dataset cannot have {} elements", size.value_or(0));
}

/// The same elements in every pass, in a new order if they had one before.
Dataset part_of(const Dataset& dataset, std::int64_t first, std::int64_t step, Count most) {
  const SourcePtr& all = Source::of(dataset);
  if (all->repeats) return Source::dataset(selected(all, first, step, most));
  const SourcePtr part = selected(pinned(all), first, step, most);
  if (!all->shuffling) return Source::dataset(part);
  const auto [buffer, seed] = *all->shuffling;
  return Source::dataset(shuffled(part, seed, buffer, true));
}

}  // namespace

std::optional<Element> Iterator::operator()() const {
  require(next_ != nullptr, "this Iterator is empty or has been moved from");
  return next_();
}

Dataset::Dataset(std::function<Iterator(std::uint64_t)> start, Count size) {
  require(start != nullptr, "a dataset needs a function that starts a pass");
  require_size(size);
  source_ = streamed(std::move(start), size);
}

Iterator Dataset::iterate(std::uint64_t pass, std::int64_t first) const {
  require(first >= 0, "a pass cannot begin at element {}", first);
  const Source& source = *Source::of(*this);
  return [next = read(source, users_pass(pass), source.position_of(first))] {
    std::optional<Item> item = next();
    return item ? std::optional(std::move(item->element)) : std::nullopt;
  };
}

Count Dataset::size() const { return Source::of(*this)->size; }

Dataset Dataset::from_tensors(std::vector<Tensor> columns) {
  require(!columns.empty(), "a dataset needs at least one tensor to take rows from");
  for (const Tensor& column : columns) {
    require(column.shape().rank() > 0 && column.shape()[0] == columns[0].shape()[0],
            "cannot take rows of {} and {} together: their numbers of rows differ",
            columns[0].shape(), column.shape());
  }
  const auto row = [columns](std::int64_t i) {
    Element element;
    element.reserve(columns.size());
    for (const Tensor& column : columns) {
      const Shape shape = column.shape().axes(1, column.shape().rank());
      element.push_back(view(column, shape, i * shape.elements()));
    }
    return element;
  };
  return Dataset(indexed(row, columns[0].shape()[0], [columns] { return hash_of(columns); }));
}

Dataset Dataset::generate(std::function<Element(std::int64_t)> make, Count size) {
  require(make != nullptr, "a dataset needs a function that makes its elements");
  require_size(size);
  return Dataset(indexed(std::move(make), size));
}

Dataset Dataset::map(std::function<Element(Element)> function) const {
  require(function != nullptr, "map needs a function");
  const auto keyless = [function = std::move(function)](Element element, std::uint64_t) {
    return function(std::move(element));
  };
  return Dataset(mapped(Source::of(*this), keyless, false));
}

Dataset Dataset::map_with_key(std::function<Element(Element, std::uint64_t)> function) const {
  require(function != nullptr, "map needs a function");
  return Dataset(mapped(Source::of(*this), std::move(function), true));
}

Dataset Dataset::shuffle(std::uint64_t seed, Count buffer) const {
  require(buffer || size(), "a dataset of unknown size needs a buffer size to be shuffled");
  require(buffer.value_or(1) > 0, "cannot shuffle with a buffer of {}", buffer.value_or(1));
  return Dataset(
      shuffled(Source::of(*this), seed, buffer ? *buffer : std::max<std::int64_t>(*size(), 1)));
}

Dataset Dataset::repeat(Count times) const {
  require(times.value_or(0) >= 0, "cannot repeat a dataset {} times", times.value_or(0));
  return Dataset(repeated(Source::of(*this), times));
}

Dataset Dataset::batch(std::int64_t size, bool drop_remainder) const {
  require(size > 0, "a batch must have at least one row, not {}", size);
  return Dataset(batched(Source::of(*this), size, drop_remainder, {}));
}

Dataset Dataset::padded_batch(std::int64_t size, double padding) const {
  require(size > 0, "a batch must have at least one row, not {}", size);
  return Dataset(batched(Source::of(*this), size, false, padding));
}

Dataset Dataset::prefetch() const { return Dataset(prefetched(Source::of(*this))); }

Dataset Dataset::take(std::int64_t count) const {
  require(count >= 0, "cannot take {} elements", count);
  return part_of(*this, 0, 1, count);
}

Dataset Dataset::skip(std::int64_t count) const {
  require(count >= 0, "cannot skip {} elements", count);
  return part_of(*this, count, 1, {});
}

Dataset Dataset::shard(std::int64_t count, std::int64_t index) const {
  require(index >= 0 && index < count, "there is no shard {} of {}", index, count);
  return part_of(*this, index, count, {});
}

std::pair<Dataset, Dataset> Dataset::split(double fraction) const {
  require(!Source::of(*this)->repeats,
          "both parts of a repeated dataset would have the same examples; split it before repeat");
  require(size().has_value(), "a dataset of unknown size cannot be split; use take and skip");
  require(fraction > 0 && fraction < 1, "the fraction to hold out must be between 0 and 1, not {}",
          fraction);
  const std::int64_t all = *size();
  const std::int64_t held_out = std::llround(fraction * static_cast<double>(all));
  require(held_out > 0 && held_out < all, "holding out {} of {} elements leaves one part empty",
          fraction, all);
  const Dataset fixed(pinned(source_));
  return {fixed.take(all - held_out), fixed.skip(all - held_out)};
}

}  // namespace data
}  // namespace freshet
