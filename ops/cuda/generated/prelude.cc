// The source that generated kernels share. NVRTC has no standard library.
#include "ops/cuda/generated/compiler.h"

namespace freshet::internal::cuda {

const char* const kIntrinsics = R"(
template <class T> using Ptr = T*;
inline unsigned short half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
inline float half_value(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
)";

const char* const kPrelude = R"(#include "intrinsics.h"
using Word = long long;
using f32 = float;
using f64 = double;
using boolean = unsigned char;
struct f16 {
  unsigned short bits;
  f16() = default;
  explicit f16(float x) : bits(half_bits(x)) {}
  explicit operator float() const { return half_value(bits); }
};
struct bf16 {
  unsigned short bits;
  bf16() = default;
  explicit bf16(float x) {
    const unsigned all = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (all + 0x7fff + ((all >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T at[N];
};
#define EACH_LANE _Pragma("unroll") for (int j = 0; j < N; ++j)

template <class V, int N, class T>
inline Lanes<V, N> load(const T* from) {
  const Lanes<T, N> stored = *reinterpret_cast<const Lanes<T, N>*>(from);
  Lanes<V, N> values;
  EACH_LANE values.at[j] = V(stored.at[j]);
  return values;
}
template <class V, int N, class T>
inline Lanes<V, N> load(const T* from, Word step) {
  Lanes<V, N> values;
  EACH_LANE values.at[j] = V(from[j * step]);
  return values;
}
template <class V, int N>
inline Lanes<V, N> repeat(V value) {
  return load<V, N>(&value, 0);
}
template <class V, int N, class T>
inline void store(T* to, const Lanes<V, N>& values) {
  Lanes<T, N> stored;
  EACH_LANE stored.at[j] = T(values.at[j]);
  *reinterpret_cast<Lanes<T, N>*>(to) = stored;
}

namespace std {
using ::cos;
using ::sin;
}
template <class V> inline V where(bool condition, V a, V b) { return condition ? a : b; }
template <class V, class F> inline V by_lane(V a, F function) { return function(a); }
template <class V> inline V larger(V a, V b) { return a >= b || a != a ? a : b; }
template <class V> inline V smaller(V a, V b) { return a <= b || a != a ? a : b; }
template <class V> inline V minus(V a, V b) { return a - b; }
template <class V> inline V quotient(V a, V b) { return a / b; }
template <class V> inline V modulo(V a, V b) { return fmod(a, b); }

// A block's threads stand in rows of `across`. Thread t gets the total of the tile's column t.
template <class V, int N>
inline V add_rows(const Lanes<V, N>& own, unsigned across) {
  __shared__ V all[256 * N];
  EACH_LANE all[threadIdx.x * N + j] = own.at[j];
  __syncthreads();
  V total = 0;
  if (threadIdx.x < across * N) {
    for (unsigned k = threadIdx.x; k < 256 * N; k += across * N) total += all[k];
  }
  __syncthreads();
  return total;
}

// Sums over rows. A block takes some rows of a tile of columns. The last of a tile's blocks to
// finish adds up their parts, in a fixed order, so one launch is enough and its bits repeat.
template <class V, int N, int Sums>
struct Summing {
  Word rows, columns, across, parts;
  Ptr<V> partial;
  Ptr<unsigned> finished;

  unsigned tile(unsigned block) const { return block / unsigned(parts); }
  unsigned part(unsigned block) const { return block % unsigned(parts); }
  unsigned down() const { return 256 / unsigned(across); }
  unsigned own_row() const { return threadIdx.x / unsigned(across); }
  Word own_lanes(unsigned block) const { return tile(block) * across + threadIdx.x % unsigned(across); }

  // Gives the column whose totals this thread has, or -1.
  Word finish(unsigned block, const Lanes<V, N> (&sums)[Sums], V (&totals)[Sums]) const {
    Word column = tile(block) * across * N + threadIdx.x;
    if (threadIdx.x >= across * N || column >= columns) column = -1;
    _Pragma("unroll") for (int k = 0; k < Sums; ++k) totals[k] = add_rows(sums[k], across);
    if (parts == 1) return column;
    volatile V* const all = static_cast<V*>(partial);
    _Pragma("unroll") for (int k = 0; k < Sums; ++k) {
      if (column >= 0) all[(k * parts + part(block)) * columns + column] = totals[k];
    }
    __threadfence();
    __syncthreads();
    __shared__ bool is_last;
    if (threadIdx.x == 0) is_last = atomicAdd(finished + tile(block), 1U) == parts - 1;
    __syncthreads();
    if (!is_last) return -1;
    __threadfence();
    const Word first = own_lanes(block) * N;
    _Pragma("unroll") for (int k = 0; k < Sums; ++k) {
      Lanes<V, N> own = repeat<V, N>(0);
      for (Word row = own_row(); row < parts && first < columns; row += down()) {
        EACH_LANE own.at[j] += all[(k * parts + row) * columns + first + j];
      }
      totals[k] = add_rows(own, across);
    }
    return column;
  }
};
)";

}  // namespace freshet::internal::cuda
