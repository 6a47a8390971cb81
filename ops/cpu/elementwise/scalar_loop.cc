// Runs a loop of scalar arithmetic with no tensors: each step is one indirect call.
#include <algorithm>

#include "ops/cpu/elementwise/cells.h"
#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {
namespace {

constexpr std::int64_t kIterationsPerCheck = 4096;

CellStep::Function conversion(DType from, DType to) {
  return visit_any(from, [to]<class From>(From) {
    return visit_any(to, []<class To>(To) -> CellStep::Function {
      return [](const CellStep& step, Cell* cells) {
        cells[step.result].set(convert<To>(cells[step.operands[0]].get<From>()));
      };
    });
  });
}

std::vector<CellStep> compile(const std::vector<ScalarLoop::Step>& steps) {
  std::vector<CellStep> compiled;
  compiled.reserve(steps.size());
  for (const auto& [op, from, to, operands, result] : steps)
    compiled.push_back({op ? cell_function(*op, from) : conversion(from, to), operands, result});
  return compiled;
}

/// Each of the first steps has a call of its own, whose target the processor can then predict.
[[gnu::always_inline]] inline void run(std::span<const CellStep> steps, Cell* cells) {
  constexpr std::size_t kUnrolled = 8;
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kUnrolled; ++i) {
    if (i == steps.size()) return;
    steps[i].function(steps[i], cells);
  }
  for (const CellStep& step : steps.subspan(kUnrolled)) step.function(step, cells);
}

/// Gives the trip count.
std::int64_t iterate(const KernelContext& c, const ScalarLoop& loop, std::span<const CellStep> test,
                     std::span<const CellStep> body, Cell* cells) {
  const Cell& condition = cells[loop.condition];
  const bool counted = loop.counted;
  for (std::int64_t trips = 0;; ++trips) {
    run(test, cells);
    if (counted ? trips >= condition.get<std::int64_t>() : !condition.get<bool>()) return trips;
    run(body, cells);
    if (trips % kIterationsPerCheck == 0) c.check_limits();
  }
}

}  // namespace

Kernel scalar_loop(const ScalarLoop& loop, const Signature& s) {
  return [loop, test = compile(loop.test), body = compile(loop.body),
          inputs = s.inputs.size()](const KernelContext& c) {
    std::vector<Cell> cells(loop.cells);
    for (std::size_t i = 0; i < inputs; ++i)
      std::ranges::copy(c.input_tensor(i).bytes(), cells[i].bytes.begin());
    *c.output<std::int64_t>(0) = iterate(c, loop, test, body, cells.data());
    for (std::size_t i = 0; i < loop.results.size(); ++i) {
      std::copy_n(cells[loop.results[i]].bytes.begin(), c.output_tensor(i + 1).bytes().size(),
                  c.output<std::byte>(i + 1));
    }
  };
}

}  // namespace freshet::internal::cpu
