// What the kernels that call oneDNN share.
#include "ops/cpu/products/onednn.h"

#include "core/tensor/storage.h"

#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
#include <dlfcn.h>
#endif

namespace freshet::internal::cpu {
namespace {

/// Sets this thread's OpenMP thread count, and gives the old one. The functions are looked up so
/// that they are those of whichever OpenMP library oneDNN brought with it.
int exchange_openmp_threads([[maybe_unused]] int threads) {
#if DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP
  static const auto get = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
  static const auto set =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  if (get != nullptr && set != nullptr) {
    const int before = get();
    set(threads);
    return before;
  }
#endif
  return 1;
}

}  // namespace

OneThread::OneThread() : before_(exchange_openmp_threads(1)) {}
OneThread::~OneThread() { exchange_openmp_threads(before_); }

const dnnl::engine& cpu_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

dnnl::primitive_attr own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

DnnlCall::DnnlCall(const dnnl::primitive_desc_base& descriptor,
                   std::vector<std::pair<int, dnnl::memory::desc>> arguments)
    : primitive_(descriptor.get()),
      arguments_(std::move(arguments)),
      scratchpad_(descriptor.scratchpad_desc()) {}

void DnnlCall::operator()(const KernelContext& c, std::initializer_list<const void*> data) const {
  const OneThread one_thread;
  const Tensor scratch = c.allocate(u8, {static_cast<std::int64_t>(scratchpad_.get_size())});
  std::unordered_map<int, dnnl::memory> memories{
      {DNNL_ARG_SCRATCHPAD, {scratchpad_, cpu_engine(), raw<void>(scratch)}}};
  const void* const* pointer = data.begin();
  for (const auto& [argument, layout] : arguments_) {
    // oneDNN takes every pointer as mutable, and writes only to outputs.
    memories.emplace(argument, dnnl::memory(layout, cpu_engine(), const_cast<void*>(*pointer++)));
  }
  dnnl::stream stream(cpu_engine());
  primitive_.execute(stream, memories);
  stream.wait();
}

DnnlCall make_reorder(const dnnl::memory::desc& from, const dnnl::memory::desc& to) {
  return {dnnl::reorder::primitive_desc(cpu_engine(), from, cpu_engine(), to, own_scratchpad()),
          {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}};
}

}  // namespace freshet::internal::cpu
