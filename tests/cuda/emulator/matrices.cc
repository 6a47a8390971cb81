// The arithmetic behind the emulated cuBLAS and cuDNN.
#include "tests/cuda/emulator/matrices.h"

#include <bit>

#include "core/tensor/elements.h"
#include "ops/cpu/products/onednn.h"

namespace emulator {

template <class T>
std::vector<T> widened(const std::byte* data, freshet::DType dtype, std::int64_t count, bool tf32) {
  std::vector<T> values(count);
  freshet::internal::converter(dtype, freshet::dtype_of<T>())(data, values.data(), count);
  if (!tf32) return values;
  for (T& value : values) {
    if (!std::isfinite(value)) continue;
    value = std::bit_cast<float>(
        (std::bit_cast<std::uint32_t>(static_cast<float>(value)) + 0x1000U) & ~0x1fffU);
  }
  return values;
}

template <class T>
void blend(std::byte* data, freshet::DType dtype, std::span<T> values, T alpha, T beta) {
  const std::vector<T> old = widened<T>(data, dtype, beta == 0 ? 0 : std::ssize(values));
  for (T& value : values) value *= alpha;
  for (std::size_t i = 0; i < old.size(); ++i) values[i] += beta * old[i];
  freshet::internal::converter(freshet::dtype_of<T>(), dtype)(values.data(), data,
                                                              std::ssize(values));
}

template std::vector<float> widened(const std::byte*, freshet::DType, std::int64_t, bool);
template std::vector<double> widened(const std::byte*, freshet::DType, std::int64_t, bool);
template void blend(std::byte*, freshet::DType, std::span<float>, float, float);
template void blend(std::byte*, freshet::DType, std::span<double>, double, double);

void add_product(std::int64_t m, std::int64_t n, std::int64_t k, Matrix<float> a, Matrix<float> b,
                 float* c, std::int64_t c_step) {
  const bool plain_a = a.column_step == 1 && a.row_step >= k;
  const bool plain_b = b.column_step == 1 && b.row_step >= n;
  const freshet::internal::cpu::OneThread one_thread;
  dnnl::error::wrap_c_api(dnnl_sgemm(plain_a ? 'N' : 'T', plain_b ? 'N' : 'T', m, n, k, 1, a.data,
                                     plain_a ? a.row_step : a.column_step, b.data,
                                     plain_b ? b.row_step : b.column_step, 1, c, c_step),
                          "the emulator could not multiply");
}

void add_product(std::int64_t m, std::int64_t n, std::int64_t k, Matrix<double> a, Matrix<double> b,
                 double* c, std::int64_t c_step) {
  for (std::int64_t row = 0; row < m; ++row) {
    for (std::int64_t i = 0; i < k; ++i) {
      const double factor = a.data[(row * a.row_step) + (i * a.column_step)];
      for (std::int64_t column = 0; column < n; ++column)
        c[(row * c_step) + column] += factor * b.data[(i * b.row_step) + (column * b.column_step)];
    }
  }
}

}  // namespace emulator
