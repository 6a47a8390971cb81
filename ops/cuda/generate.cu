// Kernels that make each element from its position or from one other: range, random, cast
// and assertions.
#include "ops/cuda/launch.h"
#include "ops/defs/array/layout.h"
#include "ops/defs/array/random_bits.h"

namespace freshet::internal::cuda {
namespace {

struct Count {
  FRESHET_HD void operator()(Index i) const { out[i] = i; }

  Ptr<std::int64_t> out;
};

struct Assertion {
  FRESHET_HD void operator()(Index i) const {
    if (!conditions[i]) report();
  }

  Ptr<const bool> conditions;
  Reporter report;
};

template <class T>
struct Draw {
  FRESHET_HD void operator()(Index i) const {
    out[i] = convert<T>(random_element<Wide<T>>(key_at != nullptr ? *key_at : key, i, draw));
  }

  Ptr<T> out;
  /// The key is there, unless that is null.
  Ptr<const std::int64_t> key_at;
  std::int64_t key;
  RandomDraw draw;
};

template <class From, class To, int N>
struct Convert {
  FRESHET_HD void operator()(Index i) const {
    To* target = to + (i * N);
    store(target, load<N, From>(from + (i * N)));
  }

  Ptr<const From> from;
  Ptr<To> to;
};

}  // namespace

Kernel range(const Signature& s) {
  return [count = s.shape(0)[0]](const KernelContext& c) {
    for_each(c, count, Count{c.output<std::int64_t>(0)});
  };
}

Kernel check_all(const Signature& s) {
  // The pattern is the node's own, so it outlasts the run.
  return [pattern = s.get<Message>().text.c_str()](const KernelContext& c) {
    for_each(c, c.input_tensor(0).size(), Assertion{c.input<bool>(0), {c, pattern}});
    c.output_tensor(0) = c.input_tensor(0);
  };
}

Kernel random(const Type& type, const RandomDraw& draw) {
  return visit_any_float(type.dtype, [&]<class T>(T) -> Kernel {
    return [count = type.shape.elements(), draw](const KernelContext& c) {
      const auto* key = static_cast<const std::int64_t*>(address_of(c, c.input_tensor(0)));
      for_each(c, count,
               Draw<T>{c.output<T>(0), key, key != nullptr ? 0 : *c.input<std::int64_t>(0), draw});
    };
  });
}

void convert_all(const KernelContext& c, const Tensor& from, const Tensor& to) {
  visit_stored(from.dtype(), [&]<class From>(From) {
    visit_any(to.dtype(), [&]<class To>(To) {
      // Mixed precision converts floats all the time; other pairs are not worth compiling twice.
      if constexpr (std::is_same_v<Wide<From>, float> && std::is_same_v<Wide<To>, float>) {
        if (from.size() % kLanes == 0 && holds_vectors(from) && holds_vectors(to)) {
          return for_each(c, from.size() / kLanes,
                          Convert<From, To, kLanes>{raw<const From>(from), raw<To>(to)});
        }
      }
      for_each(c, from.size(), Convert<From, To, 1>{raw<const From>(from), raw<To>(to)});
    });
  });
}

Kernel cast(const Signature& /*s*/) {
  return [](const KernelContext& c) { convert_all(c, c.input_tensor(0), c.output_tensor(0)); };
}

}  // namespace freshet::internal::cuda
