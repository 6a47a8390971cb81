// The values that a failure is traced through.
#pragma once

#include <freshet/testing.h>

namespace freshet::testing {

/// The arrays that a run computes outside loops and branches, or as their results, in program
/// order.
Values values_behind(const Case& run);
/// `matmul in "encoder/fc1" (model.cc:41)`. A frame's result is named as its frame is.
std::string name_of(const Value& value);

}  // namespace freshet::testing
