// Kernels that move elements by position. All are strided copies, whatever the dtype.

#include <cstring>

#include "core/tensor/storage.h"
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {
namespace {

class Copy {
 public:
  Copy(const StridedCopy& move, DType dtype)
      : walk_(move.space, {move.from.strides, move.to.strides}),
        from_(move.from.offset),
        to_(move.to.offset),
        input_(move.input),
        output_(move.output),
        bytes_(size_of(dtype)) {}

  void operator()(const KernelContext& c, const Tensor& from, const Tensor& to) const {
    switch (bytes_) {
      case 1:
        return run<1>(c, from, to);
      case 2:
        return run<2>(c, from, to);
      case 4:
        return run<4>(c, from, to);
      default:
        return run<8>(c, from, to);
    }
  }
  void operator()(const KernelContext& c) const {
    (*this)(c, c.input_tensor(input_), c.output_tensor(output_));
  }

 private:
  static constexpr std::int64_t kShort = 8;

  /// For short rows, as of an image's colours.
  template <class Item>
  void by_columns(const Item* source, Item* target, std::int64_t rows, std::int64_t columns) const {
    constexpr std::int64_t kBlock = 256;
    const std::int64_t from_step = walk_.row_strides()[0];
    const std::int64_t to_step = walk_.row_strides()[1];
    for (std::int64_t first = 0; first < rows; first += kBlock) {
      const std::int64_t last = std::min(first + kBlock, rows);
      for (std::int64_t i = 0; i < columns; ++i) {
        const Item* from = source + (i * walk_.column_strides()[0]);
        Item* to = target + (i * walk_.column_strides()[1]);
#pragma GCC unroll 8
        for (std::int64_t row = first; row < last; ++row) to[row * to_step] = from[row * from_step];
      }
    }
  }

  template <std::size_t Bytes>
  void run(const KernelContext& c, const Tensor& from, const Tensor& to) const {
    using Item = std::array<std::byte, Bytes>;
    walk_.run(c, [&](const Offsets& offsets, std::int64_t rows, std::int64_t columns) {
      const std::int64_t from_step = walk_.column_strides()[0];
      const std::int64_t to_step = walk_.column_strides()[1];
      if (columns <= kShort && from_step > 1) {
        const Item* source = raw<Item>(from) + (from_ + offsets[0]);
        return by_columns(source, raw<Item>(to) + (to_ + offsets[1]), rows, columns);
      }
      for (std::int64_t row = 0; row < rows; ++row) {
        const Item* source =
            raw<Item>(from) + (from_ + offsets[0] + (row * walk_.row_strides()[0]));
        Item* target = raw<Item>(to) + (to_ + offsets[1] + (row * walk_.row_strides()[1]));
        if (from_step == 1 && to_step == 1) {
          std::memcpy(target, source, columns * Bytes);
        } else if (from_step == 0 && to_step == 1) {
          std::fill_n(target, columns, Item(*source));
        } else {
          for (std::int64_t i = 0; i < columns; ++i) target[i * to_step] = source[i * from_step];
        }
      }
    });
  }

  Walk walk_;
  std::int64_t from_;
  std::int64_t to_;
  std::size_t input_;
  std::size_t output_;
  std::size_t bytes_;
};

}  // namespace

Kernel strided_copy(const StridedCopies& work, const Signature& s) {
  const Type& output = s.outputs[0];
  std::vector<Copy> copies;
  for (const StridedCopy& copy : work.copies) copies.emplace_back(copy, output.dtype);
  auto copy_all = [copies](const KernelContext& c) {
    for (const Copy& copy : copies) copy(c);
  };
  if (!work.fill) return copy_all;
  return [fill = Copy({output.shape, {}, whole(output.shape)}, output.dtype),
          filler = Tensor(*work.fill).to(output.dtype), copy_all](const KernelContext& c) {
    fill(c, filler, c.output_tensor(0));
    copy_all(c);
  };
}

}  // namespace freshet::internal::cpu
