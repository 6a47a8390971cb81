// A fusion as generated code.
#pragma once

#include <atomic>

#include "ops/defs/elementwise/fusion.h"

namespace freshet::internal::cuda {

/// A sweep's work on some tensors.
struct Job {
  /// The body of a struct of 8-byte fields, whose `run(block)` does one block's share. Equal code
  /// has one address.
  const std::string* code = nullptr;
  std::vector<std::int64_t> fields{};
  std::int64_t blocks = 0;
  std::vector<Tensor> scratch{};
};

/// Sizes and strides are fields, so that one kernel serves all shapes that broadcast alike.
class Sweep {
 public:
  explicit Sweep(Fusion fusion);

  Job bind(const KernelContext& c, std::span<const Tensor* const> inputs,
           std::span<const Tensor> outputs) const;
  /// Whether each thread reads of that input only what it writes of that output.
  bool may_overwrite(std::size_t input, std::size_t output) const;

 private:
  enum class Walk : std::uint8_t { dense, scalar, strided, summed };
  struct Array {
    Fusion::Access access;
    bool is_load;
    Walk walk;
  };

  std::int64_t stride(std::size_t array, std::size_t axis) const {
    return axes_[axis].strides[array];
  }
  void add_array(const Fusion::Access& access, bool is_load);
  bool takes_vectors(std::size_t array) const;
  /// In the order that `bind` gives them.
  std::string declare_fields() const;
  void add_summing(const KernelContext& c, int lanes, Job& job) const;

  std::string address(std::size_t array) const;
  std::string load(std::size_t array) const;
  std::string body() const;
  std::string code(int lanes) const;

  Fusion fusion_;
  /// The loads and then the stores.
  std::vector<Array> arrays_;
  /// Innermost first. With sums, that one is their columns.
  std::vector<Axis> axes_;
  int sums_ = 0;
  bool has_vectors_;
  /// For one lane and for four, once it has been needed.
  mutable std::array<std::atomic<const std::string*>, 2> codes_{};
};

}  // namespace freshet::internal::cuda
