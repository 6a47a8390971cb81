// What the layers share.
#pragma once

#include <freshet/nn.h>

#include "ops/defs/internal.h"

namespace freshet::internal {

/// The size of the last axis of `x`, which must be a float array where that is known.
std::int64_t channels_of(const Value& x, const Check& check);
/// The dtype of the variables of a layer that computes in `dtype`: f32 for the 16-bit ones.
DType state_dtype(DType dtype);
/// Declares a variable for a layer over `x`, and reads it in x's dtype, or the policy's.
Value weight(const Value& x, std::string_view name, const Shape& shape,
             const Initializer& initializer);
/// The parts of a batch norm: [channels] each, of the dtype that it computes in.
struct NormState {
  Value gamma;
  Value beta;
  Variable mean;
  Variable variance;
};
/// `nn::batch_norm`, for variables that exist.
Value batch_norm(const Value& x, const NormState& state, const nn::Training& training,
                 const nn::BatchNormOptions& options);
/// Of each example's groups of adjacent channels, with no gamma or beta.
Value normalize_groups(const Value& x, std::int64_t groups, double epsilon);
/// `if_training()` or `otherwise()`, decided now or in a branch.
Value by_mode(const nn::Training& training, const std::function<Value()>& if_training,
              const std::function<Value()>& otherwise);

}  // namespace freshet::internal
