// The plans that a session keeps.
#pragma once

#include <list>
#include <map>

#include "runtime/exec/execution.h"
#include "runtime/passes/optimize.h"
#include "runtime/session/replication.h"

namespace freshet::internal {

/// Objects that each serve one run at a time, kept between runs.
template <class T>
class Spares {
 public:
  template <class Arg>
  std::unique_ptr<T> take(const Arg& argument) {
    std::unique_lock lock(mutex_);
    if (spares_.empty()) {
      lock.unlock();
      return std::make_unique<T>(argument);
    }
    std::unique_ptr<T> spare = std::move(spares_.back());
    spares_.pop_back();
    return spare;
  }
  void put(std::unique_ptr<T> spare) {
    const std::scoped_lock lock(mutex_);
    spares_.push_back(std::move(spare));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<T>> spares_;
};

struct CachedPlan {
  /// Under a strategy, what the plan was made from; else its graph is null.
  Replicated replicated;
  /// Likewise, unless there are no passes.
  Optimized optimized;
  Plan plan;
  std::vector<Shape> feed_shapes;
  Spares<Workspace> workspaces;
  /// The nodes that it was made from, as a measure of its memory.
  std::size_t size = 0;

  bool communicates() const { return replicated.traffic.collectives > 0; }
  /// Whether it must succeed in all processes or in none.
  bool is_joint() const {
    return replicated.graph != nullptr && plan.fetches_to_host &&
           (communicates() || !plan.writes.empty());
  }
};

/// It keeps the most recently used, and is thread-safe.
class PlanCache {
 public:
  /// The plan for that request and the feeds' shapes. `make` is called, unlocked, if there is none.
  std::shared_ptr<CachedPlan> get(const PlanRequest& request, const std::vector<Tensor>& feeds,
                                  const std::function<std::shared_ptr<CachedPlan>()>& make);

 private:
  using Key = std::vector<std::int64_t>;
  using Recent = std::list<std::pair<Key, std::shared_ptr<CachedPlan>>>;

  std::mutex mutex_;
  Recent recent_;  // most recently used first
  std::map<Key, Recent::iterator> by_key_;
  std::size_t size_ = 0;
};

}  // namespace freshet::internal
