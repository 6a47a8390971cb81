// Datasets. An iterator's state is shared by its copies, and is not asked again after its end.
#include <freshet/data.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/hash.h"
#include "core/message.h"
#include "core/shapes.h"
#include "core/storage.h"
#include "runtime/cpu/thread_pool.h"

namespace freshet::data {

using namespace internal;

namespace {

using Next = std::optional<Element>;
using Count = std::optional<std::int64_t>;

/// Gives `function()`, which may run the caller's code.
template <class F>
auto guarded(const F& function) try {
  return function();
} catch (const Error&) {
  throw;
} catch (const std::bad_alloc&) {
  fail("a dataset ran out of memory");
} catch (const std::exception& error) {
  fail("a dataset's function failed: {}", error.what());
} catch (...) {
  fail("a dataset's function threw something that is not a std::exception");
}

/// `next`, with one state for all copies. Its first end or error is repeated from then on, since
/// going on after an error would silently lose the elements that were on their way.
template <class F>
Iterator shared(F next) {
  struct State {
    std::optional<F> next;
    std::exception_ptr error{};
  };
  return [state = std::make_shared<State>(State{std::move(next)})]() -> Next {
    if (state->error) std::rethrow_exception(state->error);
    try {
      Next element = guarded([&] { return state->next ? (*state->next)() : Next(); });
      if (!element) state->next.reset();
      return element;
    } catch (const Error&) {
      state->error = std::current_exception();
      throw;
    }
  };
}

Element stacked(const std::vector<Element>& rows) {
  Element batch;
  for (const Tensor& first : rows.front()) {
    Shape shape{std::ssize(rows)};
    shape.append(first.shape());
    batch.push_back(uninitialized(first.dtype(), shape));
  }
  for (std::size_t i = 0; i < rows.size(); ++i) {
    require(rows[i].size() == batch.size(), "cannot batch elements of {} and {} tensors",
            batch.size(), rows[i].size());
    for (std::size_t k = 0; k < batch.size(); ++k) {
      const Type first{rows[0][k].dtype(), rows[0][k].shape()};
      const Type type{rows[i][k].dtype(), rows[i][k].shape()};
      require(type == first, "cannot batch column {}: one element has {} and another {}{}", k,
              first, type,
              first.dtype == type.dtype ? "; padded_batch evens out the first axis" : "");
      std::ranges::copy(rows[i][k].bytes(),
                        raw<std::byte>(batch[k]) + (i * rows[i][k].bytes().size()));
    }
  }
  return batch;
}

/// Lengthens each tensor to the longest first axis in its column.
void pad_rows(std::vector<Element>& rows, double padding) {
  std::map<std::size_t, std::int64_t> longest;
  for (const Element& row : rows) {
    for (std::size_t k = 0; k < row.size(); ++k) {
      if (row[k].shape().rank() > 0) longest[k] = std::max(longest[k], row[k].shape()[0]);
    }
  }
  for (Element& row : rows) {
    for (std::size_t k = 0; k < row.size(); ++k) {
      const Tensor& old = row[k];
      if (old.shape().rank() == 0 || old.shape()[0] == longest[k]) continue;
      const Tensor filler = converted_if_exact(padding, old.dtype());
      require(filler.dtype() == old.dtype(), "cannot pad column {}, of {}, with {}", k, old.dtype(),
              padding);
      Tensor padded = filled(filler, old.shape().with(0, longest[k]));
      std::ranges::copy(old.bytes(), raw<std::byte>(padded));
      row[k] = std::move(padded);
    }
  }
}

class Prefetcher {
 public:
  explicit Prefetcher(Iterator source) : source_(std::move(source)) { start(); }

  Next next() {
    pool_.run_and_wait([] {});  // if no thread was free, waiting does the work here
    if (error_) std::rethrow_exception(error_);
    Next element = std::exchange(ready_, {});
    if (element) start();
    return element;
  }

 private:
  void start() {
    pool_.spawn([this] {
      try {
        ready_ = source_();
      } catch (...) {
        error_ = std::current_exception();
      }
    });
  }

  Iterator source_;
  Next ready_;
  std::exception_ptr error_;
  ThreadPool pool_{std::min(2, hardware_threads())};  // last, so that it waits for its task first
};

}  // namespace

Next Iterator::operator()() const {
  require(next_ != nullptr, "this Iterator is empty or has been moved from");
  return next_();
}

Dataset::Dataset(Count size, Start start) : start_(std::move(start)), size_(size) {
  require(size.value_or(0) >= 0, "a dataset cannot have {} elements", size.value_or(0));
}

Dataset::Dataset(std::function<Iterator(std::uint64_t)> start, Count size)
    : Dataset(size, [start](std::uint64_t pass, std::int64_t first) {
        Iterator next = shared(start(pass));
        while (first > 0 && next()) --first;
        return next;
      }) {
  require(start != nullptr, "a dataset needs a function that starts a pass");
}

Iterator Dataset::iterate(std::uint64_t pass, std::int64_t first) const {
  require(first >= 0, "a pass cannot begin at element {}", first);
  require(start_ != nullptr, "this Dataset has been moved from");
  return guarded([&] { return start_(pass, first); });
}

Dataset Dataset::from_tensors(std::vector<Tensor> columns) {
  require(!columns.empty(), "a dataset needs at least one tensor to take rows from");
  for (const Tensor& column : columns) {
    require(column.shape().rank() > 0 && column.shape()[0] == columns[0].shape()[0],
            "cannot take rows of {} and {} together: their numbers of rows differ",
            columns[0].shape(), column.shape());
  }
  const auto row = [columns](std::int64_t i) {
    Element element;
    for (const Tensor& column : columns) {
      const Shape shape = column.shape().axes(1, column.shape().rank());
      element.push_back(view(column, shape, i * shape.elements()));
    }
    return element;
  };
  return generate(row, columns[0].shape()[0]);
}

Dataset Dataset::generate(std::function<Element(std::int64_t)> make, Count size) {
  require(make != nullptr, "a dataset needs a function that makes its elements");
  return {size, [make, size](std::uint64_t, std::int64_t first) {
            return shared([make, size, i = first]() mutable {
              return size && i >= *size ? Next() : make(i++);
            });
          }};
}

Dataset Dataset::map(std::function<Element(Element)> function) const {
  require(function != nullptr, "map needs a function");
  return map_with_key(
      [function](Element element, std::uint64_t) { return function(std::move(element)); });
}

Dataset Dataset::map_with_key(std::function<Element(Element, std::uint64_t)> function) const {
  require(function != nullptr, "map needs a function");
  return {size_, [*this, function](std::uint64_t pass, std::int64_t first) {
            return shared([next = iterate(pass, first), function, pass, i = first]() mutable {
              Next element = next();
              return element ? Next(function(std::move(*element), mix(pass, i++))) : Next();
            });
          }};
}

Dataset Dataset::shuffle(std::uint64_t seed, Count buffer) const {
  require(buffer || size_, "a dataset of unknown size needs a buffer size to be shuffled");
  require(buffer.value_or(1) > 0, "cannot shuffle with a buffer of {}", buffer.value_or(1));
  const std::int64_t capacity = buffer ? *buffer : *size_;
  // The standard library's distributions differ between implementations; this order does not.
  return Dataset(
      [*this, seed, capacity](std::uint64_t pass) {
        return shared([next = iterate(pass), key = mix(seed, pass), capacity,
                       held = std::vector<Element>(), drawn = std::uint64_t{0}]() mutable {
          for (Next element; std::ssize(held) < capacity && (element = next());)
            held.push_back(std::move(*element));
          if (held.empty()) return Next();
          std::swap(held[mix(key, drawn++) % held.size()], held.back());
          Next element = std::move(held.back());
          held.pop_back();
          return element;
        });
      },
      size_);
}

Dataset Dataset::repeat(Count times) const {
  require(times.value_or(0) >= 0, "cannot repeat a dataset {} times", times.value_or(0));
  std::int64_t total = 0;
  const bool known = size_ && times && !__builtin_mul_overflow(*size_, *times, &total);
  return Dataset(
      [*this, times](std::uint64_t pass) {
        return shared([*this, times, pass, next = Iterator(), round = std::int64_t{0}]() mutable {
          if (Next element = next ? next() : Next()) return element;
          if (round == times) return Next();
          next = iterate(mix(pass, round++));
          return next();  // an empty pass ends it, or it would never return
        });
      },
      known ? Count(total) : std::nullopt);
}

Dataset Dataset::batch(std::int64_t size, bool drop_remainder) const {
  return batches(size, drop_remainder, {});
}

Dataset Dataset::padded_batch(std::int64_t size, double padding) const {
  return batches(size, false, padding);
}

Dataset Dataset::batches(std::int64_t size, bool drop_remainder,
                         std::optional<double> padding) const {
  require(size > 0, "a batch must have at least one row, not {}", size);
  const auto count = [&] { return drop_remainder ? *size_ / size : ceil_div(*size_, size); };
  return Dataset(
      [*this, size, drop_remainder, padding](std::uint64_t pass) {
        return shared([next = iterate(pass), size, drop_remainder, padding] {
          std::vector<Element> rows;
          for (Next row; std::ssize(rows) < size && (row = next());)
            rows.push_back(std::move(*row));
          if (padding) pad_rows(rows, *padding);
          return std::ssize(rows) < (drop_remainder ? size : 1) ? Next() : stacked(rows);
        });
      },
      size_ ? Count(count()) : std::nullopt);
}

Dataset Dataset::prefetch() const {
  return {size_, [*this](std::uint64_t pass, std::int64_t first) {
            return shared([ahead = std::make_shared<Prefetcher>(iterate(pass, first))] {
              return ahead->next();
            });
          }};
}

Dataset Dataset::take(std::int64_t count) const {
  require(count >= 0, "cannot take {} elements", count);
  return Dataset(
      [*this, count](std::uint64_t pass) {
        return shared([next = iterate(pass), left = count]() mutable {
          return left-- > 0 ? next() : Next();
        });
      },
      size_ ? Count(std::min(*size_, count)) : std::nullopt);
}

Dataset Dataset::skip(std::int64_t count) const {
  require(count >= 0, "cannot skip {} elements", count);
  return Dataset(
      [*this, count](std::uint64_t pass) {
        return shared([next = iterate(pass), left = count]() mutable {
          Next element = next();
          for (; left > 0 && element; --left) element = next();
          return element;
        });
      },
      size_ ? Count(std::max<std::int64_t>(*size_ - count, 0)) : std::nullopt);
}

Dataset Dataset::shard(std::int64_t count, std::int64_t index) const {
  require(index >= 0 && index < count, "there is no shard {} of {}", index, count);
  const Dataset rest = skip(index);
  return Dataset(
      [rest, count](std::uint64_t pass) {
        return shared([next = rest.iterate(pass), count, others = std::int64_t{0}]() mutable {
          Next element = next();
          for (std::int64_t i = std::exchange(others, count - 1); i > 0 && element; --i)
            element = next();
          return element;
        });
      },
      size_ ? Count(ceil_div(*rest.size_, count)) : std::nullopt);
}

std::pair<Dataset, Dataset> Dataset::split(double fraction) const {
  require(size_.has_value(), "a dataset of unknown size cannot be split; use take and skip");
  require(fraction > 0 && fraction < 1, "the fraction to hold out must be between 0 and 1, not {}",
          fraction);
  const std::int64_t held_out = std::llround(fraction * static_cast<double>(*size_));
  require(held_out > 0 && held_out < *size_, "holding out {} of {} elements leaves one part empty",
          fraction, *size_);
  const Dataset fixed([*this](std::uint64_t) { return iterate(0); }, size_);
  return {fixed.take(*size_ - held_out), fixed.skip(*size_ - held_out)};
}

}  // namespace freshet::data
