// The parts of a graph that a file gives names to.
#pragma once

#include <freshet/value.h>

#include <map>

namespace freshet {

/// Things with names, in order.
template <class T>
struct Named : std::vector<std::pair<std::string, T>> {
  using std::vector<std::pair<std::string, T>>::vector;

  /// Null if none has that name.
  const T* find(std::string_view name) const {
    for (const auto& [own, item] : *this) {
      if (own == name) return &item;
    }
    return nullptr;
  }
  /// An error that lists the names, if none has this one.
  const T& at(std::string_view name) const {
    if (const T* item = find(name)) return *item;
    std::string names;
    for (const auto& [own, item] : *this) names += (names.empty() ? "\"" : ", \"") + own + '"';
    throw Error(escaped("there is no \"" + std::string(name) + "\" among [" + names + "]"));
  }
  /// Without the names.
  std::vector<T> items() const {
    std::vector<T> all;
    for (const auto& [own, item] : *this) all.push_back(item);
    return all;
  }
};

/// What a program feeds, fetches and runs.
struct Interface {
  Named<Value> inputs{};
  Named<Value> outputs{};
  Named<Op> targets{};
  std::map<std::string, std::string> metadata{};
};

}  // namespace freshet
