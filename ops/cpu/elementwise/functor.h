// The rows of the element-wise table as C++ types.
#pragma once

#include "ops/defs/elementwise/elementwise.h"

/// Defines a struct whose `apply` computes a row of the table, with the words in scope there.
#define FRESHET_DEFINE_FUNCTOR(name, arity, op_domain, value)                  \
  struct name##_functor {                                                      \
    static constexpr std::size_t kArity = arity;                               \
    static constexpr Domain kDomain = Domain::op_domain;                       \
    template <class V, class A>                                                \
    [[gnu::always_inline]] static auto apply(A a, [[maybe_unused]] V b = V(0), \
                                             [[maybe_unused]] V c = V(0)) {    \
      return value;                                                            \
    }                                                                          \
  };
