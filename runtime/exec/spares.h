// Objects that each serve one run at a time, kept between runs.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace freshet::internal {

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

}  // namespace freshet::internal
