// A fusion as one launch. Each thread interprets the steps for a few adjacent elements; all threads
// take the same branches, and the values between steps never leave the multiprocessor's cache.
#include "ops/cuda/evaluate.h"

namespace freshet::internal::cuda {
namespace {

/// A fusion, as a functor can hold it. Its arrays are the loads and then the stores.
struct Program {
  struct Step {
    Elementwise op;
    bool computes;
    DType dtype;
    std::array<std::uint8_t, kMaxArity> operands;
  };

  explicit Program(const Fusion& fusion)
      : space(merged_axes(fusion.space, fusion.strides())),
        loads(static_cast<int>(fusion.loads.size())),
        arrays(loads + static_cast<int>(fusion.stores.size())) {
    for (int k = 0; k < arrays; ++k) {
      const Fusion::Access& access = k < loads ? fusion.loads[k] : fusion.stores[k - loads];
      dtypes.at(k) = access.dtype;
      stored.at(k) = static_cast<std::uint8_t>(access.value);
    }
    for (const auto& [op, operands, dtype] : fusion.steps)
      steps.at(step_count++) = {op.value_or(Elementwise::add), op.has_value(), dtype, operands};
  }

  Space<kMaxArrays> space;
  int loads;
  int arrays;
  int step_count = 0;
  std::array<DType, kMaxArrays> dtypes{};
  std::array<std::uint8_t, kMaxArrays> stored{};
  std::array<Step, Fusion::kMaxValues> steps{};
};

/// Calls `function(T{})` for a dtype that a fusion in V can hold, with bools as bytes.
template <class V, class F>
FRESHET_HD void visit_held(DType dtype, const F& function) {
  if (dtype == f16) return function(Half{});
  if (dtype == bf16) return function(BFloat16{});
  return dtype == boolean ? function(std::uint8_t{}) : function(V{});
}

template <class V, int N>
struct Interpret {
  using Lanes = std::array<V, N>;

  FRESHET_HD Lanes fetch(int k, Index offset) const {
    Lanes lanes{};
    if (inputs[k] == nullptr) {
      lanes.fill(numbers[k]);
      return lanes;
    }
    visit_held<V>(program.dtypes[k], [&](auto element) {
      const auto* first = as<decltype(element)>(inputs[k]) + offset;
      if (N == 1 || program.space.strides[0][k] == 0) return lanes.fill(widen(*first));
      const auto loaded = load<N>(first);
      FRESHET_UNROLL
      for (int j = 0; j < N; ++j) lanes[j] = loaded[j];
    });
    return lanes;
  }

  FRESHET_HD static Lanes apply(const Program::Step& step, const Lanes* values) {
    Operands<V, N> in{};
    FRESHET_UNROLL
    for (int k = 0; k < kMaxArity; ++k) in[k] = values[step.operands[k]];
    Lanes result = step.computes ? evaluate<V, N>(step.op, in) : in[0];
    FRESHET_UNROLL
    for (int j = 0; j < N; ++j) {
      if (step.dtype == f16) result[j] = widen(convert<Half>(result[j]));
      if (step.dtype == bf16) result[j] = widen(convert<BFloat16>(result[j]));
    }
    return result;
  }

  FRESHET_HD void operator()(Index i) const {
    const std::array<Index, Shape::kMaxRank> position = program.space.position(i);
    const auto offset = [&](int k) {
      Index at = 0;
      for (int axis = 0; axis < program.space.rank; ++axis)
        at += position[axis] * program.space.strides[axis][k];
      return at;
    };
    std::array<Lanes, Fusion::kMaxValues> values;
    for (int k = 0; k < program.loads; ++k) values[k] = fetch(k, offset(k));
    for (int k = 0; k < program.step_count; ++k)
      values[program.loads + k] = apply(program.steps[k], values.data());
    for (int k = program.loads; k < program.arrays; ++k) {
      visit_held<V>(program.dtypes[k], [&](auto element) {
        store(as_mutable<decltype(element)>(outputs[k]) + offset(k), values[program.stored[k]]);
      });
    }
  }

  Program program;
  /// Null for a scalar that came from the host, and is in `numbers`.
  std::array<Ptr<const std::byte>, kMaxArrays> inputs{};
  std::array<V, kMaxArrays> numbers{};
  std::array<Ptr<std::byte>, kMaxArrays> outputs{};
};

std::byte* start_of(const Tensor& tensor, const Fusion::Access& access) {
  return raw<std::byte>(tensor) + (access.region.offset * size_of(access.dtype));
}

template <class V, int N>
void interpret(const KernelContext& c, const Fusion& fusion, const Program& program) {
  Interpret<V, N> f{program};
  f.program.space = program.space.grouped(N);
  for (int k = 0; k < program.loads; ++k) {
    const Tensor& input = c.input_tensor(fusion.loads[k].tensor);
    if (memory_of(input) != nullptr) {
      f.inputs[k] = start_of(input, fusion.loads[k]);
    } else {
      converter(input.dtype(), dtype_of<V>())(raw<void>(input), &f.numbers[k], 1);
    }
  }
  for (int k = program.loads; k < program.arrays; ++k) {
    const Fusion::Access& access = fusion.stores[k - program.loads];
    f.outputs[k] = start_of(c.output_tensor(access.tensor), access);
  }
  for_each(c, f.program.space.count(), f);
}

bool takes_vectors(const KernelContext& c, const Fusion& fusion, const Program& program) {
  const auto& space = program.space;
  bool fits = space.sizes[0] % kLanes == 0;
  for (int k = 0; k < program.arrays && fits; ++k) {
    const bool loads = k < program.loads;
    if (loads && space.strides[0][k] == 0) continue;
    const Fusion::Access& access = loads ? fusion.loads[k] : fusion.stores[k - program.loads];
    fits = space.strides[0][k] == 1 && access.region.offset % kLanes == 0 &&
           holds_vectors(loads ? c.input_tensor(access.tensor) : c.output_tensor(access.tensor));
    for (int axis = 1; axis < space.rank; ++axis)
      fits = fits && space.strides[axis][k] % kLanes == 0;
  }
  return fits;
}

}  // namespace

Kernel fusion(const Fusion& fusion) {
  return visit_float(fusion.dtype, [&]<class V>(V) -> Kernel {
    return [fusion, program = Program(fusion)](const KernelContext& c) {
      (takes_vectors(c, fusion, program) ? interpret<V, kLanes> : interpret<V, 1>)(c, fusion,
                                                                                   program);
    };
  });
}

}  // namespace freshet::internal::cuda
