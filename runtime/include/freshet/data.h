// Reading data, and serving it in datasets. Errors name the file and the cause.
#pragma once

#include <freshet/tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace freshet::internal {
struct Source;
}

namespace freshet::data {

/// An IDX file, as MNIST uses, gzipped or not. Its 8- and 16-bit signed integers become i32.
Tensor read_idx(const std::string& path);

/// A NumPy .npy file, gzipped or not. 8- and 16-bit integers other than u8 become i32, and u32 i64.
Tensor read_npy(const std::string& path);
/// bf16 is written as f32.
void write_npy(const std::string& path, const Tensor& tensor);

/// The characters of a text file, gzipped or not: UTF-8, or UTF-16 with a byte-order mark.
/// The mark is dropped, and every kind of line ending becomes "\n".
std::u32string read_text(const std::string& path);
std::u32string from_utf8(std::string_view text);
std::string to_utf8(std::u32string_view text);

/// One example or batch: a tensor for each column, such as an image and its label.
using Element = std::vector<Tensor>;

/// A function that gives the next element, or nothing at the end. Call it from one thread at a
/// time.
class Iterator {
 public:
  Iterator() = default;
  template <class F>
    requires(!std::is_same_v<F, Iterator> && std::is_invocable_r_v<std::optional<Element>, F&>)
  Iterator(F next) : next_(std::move(next)) {}

  std::optional<Element> operator()() const;
  explicit operator bool() const { return next_ != nullptr; }

 private:
  std::function<std::optional<Element>()> next_;
};

/// A recipe for a sequence of elements. It is a cheap value, and its functions give new ones.
class Dataset {
 public:
  /// `start(pass)` begins that pass. Give `size`, the elements in a pass, if you know it.
  explicit Dataset(std::function<Iterator(std::uint64_t pass)> start,
                   std::optional<std::int64_t> size = {});
  /// The rows of tensors that have equally many.
  static Dataset from_tensors(std::vector<Tensor> columns);
  /// `make(i)` for each index, up to `size` or without end. It is called only for the elements that
  /// are used, in the order in which they are.
  static Dataset generate(std::function<Element(std::int64_t)> make,
                          std::optional<std::int64_t> size = {});

  /// Begins a pass, at its element `first`. Shuffles depend on its number and their seeds alone.
  /// The elements before the first are not made, unless a function that starts a pass gives them.
  /// The iterator may outlive the dataset. What a recipe's function throws comes out as an Error,
  /// which ends the pass: later calls give it again.
  Iterator iterate(std::uint64_t pass = 0, std::int64_t first = 0) const;
  /// Nothing if it is endless or not known.
  std::optional<std::int64_t> size() const;

  Dataset map(std::function<Element(Element)> function) const;
  /// For random changes that can be repeated: `key` is another for each stage, element and pass.
  Dataset map_with_key(std::function<Element(Element, std::uint64_t key)> function) const;
  /// Draws each element from the next `buffer`; by default from all, whose number must be known.
  Dataset shuffle(std::uint64_t seed, std::optional<std::int64_t> buffer = {}) const;
  /// That many passes as one, or without end.
  Dataset repeat(std::optional<std::int64_t> times = {}) const;
  /// Stacks that many elements; the last batch may be short unless it is dropped.
  Dataset batch(std::int64_t size, bool drop_remainder = false) const;
  /// The same for sequences: each tensor's first axis is padded to the longest in its batch.
  Dataset padded_batch(std::int64_t size, double padding = 0) const;
  /// Makes the next element on a spare thread while the current one is in use.
  Dataset prefetch() const;

  // These choose the same elements in every pass, so that parts never overlap, and a shuffle before
  // them still orders those anew. After `repeat` they just count, as in `repeat().take(steps)`.
  Dataset take(std::int64_t count) const;
  Dataset skip(std::int64_t count) const;
  /// Every `count`th element, from number `index` on.
  Dataset shard(std::int64_t count, std::int64_t index) const;
  /// The elements to train on, and the last `fraction`, to validate on. Both keep the first pass's
  /// order: shuffle the first afterwards.
  std::pair<Dataset, Dataset> split(double fraction) const;

 private:
  friend struct internal::Source;
  explicit Dataset(std::shared_ptr<const internal::Source> source) : source_(std::move(source)) {}

  std::shared_ptr<const internal::Source> source_;
};

}  // namespace freshet::data
