// Element-wise kernels: one functor for each dtype.
#include "ops/cuda/evaluate.h"

namespace freshet::internal::cuda {
namespace {

struct Recipe {
  Elementwise op;
  Domain domain;
  int arity;
  Space<kMaxArity> space;

  constexpr bool divides() const {
    return op == Elementwise::divide || op == Elementwise::remainder;
  }
};

/// N adjacent elements of the output.
template <class T, int N>
struct Map {
  using V = Wide<T>;

  template <class Stored>
  FRESHET_HD std::array<V, N> fetch(int k, Index offset) const {
    const Stored* first = as<Stored>(inputs[k]) + offset;
    std::array<V, N> values{};
    if (N > 1 && recipe.space.strides[0][k] != 0) {
      const auto loaded = load<N>(first);
      FRESHET_UNROLL
      for (int j = 0; j < N; ++j) values[j] = loaded[j];
    } else {
      values.fill(widen(*first));
    }
    return values;
  }

  FRESHET_HD void operator()(Index i) const {
    const std::array<Index, kMaxArity> at = recipe.space.offsets(i);
    Operands<V, N> in{};
    FRESHET_UNROLL
    for (int k = 0; k < kMaxArity; ++k) {
      if (inputs[k] == nullptr) {
        in[k].fill(numbers[k]);
      } else {
        const bool is_condition = k == 0 && recipe.domain == Domain::choice;
        in[k] = is_condition ? fetch<std::uint8_t>(k, at[k]) : fetch<T>(k, at[k]);
      }
    }
    if constexpr (std::is_integral_v<V>) {
      for (V& divisor : in[1]) {
        if (divisor != 0 || !recipe.divides()) continue;
        report();
        divisor = 1;
      }
    }
    const std::array<V, N> result = evaluate<V, N>(recipe.op, in);
    if (recipe.domain == Domain::comparison) {
      store(as_mutable<bool>(output) + (i * N), result);
    } else {
      store(as_mutable<T>(output) + (i * N), result);
    }
  }

  Recipe recipe;
  /// Null for a scalar that came from the host, and is in `numbers`.
  std::array<Ptr<const std::byte>, kMaxArity> inputs{};
  std::array<V, kMaxArity> numbers{};
  Ptr<std::byte> output = nullptr;
  Reporter report{};
};

using Tensors = std::array<const Tensor*, kMaxArity>;

template <class T, int N>
void map(const KernelContext& c, const Recipe& recipe, const Tensors& inputs,
         const Tensor& output) {
  Map<T, N> f{recipe};
  f.recipe.space = recipe.space.grouped(N);
  for (int k = 0; k < recipe.arity; ++k) {
    const Tensor& input = *inputs[k];
    if (const void* place = address_of(c, input)) {
      f.inputs[k] = static_cast<const std::byte*>(place);
    } else {
      f.numbers[k] = input.dtype() == boolean ? *raw<bool>(input) : widen(*raw<T>(input));
    }
  }
  f.output = raw<std::byte>(output);
  if (std::is_integral_v<T> && recipe.divides()) f.report = {c, "integer division by zero"};
  for_each(c, output.size() / N, f);
}

void run(const KernelContext& c, const Recipe& recipe, const Tensors& inputs,
         const Tensor& output) {
  bool wide = recipe.space.sizes[0] % kLanes == 0 && holds_vectors(output);
  for (int k = 0; k < recipe.arity; ++k)
    wide = wide && (recipe.space.strides[0][k] == 0 || holds_vectors(*inputs[k]));
  visit_stored(inputs[recipe.arity - 1]->dtype(),
               [&]<class T>(T) { (wide ? map<T, kLanes> : map<T, 1>)(c, recipe, inputs, output); });
}

}  // namespace

Kernel elementwise(Elementwise op, Domain domain, const Signature& s) {
  if (is_float(s.dtype(0)) && is_generated(op)) return fusions(std::array{one_step(op, s)});
  const Shape& shape = s.outputs[0].shape;
  std::vector<Strides> strides;
  for (const Type& input : s.inputs) strides.push_back(strides_of(input.shape, shape.rank()));
  const Recipe recipe{op, domain, static_cast<int>(s.inputs.size()),
                      Space<kMaxArity>(merged_axes(shape, strides))};
  return [recipe](const KernelContext& c) {
    Tensors inputs{};
    for (int k = 0; k < recipe.arity; ++k) inputs[k] = &c.input_tensor(k);
    run(c, recipe, inputs, c.output_tensor(0));
  };
}

Kernel list_add(const Signature& /*s*/) {
  return [](const KernelContext& c) {
    const auto add = [&](const Tensor& a, const Tensor& b) {
      Tensor sum = c.allocate(a.dtype(), a.shape());
      const Space<kMaxArity> dense(std::vector{Axis{a.size(), {1, 1}}});
      if (a.size() > 0) run(c, {Elementwise::add, Domain::numbers, 2, dense}, {&a, &b}, sum);
      return sum;
    };
    c.output_tensor(0) = zip_lists(c.input_tensor(0), c.input_tensor(1), add);
  };
}

}  // namespace freshet::internal::cuda
