// Records by name, which is how text and files refer to them.
#pragma once

#include <freshet/primitive.h>

#include <map>

#include "core/tensor/message.h"

namespace freshet::internal {

using Records = std::vector<const Primitive*>;

class Registry {
 public:
  void add(const Records& records) {
    for (const Primitive* record : records)
      require(by_name_.emplace(record->name, record).second, "two ops are called \"{}\"",
              record->name);
  }
  const std::map<std::string, const Primitive*>& by_name() const { return by_name_; }

 private:
  std::map<std::string, const Primitive*> by_name_;
};

}  // namespace freshet::internal
