// Random values, and the usual ways to initialize variables.
//
// The bits are a function of the session's seed, the number of the run among those that drew any,
// the op, the iteration and the element's index. They do not depend on threads or devices.
#pragma once

#include <freshet/array.h>

namespace freshet {

/// Uniform on [0, 1); rounding to f16 or bf16 can give 1.
Value random_uniform(Graph& graph, const Sizes& sizes, DType dtype = f32, Site site = {});
/// Normal with mean 0 and deviation 1.
Value random_normal(Graph& graph, const Sizes& sizes, DType dtype = f32, Site site = {});
/// An i64 class for each row, drawn from `softmax(logits)` over the last axis.
Value random_categorical(const Arg& logits);

/// Random ones depend on the seed and the variable's name alone.
namespace init {

Initializer constant(double value);
Initializer zeros();
Initializer ones();
Initializer uniform(double low, double high);
Initializer normal(double deviation = 1, double mean = 0);
/// Variance 2 / (fan in + fan out), for a shape of [window..., inputs, outputs].
Initializer glorot_uniform();
/// Variance 2 / fan in.
Initializer he_normal();

}  // namespace init
}  // namespace freshet
