// The emulated cuBLAS. Its matrices are column-major.
#include <cublas_v2.h>

#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/matrices.h"

struct cublasContext {
  int device;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

using namespace emulator;

namespace {

template <class Body>
cublasStatus_t blas_call(const char* name, const Body& body) {
  return call(name, CUBLAS_STATUS_EXECUTION_FAILED, CUBLAS_STATUS_INVALID_VALUE,
              [&](Machine& machine) {
                body(machine);
                return CUBLAS_STATUS_SUCCESS;
              });
}

freshet::DType dtype_of(cudaDataType type) {
  if (type == CUDA_R_16F || type == CUDA_R_16BF)
    return type == CUDA_R_16F ? freshet::f16 : freshet::bf16;
  demand(type == CUDA_R_32F || type == CUDA_R_64F, "that data type is not emulated");
  return type == CUDA_R_32F ? freshet::f32 : freshet::f64;
}

/// A batch of matrices as they are stored.
struct Stored {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  std::int64_t stride;
  bool transposed;
  Region region{};

  std::int64_t span() const { return ((columns - 1) * leading) + rows; }
  /// The transpose of what is multiplied.
  template <class T>
  Matrix<T> flipped(const std::vector<T>& values) const {
    return {values.data(), transposed ? 1 : leading, transposed ? leading : 1};
  }
};

Stored operand(cublasOperation_t operation, std::int64_t rows, std::int64_t columns,
               std::int64_t leading, std::int64_t stride) {
  const bool transposed = operation != CUBLAS_OP_N;
  return {transposed ? columns : rows, transposed ? rows : columns, leading, stride, transposed};
}

struct Product {
  Stored a;
  Stored b;
  Stored c;
  std::int64_t k;
  std::int64_t batch;
  freshet::DType dtype;
  bool tf32 = false;

  template <class T>
  void run(T alpha, T beta) const {
    const auto item = static_cast<std::int64_t>(size_of(dtype));
    for (std::int64_t i = 0; i < batch; ++i) {
      const std::vector left =
          widened<T>(a.region.data() + (i * a.stride * item), dtype, a.span(), tf32);
      const std::vector right =
          widened<T>(b.region.data() + (i * b.stride * item), dtype, b.span(), tf32);
      std::vector<T> columns(c.rows * c.columns);
      add_product(c.columns, c.rows, k, b.flipped(right), a.flipped(left), columns.data(), c.rows);
      for (std::int64_t j = 0; j < c.columns; ++j) {
        blend(c.region.data() + (((i * c.stride) + (j * c.leading)) * item), dtype,
              std::span(columns).subspan(j * c.rows, c.rows), alpha, beta);
      }
    }
  }
};

template <class T>
std::function<void()> scaled(const Product& product, const void* alpha, const void* beta) {
  return [product, a = *static_cast<const T*>(alpha), b = *static_cast<const T*>(beta)] {
    product.run(a, b);
  };
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return blas_call(__func__,
                   [&](Machine&) { *handle = new cublasContext{Machine::current_device()}; });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return blas_call(__func__, [&](Machine&) { delete handle; });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  return blas_call(__func__, [&](Machine&) {
    handle->stream = streamId;
    handle->workspace = nullptr;
  });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace,
                                  std::size_t workspaceSizeInBytes) {
  return blas_call(__func__, [&](Machine&) {
    demand(reinterpret_cast<std::uintptr_t>(workspace) % 256 == 0, "the workspace is not aligned");
    handle->workspace = workspace;
    handle->workspace_bytes = workspaceSizeInBytes;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return blas_call(__func__, [&](Machine&) { handle->math = mode; });
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m, int64_t n,
    int64_t k, const void* alpha, const void* A, cudaDataType Atype, int64_t lda, long long strideA,
    const void* B, cudaDataType Btype, int64_t ldb, long long strideB, const void* beta, void* C,
    cudaDataType Ctype, int64_t ldc, long long strideC, int64_t batchCount,
    cublasComputeType_t computeType, cublasGemmAlgo_t /*algo*/) {
  return blas_call(__func__, [&](Machine& machine) {
    demand(handle->device == Machine::current_device(), "the handle is not of the current device");
    CUstream_st& stream = Machine::usable(handle->stream);
    demand(m > 0 && n > 0 && k > 0 && batchCount > 0, "an empty product may leave C unwritten");
    demand(Atype == Btype && Atype == Ctype, "mixed types are not emulated");
    Product p{operand(transa, m, k, lda, strideA),
              operand(transb, k, n, ldb, strideB),
              operand(CUBLAS_OP_N, m, n, ldc, strideC),
              k,
              batchCount,
              dtype_of(Atype)};
    const bool is_double = p.dtype == freshet::f64;
    const bool asks_tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
    demand(asks_tf32 ? p.dtype == freshet::f32
                     : computeType == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F),
           "the compute type does not go with the data");
    demand(p.dtype != freshet::f16 ||
               (handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != 0,
           "partial sums may overflow f16");
    p.tf32 = asks_tf32 ||
             (p.dtype == freshet::f32 && (handle->math & 0xf) == CUBLAS_TF32_TENSOR_OP_MATH);
    demand(batchCount == 1 || strideC >= p.c.span(), "the results overlap");
    demand(handle->workspace != nullptr,
           "without a workspace of its own, concurrent streams do not repeat their bits");
    machine.access(stream, handle->workspace, handle->workspace_bytes, true);
    for (const auto& [stored, address] :
         {std::pair<Stored*, const void*>{&p.a, A}, {&p.b, B}, {&p.c, C}}) {
      demand(stored->leading >= stored->rows, "a leading dimension is too small");
      stored->region =
          machine.access(stream, address,
                         (((batchCount - 1) * stored->stride) + stored->span()) * size_of(p.dtype),
                         stored == &p.c);
    }
    const auto all_of = [&](const Stored& stored, const void* address) {
      return Access{address,
                    (((batchCount - 1) * stored.stride) + stored.span()) * size_of(p.dtype), false};
    };
    demand(!all_of(p.c, C).overlaps(all_of(p.a, A)) && !all_of(p.c, C).overlaps(all_of(p.b, B)),
           "C overlaps an operand");
    Operation operation{Operation::Kind::kernel};
    operation.action = (is_double ? scaled<double> : scaled<float>)(p, alpha, beta);
    machine.enqueue(stream, std::move(operation));
  });
}
