// The library's ops as files know them: their names, and the operands that each takes.
#pragma once

#include <array>

#include "core/ir/ir.h"

namespace freshet::internal {

struct SavedOp {
  const Primitive* record;
  /// A letter for each: `t` a tensor, `s` a shape, `e` either, `l` a list. The last may be followed
  /// by `?` if it is optional, or by `*` if there are any number. Shape rules take all this for
  /// granted, and check the rest.
  std::string_view operands;
};

/// Null if the library has none of that name.
const SavedOp* find_saved_op(std::string_view name);
void require_operands(std::string_view op, std::string_view operands, const Types& types);

/// It stands for an op that holds a function, and fails if it is run or differentiated.
const Primitive& unsaved_record();

/// The fields of the library's attributes that only a replica's nodes set. No file has them.
constexpr std::array<std::string_view, 7> kReplicasFields{"sharding", "shard", "own", "positions",
                                                          "first",    "run",   "gap"};

}  // namespace freshet::internal
