// The error for a file whose contents are wrong, as opposed to one that cannot be opened or used.
#pragma once

#include "core/tensor/message.h"

namespace freshet::internal {

struct Damage : Error {
  Damage(const std::string& path, const std::string& why)
      : Error(escaped(message("cannot read \"{}\": {}", path, why))) {}
};

}  // namespace freshet::internal
