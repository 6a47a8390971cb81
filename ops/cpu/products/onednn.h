// What the kernels that call oneDNN share.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "ops/cpu/kernels.h"

namespace freshet::internal::cpu {

/// Holds oneDNN to the calling thread meanwhile, so that the session's are the only threads.
/// Primitives fix their thread count when they are made, so that needs one of these too.
class OneThread {
 public:
  OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  OneThread(OneThread&&) = delete;
  OneThread& operator=(OneThread&&) = delete;
  ~OneThread();

 private:
  int before_ = 1;
};

const dnnl::engine& cpu_engine();

/// Asks a primitive to take its scratch memory from us, which lets threads share it.
dnnl::primitive_attr own_scratchpad();

/// A primitive, and the layout of each argument that it is run with.
class DnnlCall {
 public:
  DnnlCall() = default;
  DnnlCall(const dnnl::primitive_desc_base& descriptor,
           std::vector<std::pair<int, dnnl::memory::desc>> arguments);

  /// Runs on this thread, with one pointer for each argument.
  void operator()(const KernelContext& c, std::initializer_list<const void*> data) const;

 private:
  dnnl::primitive primitive_;
  std::vector<std::pair<int, dnnl::memory::desc>> arguments_;
  dnnl::memory::desc scratchpad_;
};

/// Copies its first argument to its second, from one layout to another.
DnnlCall make_reorder(const dnnl::memory::desc& from, const dnnl::memory::desc& to);

}  // namespace freshet::internal::cpu
