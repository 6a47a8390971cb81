// Reading data, and serving it in batches. Errors name the file and the cause.
#pragma once

#include <freshet/tensor.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace freshet::data {

/// An IDX file, as MNIST uses, gzipped or not. Its 8- and 16-bit signed integers become i32.
Tensor read_idx(const std::string& path);

/// The characters of a text file, gzipped or not: UTF-8, or UTF-16 with a byte-order mark.
/// The mark is dropped, and every kind of line ending becomes "\n".
std::u32string read_text(const std::string& path);
std::string to_utf8(std::u32string_view text);

struct BatchOptions {
  std::int64_t size = 32;
  /// Whether each pass goes through the rows in a new order, which the seed determines.
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// Whether to leave out a short last batch.
  bool drop_remainder = false;
  /// Whether a spare thread makes the next batch while the current one is in use.
  bool prefetch = true;
};

/// Batches of the rows of tensors, such as images and their labels.
class Batches {
 public:
  Batches(std::vector<Tensor> columns, const BatchOptions& options);
  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;
  Batches(Batches&&) = delete;
  Batches& operator=(Batches&&) = delete;
  ~Batches();

  /// The number of batches in one pass.
  std::int64_t count() const;
  /// The next batch of each column. After one pass comes the next.
  std::vector<Tensor> next();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace freshet::data
