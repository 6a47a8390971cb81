// The attributes of reductions.
#pragma once

#include "ops/defs/reduce/folds.h"

namespace freshet::internal {

struct Reduce {
  Fold fold;
  std::vector<int> axes;
  bool keep_dims;
  FRESHET_FIELDS(fold, axes, keep_dims)
};

}  // namespace freshet::internal
