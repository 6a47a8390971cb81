// The element-wise primitives. Each includer defines FRESHET_OP to take what it needs from a row:
//
//   FRESHET_OP(name, number of inputs, domain, value, gradient of each input...)
//
// The inputs are a, b and c. The value is computed on a type V, a number or a vector of
// them. The gradients are ops on Values, given the output y and its gradient g; `zero` is an empty
// Value, and `zero` alone marks an op as having no gradient.
//
// A FRESHET_FUNCTION row is an op on one float, and also defines the public function of its name.
// FRESHET_LIBM calls a function of the C library on each number.
//
// Gradients multiply by `chain`, for which 0 times anything is 0. So an input that `select` did not
// choose gets 0 even where its own derivative is infinite or NaN.

#ifndef FRESHET_FUNCTION
#define FRESHET_FUNCTION(name, ...) FRESHET_OP(name, 1, floats, __VA_ARGS__)
#endif
#define FRESHET_LIBM(name, a) by_lane(a, [](auto x) { return std::name(x); })
// clang-format off
FRESHET_OP(add, 2, numbers, a + b, g, g)
FRESHET_OP(subtract, 2, numbers, a - b, g, -g)
FRESHET_OP(multiply, 2, numbers, a * b, chain(g, b), chain(g, a))
FRESHET_OP(divide, 2, numbers, quotient(a, b), chain_divide(g, b), -chain(chain_divide(g, b), y))
FRESHET_OP(negate, 1, numbers, -a, -g)
FRESHET_OP(maximum, 2, numbers, larger(a, b), select(a >= b, g, 0), select(a >= b, 0, g))
FRESHET_OP(minimum, 2, numbers, smaller(a, b), select(a <= b, g, 0), select(a <= b, 0, g))
FRESHET_OP(abs, 1, numbers, where(a <= V(0), minus(V(0), a), a), chain(g, sign(a)))
FRESHET_OP(sign, 1, numbers, where(a > V(0), V(1), where(a < V(0), V(-1), a)), zero)
FRESHET_OP(relu, 1, numbers, where(a <= V(0), V(0), a), if_positive(g, y))
FRESHET_OP(less, 2, comparison, a < b, zero)
FRESHET_OP(less_equal, 2, comparison, a <= b, zero)
FRESHET_OP(greater, 2, comparison, a > b, zero)
FRESHET_OP(greater_equal, 2, comparison, a >= b, zero)
FRESHET_OP(equal, 2, comparison, a == b, zero)
FRESHET_OP(not_equal, 2, comparison, a != b, zero)
FRESHET_OP(logical_and, 2, logic, a && b, zero)
FRESHET_OP(logical_or, 2, logic, a || b, zero)
FRESHET_OP(logical_not, 1, logic, !a, zero)
FRESHET_OP(select, 3, choice, where(a, b, c), zero, select(a, g, 0), select(a, 0, g))

// What gradients are made of.
FRESHET_OP(chain, 2, floats, where(a == V(0), a, a * b), chain(g, b), chain(unless_masked(g, a), a))
FRESHET_OP(chain_divide, 2, floats, where(a == V(0), a, a / b),
           chain_divide(g, b), -chain(y, chain_divide(g, b)))
FRESHET_OP(if_positive, 2, floats, where(b > V(0), a, V(0)), if_positive(g, b), zero)
FRESHET_OP(tanh_gradient, 2, floats, where(a == V(0), a, a * (V(1) - b * b)),
           tanh_gradient(g, b), chain(unless_masked(g, a), chain(a, b * -2)))
FRESHET_OP(sigmoid_gradient, 2, floats, where(a == V(0), a, a * b * (V(1) - b)),
           sigmoid_gradient(g, b), chain(unless_masked(g, a), chain(a, 1 - b * 2)))

// Those from here on take too long to compute twice.
// NOLINTBEGIN(misc-definitions-in-headers): one source file defines the public functions
FRESHET_OP(remainder, 2, numbers, modulo(a, b), g, chain(g, (y - a) / b))
FRESHET_FUNCTION(floor, floor(a), zero)
FRESHET_OP(pow, 2, floats, pow(a, b), chain(g, chain(b, pow(a, b - 1))),
           chain(g, chain(y, log(select(a == 0 && b >= 0, 1, a)))))
FRESHET_FUNCTION(sqrt, sqrt(a), chain_divide(g, y + y))
FRESHET_OP(exp, 1, floats, exp(a), chain(g, y))
FRESHET_OP(log, 1, floats, log(a), chain_divide(g, a))
FRESHET_OP(log1p, 1, floats, log1p(a), chain_divide(g, a + 1))
FRESHET_FUNCTION(sin, FRESHET_LIBM(sin, a), chain(g, cos(a)))
FRESHET_FUNCTION(cos, FRESHET_LIBM(cos, a), chain(g, -sin(a)))
FRESHET_OP(atan2, 2, floats, atan2(a, b), chain(g, divide_no_nan(b, a * a + b * b)),
           chain(g, divide_no_nan(-a, a * a + b * b)))
FRESHET_FUNCTION(tanh, tanh(a), tanh_gradient(g, y))
FRESHET_FUNCTION(erf, erf(a), chain(g, exp(-(a * a)) * 1.1283791670955126))  // 2 / √π
FRESHET_FUNCTION(sigmoid, V(1) / (V(1) + exp(-a)), sigmoid_gradient(g, y))
// NOLINTEND(misc-definitions-in-headers)
// clang-format on
#undef FRESHET_FUNCTION
#undef FRESHET_LIBM
