// Shuffled, prefetched batches of rows.
#include <freshet/data.h>

#include <algorithm>
#include <numeric>

#include "core/ir.h"
#include "core/message.h"
#include "core/shapes.h"
#include "core/storage.h"
#include "runtime/cpu/thread_pool.h"

namespace freshet::data {

using namespace internal;

class Batches::State {
 public:
  State(std::vector<Tensor> columns, const BatchOptions& options)
      : columns_(std::move(columns)), options_(options) {
    require(options.size > 0, "a batch must have at least one row, not {}", options.size);
    require(!columns_.empty(), "batches need at least one tensor to take rows from");
    for (const Tensor& column : columns_) {
      require(column.shape().rank() > 0 && column.shape()[0] == columns_[0].shape()[0],
              "cannot batch tensors of {} and {} together: their numbers of rows differ",
              columns_[0].shape(), column.shape());
    }
    order_.resize(columns_[0].shape()[0]);
    require(count() > 0, "{} rows do not make a batch of {}", order_.size(), options.size);
  }

  std::int64_t count() const {
    return options_.drop_remainder ? std::ssize(order_) / options_.size
                                   : ceil_div(std::ssize(order_), options_.size);
  }

  std::vector<Tensor> next() {
    // If no thread was free to prefetch, waiting does that work here.
    if (options_.prefetch) pool_.run_and_wait([] {});
    if (ready_.empty()) make();
    std::vector<Tensor> batch = std::exchange(ready_, {});
    if (options_.prefetch) pool_.spawn([this] { make_if_possible(); });
    return batch;
  }

 private:
  // The standard library's shuffle differs between implementations; this order is the same in all.
  void start_pass(std::int64_t pass) {
    std::iota(order_.begin(), order_.end(), 0);
    const std::uint64_t key = mix(options_.seed, pass);
    for (std::size_t i = order_.size(); options_.shuffle && i > 1; --i)
      std::swap(order_[i - 1], order_[mix(key, i) % i]);
  }

  void make() {
    const std::int64_t first = made_ % count() * options_.size;
    if (first == 0) start_pass(made_ / count());
    const auto rows =
        std::span(order_).subspan(first, std::min(options_.size, std::ssize(order_) - first));
    std::vector<Tensor> batch;
    for (const Tensor& column : columns_) {
      batch.push_back(uninitialized(column.dtype(), column.shape().with(0, std::ssize(rows))));
      const std::size_t bytes = byte_size(column.dtype(), column.shape().with(0, 1));
      auto* out = raw<std::byte>(batch.back());
      for (const std::int64_t row : rows)
        out = std::copy_n(raw<std::byte>(column) + (row * bytes), bytes, out);
    }
    ready_ = std::move(batch);
    ++made_;
  }

  void make_if_possible() noexcept {
    try {
      make();
    } catch (const std::exception&) {
      ready_.clear();  // `next` tries again, and reports the error to its caller
    }
  }

  std::vector<Tensor> columns_;
  BatchOptions options_;
  std::vector<std::int64_t> order_;
  std::int64_t made_ = 0;
  std::vector<Tensor> ready_;
  ThreadPool pool_{std::min(2, hardware_threads())};  // last, so that it waits for its task first
};

Batches::Batches(std::vector<Tensor> columns, const BatchOptions& options)
    : state_(std::make_unique<State>(std::move(columns), options)) {}

Batches::~Batches() = default;

std::int64_t Batches::count() const { return state_->count(); }
std::vector<Tensor> Batches::next() { return state_->next(); }

}  // namespace freshet::data
