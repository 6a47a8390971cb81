// What sanitizers cannot see for themselves. In other builds these do nothing.
#pragma once

#include <cstddef>

#ifdef __has_feature
#define FRESHET_HAS_FEATURE(name) __has_feature(name)
#else
#define FRESHET_HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || FRESHET_HAS_FEATURE(address_sanitizer)
#define FRESHET_ASAN
#include <sanitizer/asan_interface.h>
#endif
// A file that is not instrumented itself cannot tell, so CMake defines this one.
#ifdef FRESHET_TSAN
#include <sanitizer/tsan_interface.h>
#endif

namespace freshet::internal {

// A pool's chunk is one allocation, in which only the bytes of live tensors may be touched.
#ifdef FRESHET_ASAN
inline void mark_usable(void* data, std::size_t size) { __asan_unpoison_memory_region(data, size); }
inline void mark_unusable(void* data, std::size_t size) { __asan_poison_memory_region(data, size); }
#else
inline void mark_usable(void* /*data*/, std::size_t /*size*/) {}
inline void mark_unusable(void* /*data*/, std::size_t /*size*/) {}
#endif

// What a thread did before `hand_over` happens before what another does after `take_over`.
#ifdef FRESHET_TSAN
inline void hand_over(void* token) { __tsan_release(token); }
inline void take_over(void* token) { __tsan_acquire(token); }
#else
inline void hand_over(void* /*token*/) {}
inline void take_over(void* /*token*/) {}
#endif

}  // namespace freshet::internal
