// Attention in tiles, forward and backward. A block of queries is transposed so that it lies along
// the vectors' lanes; a softmax then needs no sum across lanes, and keys and values no transposing.
#include <bit>

#include "core/tensor/shapes.h"
#include "ops/cpu/products/attention_tiles.h"
#include "ops/cpu/products/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/products/attention.cc"
#include <hwy/foreach_target.h>  // must come before any other Highway header

#include "ops/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace freshet::internal::cpu::HWY_NAMESPACE {
namespace {

using P = Pack<float>;
using Index = std::int64_t;
using enum Attending::Input;

constexpr Index kTileKeys = 96;
constexpr Index kLongBlock = 128;
/// Fewer queries than this would leave most lanes idle.
constexpr Index kFewQueries = 3;

/// Short blocks waste less beside a causal mask's diagonal.
Index block_of(const Heads& heads) {
  return std::clamp<Index>(static_cast<Index>(std::bit_floor<std::uint64_t>(heads.queries / 8)),
                           kLongBlock / 4, kLongBlock);
}

/// A matrix in a thread's scratch memory, whose rows are whole vectors.
struct Matrix {
  float* operator[](Index row) const { return data + (row * pitch); }
  DenseProduct::Left plain() const { return {data, pitch, 1}; }
  DenseProduct::Left transposed() const { return {data, 1, pitch}; }

  /// Gives whether all that it took is finite.
  bool take(HeadRows<float> from, Index first, Index count, Index width) const {
    P zeros(0);
    for (Index row = 0; row < count; ++row) {
      for (Index i = 0; i < width; i += P::kLanes) {
        const P x = P::load(from[first + row] + i, width - i);
        x.store((*this)[row] + i);
        zeros = hn::Or(zeros.v, (x * P(0)).v);
      }
    }
    return sum_of_lanes(zeros) == 0;
  }
  void take_transposed(HeadRows<float> from, Index first, Index count, Index width,
                       float scale) const {
    transpose(from[first], from.pitch, count, width, data, pitch);
    for (Index i = 0; i < width * pitch && scale != 1; i += P::kLanes)
      (P::load(data + i) * P(scale)).store(data + i);
  }
  void give_transposed(HeadRows<float> to, Index first, Index count, Index width) const {
    transpose(data, pitch, width, count, to[first], to.pitch);
  }
  void clear(Index rows) const { std::fill_n(data, rows * pitch, 0.0F); }
  /// So that a weight of 0 gives 0.
  void clear_unless_finite(Index rows) const {
    std::replace_if(data, (*this)[rows], [](float x) { return !std::isfinite(x); }, 0.0F);
  }

  float* data;
  Index pitch;
};

/// What one thread needs to go through a head's blocks of queries.
class Tiles {
 public:
  Tiles(const KernelContext& context, const Heads& heads) : c_(context), h_(heads) {}

  void forward(Index head, Index block) {
    std::array<float, kLongBlock> top{};
    std::array<float, kLongBlock> total{};
    top.fill(Sight::kHidden);
    start(head, block);
    sums_.clear(h_.value_width);
    while (next_tile()) {
      for (Index i = 0; i < tile_.queries; i += P::kLanes) exponentiate(i, &top[i], &total[i]);
      if (!values_are_finite_) add_odd_values();
      multiply(values_.transposed(), scores_, sums_, h_.value_width, tile_.keys, tile_.queries,
               true);
    }
    for (Index i = 0; i < tile_.queries; i += P::kLanes) {
      const P all = P::load(&total[i]);
      const P share = where(all == P(0), all, P(1) / all);
      for (Index k = 0; k < h_.value_width; ++k)
        (P::load(sums_[k] + i) * share).store(sums_[k] + i);
      (P::load(&top[i]) + log(all))
          .store(c_.output<float>(1) + (head * h_.queries) + tile_.query + i, tile_.queries - i);
    }
    sums_.give_transposed(h_.rows(c_.output_tensor(0), head), tile_.query, tile_.queries,
                          h_.value_width);
  }

  /// Makes the room that only `backward` needs.
  void prepare_backward() {
    slopes_ = carve(kTileKeys, block_);
    query_rows_ = carve(block_, h_.width);
    gradient_columns_ = carve(h_.value_width, block_);
    gradient_rows_ = carve(block_, h_.value_width);
  }

  /// Adds to the gradients of the keys and values, and sets the block's own.
  void backward(Index head, Index block, const Tensor& of_keys, const Tensor& of_values) {
    start(head, block);
    start_backward();
    const HeadRows<float> key_sums = h_.rows(of_keys, head);
    const HeadRows<float> value_sums = h_.rows(of_values, head);
    while (next_tile()) {
      multiply(values_.plain(), gradient_columns_, slopes_, tile_.keys, h_.value_width,
               tile_.queries, false);
      for (Index i = 0; i < tile_.queries; i += P::kLanes) differentiate(i);
      if (!keys_are_finite_) keys_.clear_unless_finite(tile_.keys);
      multiply(scores_.plain(), gradient_rows_, {value_sums[tile_.key], value_sums.pitch},
               tile_.keys, tile_.queries, h_.value_width, true);
      multiply(slopes_.plain(), query_rows_, {key_sums[tile_.key], key_sums.pitch}, tile_.keys,
               tile_.queries, h_.width, true);
      multiply(keys_.transposed(), slopes_, sums_, h_.width, tile_.keys, tile_.queries, true);
    }
    sums_.give_transposed(h_.rows(c_.output_tensor(0), head), tile_.query, tile_.queries, h_.width);
  }

 private:
  HeadRows<float> input(std::size_t i) const { return h_.rows(c_.input_tensor(i), head_); }

  Matrix carve(Index rows, Index columns) {
    const Index pitch = ceil_div(columns, P::kLanes) * P::kLanes;
    const Matrix matrix{raw<float>(scratch_.emplace_back(c_.allocate(f32, {rows, pitch}))), pitch};
    matrix.clear(rows);
    return matrix;
  }

  void multiply(DenseProduct::Left left, Matrix right, Matrix out, Index rows, Index depth,
                Index columns, bool adds) const {
    loops_.multiply_dense({left,
                           {right.data, right.pitch, loops_.panel},
                           out.data,
                           out.pitch,
                           rows,
                           depth,
                           columns,
                           adds});
  }

  void start(Index head, Index block) {
    c_.check_limits();
    head_ = head;
    sight_ = h_.sight(c_, head);
    tile_ = {block * block_, std::min(block_, h_.queries - (block * block_)), 0, 0};
    query_columns_.take_transposed(input(kQueries), tile_.query, tile_.queries, h_.width, h_.scale);
  }

  /// Goes on to the next tile in which anything is seen, and computes its scores.
  bool next_tile() {
    const Index end = std::min(h_.keys, tile_.query + tile_.queries + sight_.lead);
    do {
      tile_.key += tile_.keys;
      tile_.keys = std::min(kTileKeys, end - tile_.key);
      if (tile_.keys <= 0) return false;
    } while (!sight_.mask_has(tile_, true));
    keys_are_finite_ = keys_.take(input(kKeys), tile_.key, tile_.keys, h_.width);
    values_are_finite_ = values_.take(input(kValues), tile_.key, tile_.keys, h_.value_width);
    multiply(keys_.plain(), query_columns_, scores_, tile_.keys, h_.width, tile_.queries, false);
    sight_.hide_later(tile_, scores_.data, scores_.pitch);
    if (sight_.mask_has(tile_, false)) hide_masked();
    if (drops_) h_.draw_factors(c_, head_, tile_, factors_.data, factors_.pitch);
    return true;
  }

  void hide_masked() const {
    constexpr Index kBits = 32;
    for (Index key = 0; key < tile_.keys; key += kBits) {
      const Index count = std::min(kBits, tile_.keys - key);
      std::array<std::uint32_t, kLongBlock> seen{};
      for (Index i = 0; i < tile_.queries; ++i)
        seen[i] = sight_.mask_bits(tile_.query + i, tile_.key + key, count);
      for (Index i = 0; i < tile_.queries; i += P::kLanes) {
        const auto bits = hn::LoadU(Words(), &seen[i]);
        for (Index j = 0; j < count; ++j) {
          float* scores = scores_[key + j] + i;
          const auto is_seen =
              hn::RebindMask(P::Tag(), hn::TestBit(bits, hn::Set(Words(), 1U << j)));
          where(is_seen, P::load(scores), P(Sight::kHidden)).store(scores);
        }
      }
    }
  }

  /// Turns a vector of queries' scores into weights relative to their highest score so far, and
  /// brings their sums to the same footing.
  void exponentiate(Index i, float* top, float* total) const {
    P highest = P::load(top);
    for (Index j = 0; j < tile_.keys; ++j) highest = hn::Max(P::load(scores_[j] + i).v, highest.v);
    const P shift = where(highest == P(Sight::kHidden), P(0), highest);
    const P fade = exp_below_one(P::load(top) - shift);
    P sum(0);
    for (Index j = 0; j < tile_.keys; ++j) {
      const P weight = exp_below_one(P::load(scores_[j] + i) - shift);
      sum = sum + weight;
      (drops_ ? weight * P::load(factors_[j] + i) : weight).store(scores_[j] + i);
    }
    highest.store(top);
    ((P::load(total) * fade) + sum).store(total);
    for (Index k = 0; k < h_.value_width; ++k) (P::load(sums_[k] + i) * fade).store(sums_[k] + i);
  }

  /// A value that is not finite reaches only the queries that give it weight.
  void add_odd_values() const {
    for (Index j = 0; j < tile_.keys; ++j) {
      for (Index k = 0; k < h_.value_width; ++k) {
        for (Index i = 0; i < tile_.queries && !std::isfinite(values_[j][k]); ++i)
          sums_[k][i] += scores_[j][i] == 0 ? 0 : values_[j][k];
      }
    }
    values_.clear_unless_finite(tile_.keys);
  }

  void start_backward() {
    const HeadRows<float> gradient = input(kGradient);
    const HeadRows<float> result = input(kResult);
    sums_.clear(h_.width);
    gradient_columns_.take_transposed(gradient, tile_.query, tile_.queries, h_.value_width, 1);
    gradient_rows_.take(gradient, tile_.query, tile_.queries, h_.value_width);
    if (!query_rows_.take(input(kQueries), tile_.query, tile_.queries, h_.width))
      query_rows_.clear_unless_finite(tile_.queries);
    for (Index i = 0; i < tile_.queries; ++i) {
      P dot(0);
      P size(0);
      for (Index k = 0; k < h_.value_width; k += P::kLanes) {
        const P g = P::load(gradient_rows_[i] + k);
        dot =
            dot + where(g == P(0), g, g * P::load(result[tile_.query + i] + k, h_.value_width - k));
        size = size + P(hn::Abs(g.v));
      }
      means_[i] = sum_of_lanes(dot);
      // A query with no gradient counts as seeing nothing, whatever it holds.
      log_sums_[i] = sum_of_lanes(size) == 0
                         ? Sight::kHidden
                         : c_.input<float>(kLogSums)[(head_ * h_.queries) + tile_.query + i];
    }
  }

  /// Turns scores into weights, and the weights' gradients into those of the unscaled scores.
  void differentiate(Index i) const {
    const P log_sum = P::load(&log_sums_[i]);
    const P mean = P::load(&means_[i]);
    const P hidden(Sight::kHidden);
    for (Index j = 0; j < tile_.keys; ++j) {
      const P score = P::load(scores_[j] + i);
      const P weight =
          where(hn::Or(score == hidden, log_sum == hidden), P(0), exp_below_one(score - log_sum));
      const P factor = drops_ ? P::load(factors_[j] + i) : P(1);
      const P slope = weight * ((P::load(slopes_[j] + i) * factor) - mean) * P(h_.scale);
      where(weight == P(0), weight, slope).store(slopes_[j] + i);
      (weight * factor).store(scores_[j] + i);
    }
  }

  const KernelContext& c_;
  const Heads& h_;
  Gemm loops_ = gemm();
  Index block_ = block_of(h_);
  bool drops_ = h_.how.dropout > 0;
  std::vector<Tensor> scratch_;
  Matrix keys_ = carve(kTileKeys, h_.width);
  Matrix values_ = carve(kTileKeys, h_.value_width);
  Matrix scores_ = carve(kTileKeys, block_);
  Matrix slopes_{};
  Matrix factors_ = carve(drops_ ? kTileKeys : 0, block_);
  Matrix query_columns_ = carve(h_.width, block_);
  Matrix query_rows_{};
  Matrix gradient_columns_{};
  Matrix gradient_rows_{};
  /// The block's result or gradient, transposed.
  Matrix sums_ = carve(std::max(h_.width, h_.value_width), block_);
  std::array<float, kLongBlock> log_sums_{};
  /// Each query's weighted mean of its weights' gradients.
  std::array<float, kLongBlock> means_{};
  Index head_ = 0;
  Sight sight_{};
  ScoreTile tile_{};
  bool keys_are_finite_ = true;
  bool values_are_finite_ = true;
};

/// One query, as in decoding, with the lanes along its width. `weights` has room for every key.
void attend_singly(const KernelContext& c, const Heads& h, Index head, Index query,
                   float* weights) {
  const float* own = h.rows(c.input_tensor(kQueries), head)[query];
  const HeadRows<float> keys = h.rows(c.input_tensor(kKeys), head);
  const HeadRows<float> values = h.rows(c.input_tensor(kValues), head);
  const Sight sight = h.sight(c, head);
  float top = Sight::kHidden;
  Index end = 0;
  for (Index j = 0; j < h.keys; ++j) {
    weights[j] = Sight::kHidden;
    if (!sight.sees(query, j)) continue;
    P dot(0);
    for (Index k = 0; k < h.width; k += P::kLanes)
      dot = hn::MulAdd(P::load(own + k, h.width - k).v, P::load(keys[j] + k, h.width - k).v, dot.v);
    weights[j] = sum_of_lanes(dot) * h.scale;
    top = std::max(top, weights[j]);
    end = j + 1;
  }
  P sum(0);
  for (Index j = 0; j < end; j += P::kLanes) {
    const P weight = exp_below_one(P::load(weights + j, end - j, Sight::kHidden) - P(top));
    weight.store(weights + j, end - j);
    sum = sum + weight;
  }
  const float total = sum_of_lanes(sum);
  float* out = h.rows(c.output_tensor(0), head)[query];
  std::fill_n(out, h.value_width, 0.0F);
  for (Index j = 0; j < end; ++j) {
    const P weight(weights[j] / total);
    for (Index k = 0; k < h.value_width && weights[j] != 0; k += P::kLanes) {
      const Index left = h.value_width - k;
      P(hn::MulAdd(weight.v, P::load(values[j] + k, left).v, P::load(out + k, left).v))
          .store(out + k, left);
    }
  }
  c.output<float>(1)[(head * h.queries) + query] = top + std::log(total);
}

/// How many of `tasks` equal parts of the work repay a thread.
Index grain_of(const Heads& h, Index tasks) {
  return grain_for(h.scores.elements() / std::max<Index>(tasks, 1) * h.width / 4);
}

void attend_forward(const KernelContext& c, const Heads& h) {
  if (h.queries < kFewQueries && h.how.dropout == 0) {
    return c.parallel_for(
        h.count * h.queries, grain_for(h.keys * h.width), [&](Index i, Index last) {
          const Tensor weights = c.allocate(f32, {h.keys});
          for (; i < last; ++i)
            attend_singly(c, h, i / h.queries, i % h.queries, raw<float>(weights));
        });
  }
  const Index blocks = ceil_div(h.queries, block_of(h));
  c.parallel_for(h.count * blocks, grain_of(h, h.count * blocks), [&](Index i, Index last) {
    Tiles tiles(c, h);
    for (; i < last; ++i) tiles.forward(i / blocks, i % blocks);
  });
}

// With fewer heads than threads, each head's blocks are dealt out to parts with sums of their own.
void attend_backward(const KernelContext& c, const Heads& h, int threads) {
  constexpr Index kMostParts = 8;
  const Index blocks = ceil_div(h.queries, block_of(h));
  const Index parts = std::max<Index>(std::min({threads / h.count, blocks, kMostParts}), 1);
  std::vector<Tensor> sums{c.output_tensor(kKeys), c.output_tensor(kValues)};
  for (Index i = 2; i < 2 * parts; ++i) sums.push_back(c.allocate(f32, sums[i % 2].shape()));
  for (const Tensor& sum : sums) {
    c.parallel_for(sum.size(), kGrain, [&](Index first, Index last) {
      std::fill(raw<float>(sum) + first, raw<float>(sum) + last, 0.0F);
    });
  }
  c.parallel_for(h.count * parts, grain_of(h, h.count * parts), [&](Index i, Index last) {
    Tiles tiles(c, h);
    tiles.prepare_backward();
    for (; i < last; ++i) {
      const Index part = i % parts;
      for (Index block = part; block < blocks; block += parts)
        tiles.backward(i / parts, block, sums[2 * part], sums[(2 * part) + 1]);
    }
  });
  for (Index i = 2; i < 2 * parts; ++i) {
    float* total = raw<float>(sums[i % 2]);
    std::transform(total, total + sums[i].size(), raw<float>(sums[i]), total, std::plus());
  }
}

}  // namespace
}  // namespace freshet::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freshet::internal::cpu {

HWY_EXPORT(attend_forward);
HWY_EXPORT(attend_backward);

Kernel attention(const Signature& s) {
  return [heads = Heads(s)](const KernelContext& c) {
    HWY_DYNAMIC_DISPATCH(attend_forward)(c, heads);
  };
}

Kernel attention_gradient(const Signature& s) {
  return [heads = Heads(s), threads = s.threads](const KernelContext& c) {
    HWY_DYNAMIC_DISPATCH(attend_backward)(c, heads, threads);
  };
}

}  // namespace freshet::internal::cpu
#endif
