// How attention's kernels see their operands: by head, and within a head by tile.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/tensor/storage.h"
#include "ops/cpu/kernels.h"
#include "ops/defs/products/attention.h"

namespace freshet::internal::cpu {

/// Some queries and some keys. Its scores have a row for each key.
struct ScoreTile {
  std::int64_t query;
  std::int64_t queries;
  std::int64_t key;
  std::int64_t keys;
};

/// One head's rows of an array.
template <class T>
struct HeadRows {
  T* operator[](std::int64_t row) const { return data + (row * pitch); }

  T* data;
  std::int64_t pitch;
};

/// Which keys one head's queries see.
struct Sight {
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  bool sees(std::int64_t query, std::int64_t key) const {
    return key <= query + lead && mask[query][key * key_step];
  }
  bool mask_has(const ScoreTile& tile, bool value) const {
    for (std::int64_t i = 0; i < (mask.pitch == 0 ? 1 : tile.queries); ++i) {
      if (std::memchr(mask[tile.query + i] + (tile.key * key_step), value ? 1 : 0,
                      key_step == 0 ? 1 : tile.keys) != nullptr)
        return true;
    }
    return false;
  }
  /// A bit for each of up to 32 keys.
  std::uint32_t mask_bits(std::int64_t query, std::int64_t key, std::int64_t count) const {
    if (key_step == 0) return *mask[query] ? ~0U : 0;
    std::uint32_t bits = 0;
    std::int64_t i = 0;
    for (std::uint64_t eight = 0; i + 8 <= count; i += 8) {
      std::memcpy(&eight, mask[query] + key + i, sizeof(eight));
      bits |= static_cast<std::uint32_t>((eight * 0x0102040810204080U) >> 56U) << i;
    }
    for (; i < count; ++i) bits |= (mask[query][key + i] ? 1U : 0U) << i;
    return bits;
  }
  /// Hides the keys that lie too far past their queries.
  void hide_later(const ScoreTile& tile, float* scores, std::int64_t pitch) const {
    for (std::int64_t key = tile.key; key < tile.key + tile.keys; ++key, scores += pitch)
      std::fill_n(scores, std::clamp<std::int64_t>(key - lead - tile.query, 0, tile.queries),
                  kHidden);
  }

  HeadRows<const bool> mask;
  std::int64_t key_step;
  /// How far past its own position a query can see.
  std::int64_t lead;
};

class Heads {
 public:
  explicit Heads(const Signature& s)
      : how(s.get<Attending>()),
        scores(how.scores(s)),
        count(scores.axes(0, scores.rank() - 2).elements()),
        queries(scores[-2]),
        keys(scores[-1]),
        width(s.shape(0)[-1]),
        value_width(s.shape(Attending::kValues)[-1]),
        scale(static_cast<float>(
            how.scale.value_or(1 / std::sqrt(std::max<double>(static_cast<double>(width), 1))))),
        draw_(RandomDraw::of(false, scores, how.sharding, how.shard)),
        mask_strides_(strides_of(s.shape(Attending::kMask), scores.rank())) {}

  /// Of an operand, or of anything else that is laid out as one.
  HeadRows<float> rows(const Tensor& x, std::int64_t head) const {
    std::int64_t offset = 0;
    std::int64_t pitch = 0;
    std::int64_t stride = x.shape()[-1];
    for (int axis = scores.rank() - 1; axis-- > 0; stride *= x.shape()[axis]) {
      if (axis == how.axis) {
        pitch = stride;
        continue;
      }
      const std::int64_t size = scores[axis > how.axis ? axis - 1 : axis];
      offset += x.shape()[axis] == 1 ? 0 : head % size * stride;
      head /= size;
    }
    return {raw<float>(x) + offset, pitch};
  }
  Sight sight(const KernelContext& c, std::int64_t head) const {
    const bool* mask = c.input<bool>(Attending::kMask);
    for (int axis = scores.rank() - 2; axis-- > 0; head /= scores[axis])
      mask += head % scores[axis] * mask_strides_[axis];
    return {{mask, mask_strides_[scores.rank() - 2]},
            mask_strides_[scores.rank() - 1],
            how.causal ? keys - queries : keys};
  }
  /// What dropout multiplies each weight of a tile by.
  void draw_factors(const KernelContext& c, std::int64_t head, const ScoreTile& tile,
                    float* factors, std::int64_t pitch) const {
    const std::int64_t key = *c.input<std::int64_t>(Attending::kRandomKey);
    const auto rate = static_cast<float>(how.dropout);
    const auto kept = static_cast<float>(1 / (1 - how.dropout));
    for (std::int64_t i = 0; i < tile.queries; ++i) {
      const std::int64_t first = (((head * queries) + tile.query + i) * keys) + tile.key;
      for (std::int64_t j = 0; j < tile.keys; ++j)
        factors[(j * pitch) + i] = random_element<float>(key, first + j, draw_) < rate ? 0 : kept;
    }
  }

  Attending how;
  Shape scores;
  std::int64_t count;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t width;
  std::int64_t value_width;
  float scale;

 private:
  RandomDraw draw_;
  Strides mask_strides_;
};

}  // namespace freshet::internal::cpu
