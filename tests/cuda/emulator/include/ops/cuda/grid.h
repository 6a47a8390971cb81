// Stands in for the header of the same name, so that g++ builds the CUDA kernels' functors.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "core/device/cuda/status.h"

namespace emulator {

struct Launch;
/// Set while a launch copies its functor.
inline thread_local Launch* binding = nullptr;
/// Checks a kernel's access, and gives the host memory behind the address.
void* bind(Launch& launch, const void* address, bool writes);

/// Runs all of a kernel's threads, in an order that its argument picks.
using Threads = std::function<void(unsigned)>;
cudaError_t launch(void* stream, unsigned grid, std::size_t argument_bytes,
                   const std::function<Threads()>& copy_functor);

/// Calls `f` on [0, count), up or down, from a starting point that `order` picks.
template <class F>
void scrambled(std::int64_t count, unsigned order, const F& f) {
  const std::int64_t step = order % 2 == 0 ? 1 : -1;
  std::int64_t i = (order / 2) % count;
  for (std::int64_t left = count; left > 0; --left) {
    f(i);
    i += step;
    if (i < 0 || i == count) i -= step * count;
  }
}

}  // namespace emulator

namespace freshet::internal::cuda {

/// Being copied into a launch tells the emulator what the kernel reads and writes. Any other
/// device address that a functor holds stays one, and crashes when it is used.
template <class T>
class Ptr {  // NOLINT(cppcoreguidelines-special-member-functions): only copying matters
 public:
  Ptr(T* address = nullptr) : address_(address) {}
  Ptr(const Ptr& other) : address_(other.address_) {
    if (emulator::binding == nullptr || address_ == nullptr) return;
    address_ = static_cast<T*>(emulator::bind(*emulator::binding, address_, !std::is_const_v<T>));
  }
  Ptr& operator=(const Ptr&) = default;
  operator T*() const { return address_; }

 private:
  T* address_;
};

constexpr int kBlock = 256;

template <class F, class Run>
void start(void* stream, unsigned grid, const F& f, Run run) {
  const auto copy_functor = [&]() -> emulator::Threads {
    return [copy = std::make_shared<const F>(f), run](unsigned order) { run(*copy, order); };
  };
  check(emulator::launch(stream, grid, sizeof(F) + sizeof(std::int64_t), copy_functor),
        "cudaLaunchKernel");
}

template <class F>
void start_each(void* stream, unsigned grid, const F& f, std::int64_t count) {
  start(stream, grid, f,
        [count](const F& copy, unsigned order) { emulator::scrambled(count, order, copy); });
}

template <class F>
void start_blocks(void* stream, unsigned grid, const F& f, std::int64_t count) {
  static_assert(sizeof(typename F::Shared) <= 48 * 1024 && std::is_trivial_v<typename F::Shared>);
  start(stream, grid, f, [count](const F& copy, unsigned order) {
    emulator::scrambled(count, order, [&](std::int64_t block) {
      typename F::Shared shared;
      std::memset(&shared, 0xff, sizeof(shared));
      for (int phase = 0; phase < copy.phases(); ++phase) {
        emulator::scrambled(kBlock, order + phase, [&](std::int64_t thread) {
          copy(block, phase, static_cast<int>(thread), shared);
        });
      }
    });
  });
}

template <class T>
void atomic_add(T* target, T amount) {
  static_assert(sizeof(T) >= 4);
  *target += amount;
}

inline bool claim(int* flag) { return std::exchange(*flag, 1) == 0; }

}  // namespace freshet::internal::cuda
