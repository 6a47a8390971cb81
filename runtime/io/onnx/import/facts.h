// What is known of small values while a model is imported. It turns ONNX's arithmetic on shapes
// into sizes, and leaves the nodes of that arithmetic with no users.
#pragma once

#include <freshet/array.h>

#include "core/device/cpu/thread_pool.h"
#include "core/device/device.h"
#include "core/ir/ir.h"

namespace freshet::internal::onnx {

/// Whether two sizes are seen to be equal.
bool same_size(const Size& a, const Size& b);
bool same_sizes(const Sizes& a, const Sizes& b);
inline bool is_number(const Size& size, std::int64_t number) {
  return !size.value.defined() && size.number == number;
}

class Facts {
 public:
  explicit Facts(GraphState& graph);

  /// If it follows from constants and known sizes.
  std::optional<Tensor> tensor(const Value& value);
  /// The elements of an integer array of known shape, each a number or a scalar.
  Sizes elements(const Value& value);
  /// Whether those that are not numbers are all made of arrays' sizes, and so not negative.
  bool are_sizes(const Value& value);

 private:
  struct Element {
    std::int64_t number = 0;
    /// Where it is, if it is not a number.
    Port port{};
    std::int64_t index = 0;
    bool is_size = false;
  };
  using Elements = std::vector<Element>;

  void catch_up();
  void learn(Node& node);
  /// For an op that only moves elements, and for an element-wise one.
  void follow_moves(Node& node);
  void follow_arithmetic(Node& node);
  void note(Port port, Elements elements);
  std::optional<Tensor> known(Port port) const;
  Elements elements_of(Port port) const;
  /// Nothing if the results would be large.
  std::vector<Tensor> run(const Node& node, const std::vector<Tensor>& inputs);

  GraphState& graph_;
  std::shared_ptr<Device> host_;
  ThreadPool one_thread_{1};
  std::size_t seen_ = 0;
  std::map<Port, Tensor> tensors_;
  std::map<Port, Elements> partly_known_;
};

}  // namespace freshet::internal::onnx
