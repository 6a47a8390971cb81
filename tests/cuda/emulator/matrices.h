// The arithmetic behind the emulated cuBLAS and cuDNN.
#pragma once

#include <freshet/dtype.h>

#include <cstdint>
#include <span>
#include <vector>

namespace emulator {

/// `count` elements as `T`, a float or a double. TF32 keeps ten bits of each mantissa.
template <class T>
std::vector<T> widened(const std::byte* data, freshet::DType dtype, std::int64_t count,
                       bool tf32 = false);
/// data = alpha * values + beta * data, where a beta of 0 does not read the data.
template <class T>
void blend(std::byte* data, freshet::DType dtype, std::span<T> values, T alpha, T beta);

/// A matrix whose element (i, j) is at i * row_step + j * column_step. One of those steps is 1.
template <class T>
struct Matrix {
  const T* data;
  std::int64_t row_step;
  std::int64_t column_step;
};

/// c[m, n] += a[m, k] · b[k, n], where the rows of c are `c_step` apart.
void add_product(std::int64_t m, std::int64_t n, std::int64_t k, Matrix<float> a, Matrix<float> b,
                 float* c, std::int64_t c_step);
void add_product(std::int64_t m, std::int64_t n, std::int64_t k, Matrix<double> a, Matrix<double> b,
                 double* c, std::int64_t c_step);

}  // namespace emulator
