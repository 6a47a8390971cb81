// Kernels that move elements by position. All are strided copies, whatever the dtype.
#include "ops/layout.h"

#include <cstring>

#include "core/storage.h"
#include "ops/cpu/walk.h"

namespace freshet::internal::cpu {
namespace {

/// Where the elements of some index space lie in an array.
struct Region {
  Strides strides;
  std::int64_t offset = 0;
};

Region whole(const Shape& shape) { return {strides_of(shape, shape.rank())}; }

Region part_along(const Shape& shape, int axis, std::int64_t first) {
  return {whole(shape).strides, first * shape.axes(axis + 1, shape.rank()).elements()};
}

Region sliced(const Shape& shape, const Ranges& ranges) {
  Region region = whole(shape);
  for (int axis = 0; axis < std::ssize(ranges); ++axis) {
    const Span span = resolve(ranges[axis], shape[axis]);
    region.offset += span.first * region.strides[axis];
    region.strides[axis] *= span.step;
  }
  return region;
}

class Copy {
 public:
  Copy(const Type& space, const Region& from, const Region& to)
      : walk_(space.shape, {from.strides, to.strides}),
        from_(from.offset),
        to_(to.offset),
        bytes_(size_of(space.dtype)) {}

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
    (*this)(c, c.input_tensor(0), c.output_tensor(0));
  }

 private:
  template <std::size_t Bytes>
  void run(const KernelContext& c, const Tensor& from, const Tensor& to) const {
    using Item = std::array<std::byte, Bytes>;
    walk_.run(c, [&](const Walk::Offsets& offsets, std::int64_t rows, std::int64_t columns) {
      const std::int64_t from_step = walk_.column_strides()[0];
      const std::int64_t to_step = walk_.column_strides()[1];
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
  std::size_t bytes_;
};

/// The copies between an array and its consecutive parts along an axis.
std::vector<Copy> part_copies(const Shape& joined, const Types& parts, int axis, bool into_parts) {
  std::vector<Copy> copies;
  std::int64_t first = 0;
  for (const Type& part : parts) {
    const Region inside = part_along(joined, axis, first);
    copies.emplace_back(part, into_parts ? inside : whole(part.shape),
                        into_parts ? whole(part.shape) : inside);
    first += part.shape[axis];
  }
  return copies;
}

/// Fills the output with `value`, and copies the input into a region of it.
Kernel embed(const Signature& s, const Region& region, double value) {
  const Type& output = s.outputs[0];
  return [fill = Copy(output, {}, whole(output.shape)), filler = Tensor(value).to(output.dtype),
          copy = Copy(s.inputs[0], whole(s.shape(0)), region)](const KernelContext& c) {
    fill(c, filler, c.output_tensor(0));
    copy(c);
  };
}

}  // namespace

Kernel broadcast(const Signature& s) {
  const Type& output = s.outputs[0];
  return Copy(output, {strides_of(s.shape(0), output.shape.rank())}, whole(output.shape));
}

Kernel transpose(const Signature& s) {
  const auto& order = s.get<std::vector<int>>();
  Region from{};
  for (std::size_t i = 0; i < order.size(); ++i)
    from.strides[i] = whole(s.shape(0)).strides[order[i]];
  return Copy(s.outputs[0], from, whole(s.outputs[0].shape));
}

Kernel concat(const Signature& s) {
  return [copies = part_copies(s.outputs[0].shape, s.inputs, s.get<int>(), false)](
             const KernelContext& c) {
    for (std::size_t i = 0; i < copies.size(); ++i)
      copies[i](c, c.input_tensor(i), c.output_tensor(0));
  };
}

Kernel split(const Signature& s) {
  return [copies = part_copies(s.shape(0), s.outputs, s.get<Split>().axis, true)](
             const KernelContext& c) {
    for (std::size_t i = 0; i < copies.size(); ++i)
      copies[i](c, c.input_tensor(0), c.output_tensor(i));
  };
}

Kernel slice(const Signature& s) {
  return Copy(s.outputs[0], sliced(s.shape(0), s.get<Ranges>()), whole(s.outputs[0].shape));
}

Kernel unslice(const Signature& s) {
  return embed(s, sliced(s.outputs[0].shape, s.get<Ranges>()), 0);
}

Kernel pad(const Signature& s) {
  Ranges ranges;
  for (const auto& width : s.get<Pad>().widths) ranges.push_back({width.first});
  return embed(s, sliced(s.outputs[0].shape, ranges), s.get<Pad>().value);
}

}  // namespace freshet::internal::cpu
