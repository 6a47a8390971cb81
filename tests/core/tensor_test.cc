// Shapes, tensors and conversion between dtypes.
#include <cmath>
#include <limits>

#include "tests/support.h"

namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();

TEST(Shape, KnowsItsSizes) {
  const fr::Shape shape{2, -1, 3};
  EXPECT_EQ(shape[-1], 3);
  EXPECT_FALSE(shape.known());
  EXPECT_EQ(shape.elements(), -1);
  EXPECT_EQ(shape.with(0, 0).elements(), 0);
  EXPECT_EQ(shape.with(1, 5).elements(), 30);
  EXPECT_EQ(fr::Shape().elements(), 1);
  EXPECT_EQ(to_string(shape), "[2, ?, 3]");
}

TEST(Shape, RefusesWhatItCannotHold) {
  EXPECT_TRUE(fails_with([] { return fr::Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; }, {"at most 8 axes"}));
  EXPECT_TRUE(fails_with([] { return fr::Shape{-2}; }, {"-2 is not a size"}));
  EXPECT_TRUE(fails_with([] { return fr::Shape{1LL << 40, 0, 1LL << 40}; }, {"too many elements"}));
  EXPECT_TRUE(fails_with([] { return fr::Shape{2}[1]; }, {"no axis 1"}));
}

TEST(Tensor, CopiesAreIndependent) {
  fr::Tensor a({1.0F, 2.0F, 3.0F, 4.0F}, {2, 2});
  const fr::Tensor copy = a;
  fr::Tensor row = a.rows(1, 2);
  a.mutable_data<float>()[0] = 9;
  row.mutable_data<float>()[0] = 7;
  EXPECT_TRUE(near(a, {9, 2, 3, 4}));
  EXPECT_TRUE(near(copy, {1, 2, 3, 4}));
  EXPECT_TRUE(near(row, {7, 4}));
}

TEST(Tensor, TakesItsDtypeFromItsValues) {
  EXPECT_EQ(fr::Tensor(1).dtype(), fr::i32);
  EXPECT_EQ(fr::Tensor(1LL).dtype(), fr::i64);
  EXPECT_EQ(fr::Tensor(1.0).dtype(), fr::f64);
  EXPECT_EQ(fr::Tensor(true).dtype(), fr::boolean);
  EXPECT_TRUE(near(fr::Tensor(std::vector{true, false}), {1, 0}));
  EXPECT_TRUE(near(fr::Tensor(fr::bf16, {3}), {0, 0, 0}));
  EXPECT_TRUE(near(fr::Tensor(fr::u8, {0, 3}), {}));
}

TEST(Tensor, MisuseIsAnError) {
  const fr::Tensor pair = floats({1, 2});
  EXPECT_TRUE(fails_with([&] { pair.data<double>(); }, {"holds f32, not f64"}));
  EXPECT_TRUE(fails_with([&] { pair.item<float>(); }, {"one element", "[2]"}));
  EXPECT_TRUE(fails_with([&] { pair.reshaped({3}); }, {"2 values do not fill", "[3]"}));
  EXPECT_TRUE(fails_with([&] { pair.rows(1, 3); }, {"no rows 1 to 3"}));
  EXPECT_TRUE(fails_with([] { return fr::Tensor(fr::f32, {-1}); }, {"every size must be known"}));
}

TEST(Tensor, RoundsToHalfPrecisionWithTiesToEven) {
  const Numbers values{1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-11 + 0x1p-40, 65519, 65520, 0x1p-25,
                       0x3p-25,     -0x1p-14,    std::nan("")};
  EXPECT_TRUE(near(fr::Tensor(values).to(fr::f16),
                   {1, 1 + 0x1p-9, 1 + 0x1p-10, 65504, kInf, 0, 0x1p-23, -0x1p-14, std::nan("")},
                   0));
  EXPECT_TRUE(near(fr::Tensor(Numbers{1 + 0x1p-8, 1 + 0x3p-8, 3.4e38, -kInf, 1e300}).to(fr::bf16),
                   {1, 1 + 0x1p-6, kInf, -kInf, kInf}, 0));
}

TEST(Tensor, EveryFiniteHalfSurvivesARoundTrip) {
  Numbers values;
  for (int exponent = -24; exponent <= 5; ++exponent) {
    for (int digits = 0; digits < 2048; ++digits) values.push_back(std::ldexp(digits, exponent));
  }
  EXPECT_TRUE(near(fr::Tensor(values).to(fr::f32).to(fr::f16), values, 0));
}

}  // namespace
