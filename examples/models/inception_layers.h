// The pieces that the Inception networks are made of.
#pragma once

#include <freshet/freshet.h>

#include <initializer_list>
#include <string>

namespace examples {

/// A convolution without bias, then batch norm and ReLU.
struct Conv {
  enum Kind : std::uint8_t { same, valid, halving };

  std::string name;
  int filters;
  freshet::Size2 window;
  Kind kind = same;
};

struct InceptionLayers {
  freshet::nn::Training training;
  double epsilon = 0.001;

  /// The convolutions, one after another.
  freshet::Value operator()(freshet::Value x, std::initializer_list<Conv> convolutions) const;
};

/// 3x3 with stride 2 and no padding, as a `Conv::halving` is.
freshet::Value halving_pool(const freshet::Value& x);
/// A 3x3 average that keeps the size.
freshet::Value smoothing_pool(const freshet::Value& x, bool count_padding);
/// Along the channels.
freshet::Value join(const freshet::Values& branches);
/// A dense layer over each channel's mean.
freshet::Value classify(const freshet::Value& x, std::int64_t classes, const std::string& name,
                        const freshet::nn::Training& training, double dropout);

}  // namespace examples
