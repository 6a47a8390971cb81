// Tensors as text.
#include <fmt/format.h>
#include <freshet/tensor.h>

#include <ostream>

#include "core/tensor/elements.h"
#include "core/tensor/storage.h"

namespace freshet {
namespace {

using namespace internal;

constexpr std::int64_t kShownWhole = 1000;
constexpr std::int64_t kEdge = 3;

std::string element_text(const Tensor& tensor, std::int64_t index) {
  const Tensor element = view(tensor, {}, index);
  if (tensor.dtype() == boolean) return element.item<bool>() ? "true" : "false";
  if (is_integer(tensor.dtype())) return fmt::format("{}", element.item<std::int64_t>());
  return fmt::format("{:.6g}", element.item<double>());
}

/// Entry `index` among those that have the axes from `axis` on.
std::string entry_text(const Tensor& tensor, int axis, std::int64_t index) {
  if (axis == tensor.shape().rank()) return element_text(tensor, index);
  const std::int64_t size = tensor.shape()[axis];
  std::string text = "[";
  for (std::int64_t i = 0; i < size; ++i) {
    if (i > 0) text += ", ";
    if (i == kEdge && size > 2 * kEdge && tensor.size() > kShownWhole) {
      text += "..., ";
      i = size - kEdge;
    }
    text += entry_text(tensor, axis + 1, (index * size) + i);
  }
  return text + "]";
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  const bool is_empty = tensor.size() == 0 || tensor.dtype() == DType::none;
  return message("{}{} {}", tensor.dtype(), tensor.shape(),
                 is_empty ? "[]" : entry_text(tensor, 0, 0));
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace freshet
