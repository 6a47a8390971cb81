// The attributes of the op that draws random values.
#pragma once

#include <freshet/primitive.h>

namespace freshet::internal {

struct Distribution {
  DType dtype;
  bool normal;
  /// On a replica, which part of the whole array it draws.
  Sharding sharding{};
  Shard shard{};
  FRESHET_FIELDS(dtype, normal, sharding, shard)
};

}  // namespace freshet::internal
