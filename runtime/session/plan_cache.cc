// The plans that a session keeps.
#include "runtime/session/plan_cache.h"

namespace freshet::internal {
namespace {

/// Plans are dropped when there are more than this many, and they have more than this many nodes.
/// So a small recurrent model keeps one for each length that it is fed.
constexpr std::size_t kKeptPlans = 64;
constexpr std::size_t kKeptNodes = 100'000;
/// What any plan costs, in nodes.
constexpr std::size_t kPlanSize = 50;

}  // namespace

std::shared_ptr<CachedPlan> PlanCache::get(
    const PlanRequest& request, const std::vector<Tensor>& feeds,
    const std::function<std::shared_ptr<CachedPlan>()>& make) {
  Key key{std::ssize(request.fetches), std::ssize(request.targets)};
  for (const Port fetch : request.fetches) key.insert(key.end(), {fetch.node->id, fetch.index});
  for (const Node* target : request.targets) key.push_back(target->id);
  for (std::size_t i = 0; i < feeds.size(); ++i) {
    key.push_back(request.inputs[i]->id);
    key.insert(key.end(), feeds[i].shape().begin(), feeds[i].shape().end());
  }
  std::unique_lock lock(mutex_);
  if (!by_key_.contains(key)) {
    lock.unlock();
    Recent entry{{key, make()}};
    lock.lock();
    if (by_key_.emplace(key, entry.begin()).second) {
      size_ += kPlanSize + entry.front().second->size;
      recent_.splice(recent_.begin(), entry);
    }
  }
  recent_.splice(recent_.begin(), recent_, by_key_.at(key));
  while (by_key_.size() > kKeptPlans && size_ > kKeptNodes) {
    size_ -= kPlanSize + recent_.back().second->size;
    by_key_.erase(recent_.back().first);
    recent_.pop_back();
  }
  return recent_.front().second;
}

}  // namespace freshet::internal
