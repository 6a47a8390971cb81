// What a kernel may ask of the GPU that it is being submitted to.
#pragma once

#include <freshet/device.h>
#include <freshet/primitive.h>

#include <any>
#include <map>

#include "core/device/device.h"
#include "core/device/fault.h"

struct cublasContext;
struct cudnnContext;

namespace freshet::internal::cuda {

const DeviceOptions& current_options(const KernelContext& c);
/// By the session's options, or by the node's marks.
bool is_deterministic(const KernelContext& c);
bool allows_tf32(const KernelContext& c);
const Node* current_node(const KernelContext& c);
Fault* fault_note(const KernelContext& c);

/// The stream's own handles.
cublasContext* blas_handle(const KernelContext& c);
cudnnContext* dnn_handle(const KernelContext& c);
/// The stream's scratch memory, of at least that size. It is good until the next call.
void* workspace(const KernelContext& c, std::size_t bytes);
/// What kernels have chosen for this GPU, by a key of theirs.
std::map<std::string, std::any>& choices(const KernelContext& c);

}  // namespace freshet::internal::cuda
