// Attributes as data, and the IR as text.
#include <cmath>
#include <limits>

#include "tests/support.h"

namespace {

enum class Mode : std::uint8_t { fast, faster };
constexpr std::string_view names_of(Mode /*any*/) { return "fast faster"; }

struct Inner {
  Mode mode = Mode::fast;
  std::optional<double> limit{};
  FRESHET_FIELDS(mode, limit)
};

struct Outer {
  std::string name;
  std::vector<Inner> parts{};
  std::pair<int, bool> pair{};
  fr::Shape shape{};
  fr::DType dtype = fr::f32;
  FRESHET_FIELDS(name, parts, pair, shape, dtype)
};

TEST(Attributes, PrintCompareAndReadBackFromOneList) {
  const Outer outer{"a\"b\\\x1b\xff é", {{Mode::faster, 0.1}, {}}, {-3, true}, {2, -1}, fr::bf16};
  const fr::Attributes attributes = outer;
  EXPECT_EQ(
      attributes.text(),
      R"({name="a\x22b\x5c\x1b\xff é", parts=[{mode=faster, limit=0.1}, {mode=fast, limit=null}], )"
      "pair=[-3, true], shape=[2, -1], dtype=bf16}");
  const fr::Attributes other = Outer{"other", std::vector<Inner>(3, {Mode::faster, 2})};
  const fr::Attributes read = other.parse(attributes.text());
  EXPECT_TRUE(read == attributes);
  EXPECT_EQ(read.hash(), attributes.hash());
  EXPECT_EQ(read.get<Outer>().name, outer.name);
  EXPECT_EQ(read.get<Outer>().parts.at(0).limit, 0.1);
  EXPECT_FALSE(other == attributes);
  EXPECT_EQ(other.get<Outer>().name, "other");
}

TEST(Attributes, KeepEveryNumberAndTellTypesApart) {
  using Limits = std::numeric_limits<double>;
  for (const double number :
       {-0.0, 1.0 / 3, Limits::denorm_min(), Limits::max(), -Limits::infinity()}) {
    const auto read = fr::Attributes(0.0).parse(fr::Attributes(number).text()).get<double>();
    EXPECT_EQ(read, number);
    EXPECT_EQ(std::signbit(read), std::signbit(number));
  }
  EXPECT_TRUE(fr::Attributes(Limits::quiet_NaN()) == fr::Attributes(Limits::quiet_NaN()));
  EXPECT_FALSE(fr::Attributes(0.0) == fr::Attributes(-0.0));
  EXPECT_FALSE(fr::Attributes(1) == fr::Attributes(1.0));
  EXPECT_EQ(fr::Attributes(std::any(7)).get<int>(), 7);
}

TEST(Attributes, ThatAreNotDataEqualOnlyTheirCopies) {
  const std::function<void()> function = [] {};
  const fr::Attributes first = function;
  EXPECT_TRUE(fr::Attributes(first) == first);
  EXPECT_FALSE(fr::Attributes(function) == first);
  EXPECT_EQ(first.text(), "?");
  EXPECT_TRUE(fails_with([&] { first.parse("?"); }, {"FRESHET_FIELDS"}));
}

TEST(Attributes, DoNotTakeABasesListForTheirOwn) {
  struct More : Inner {
    int extra;
  };
  EXPECT_FALSE(fr::Attributes(More{{}, 1}) == fr::Attributes(More{{}, 2}));
}

TEST(Attributes, RefuseDamagedText) {
  const std::string text = fr::Attributes(Outer{"a\n", {{Mode::faster, 1.5}}, {}, {3}}).text();
  const fr::Attributes like = Outer{};
  for (std::size_t size = 0; size < text.size(); ++size)
    EXPECT_TRUE(fails_with([&] { like.parse(text.substr(0, size)); }, {"expected"})) << size;
  EXPECT_TRUE(fails_with([&] { like.parse(text + "}"); }, {"the end"}));
  EXPECT_TRUE(
      fails_with([] { fr::Attributes(Inner{}).parse("{mode=slow, limit=null}"); }, {"slow"}));
}

TEST(Text, ShowsNodesFramesAndEdges) {
  fr::Graph g;

  const fr::Value x = g.input("x", fr::f32, {-1, 2});
  const fr::Value flag = g.input("flag", fr::boolean, {});

  const fr::Value y = fr::cond(flag, [&] { return fr::sum(x, 1); }, [&] { return fr::max(x, 1); });
  const auto scope = g.scope("net\x1b");
  const auto device = g.device("cpu:1");
  fr::with_dependencies({flag}, y);
  EXPECT_EQ(fr::to_text(g), R"(%0 = input {name="x", split_axis=0} : f32[?, 2]
%1 = input {name="flag", split_axis=-1} : bool[]
%4 = branch(%1) : i64[]
  %2 = reduce(%0) {fold=sum, axes=[1], keep_dims=false} : f32[?]
else
  %3 = reduce(%0) {fold=max, axes=[1], keep_dims=false} : f32[?]
end
%5 = merge(%4, %2, %3) : f32[?]
%6 = group after %4
%7 = group after %1 on cpu:1  # net\x1b
%8 = identity(%5) : f32[?] after %7 on cpu:1  # net\x1b
)");
}

}  // namespace
