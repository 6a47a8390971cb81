// The parts of a dataset, the keys of its random changes, and beginning a pass anywhere.
#include <algorithm>
#include <numeric>
#include <random>

#include "tests/support.h"

namespace {

using fr::data::Dataset;
using fr::data::Element;
using Ids = std::vector<std::int64_t>;

Dataset counting(std::optional<std::int64_t> size) {
  return Dataset::generate([](std::int64_t i) { return Element{i}; }, size);
}

Ids column_of(const Dataset& dataset, std::uint64_t pass, std::size_t column = 0,
              std::int64_t first = 0) {
  Ids all;
  for (const fr::data::Iterator next = dataset.iterate(pass, first); const auto element = next();)
    std::ranges::copy(element->at(column).data<std::int64_t>(), std::back_inserter(all));
  return all;
}

std::set<std::int64_t> set_of(const Ids& ids) { return {ids.begin(), ids.end()}; }

Element with_key(Element element, std::uint64_t key) {
  element.emplace_back(static_cast<std::int64_t>(key));
  return element;
}

TEST(DatasetParts, NeverOverlapInAnyPassAndAreStillShuffled) {
  const Dataset stream([](std::uint64_t) { return counting(40).iterate(); });
  const Dataset own_order([](std::uint64_t pass) { return counting(40).shuffle(1).iterate(pass); },
                          40);
  for (const auto& [all, is_shuffled] :
       {std::pair{counting(40).shuffle(1), true},
        {counting(40).shuffle(1, 8).map_with_key(with_key).prefetch(), true},
        {counting(40).shuffle(1).batch(2), true},
        {stream.shuffle(1, 16), true},
        {own_order, false}}) {
    for (const auto& [a, b] : {std::pair{all.skip(3), all.take(3)},
                               {all.take(15), all.skip(15)},
                               {all.shard(2, 0), all.shard(2, 1)}}) {
      std::set<std::int64_t> first;
      std::set<std::int64_t> second;
      for (std::uint64_t pass = 0; pass < 6; ++pass) {
        first.merge(set_of(column_of(a, pass)));
        second.merge(set_of(column_of(b.repeat(2), pass)));
      }
      EXPECT_EQ(first.size() + second.size(), 40);
      first.merge(second);
      EXPECT_EQ(first.size(), 40);
      EXPECT_EQ(column_of(a, 1) != column_of(a, 2), is_shuffled);
    }
  }
  EXPECT_TRUE(fails_with([] { counting(40).repeat(2).split(0.5); }, {"split it before repeat"}));
  const Dataset epoch = counting(40).shuffle(1).repeat().take(5);
  EXPECT_NE(set_of(column_of(epoch, 0)), set_of(column_of(epoch, 1)));
}

TEST(DatasetKeys, DifferForEachStageElementAndPassHoweverItIsSplit) {
  const Dataset keyed = counting(40).map_with_key(with_key).map_with_key(with_key);
  const auto later = [](const Dataset& part) {
    return part.map_with_key(with_key).map_with_key(with_key);
  };
  for (const std::vector<Dataset>& parts : std::vector<std::vector<Dataset>>{
           {keyed},
           {keyed.repeat(2)},
           {keyed.shuffle(1).split(0.5).first, keyed.shuffle(1).split(0.5).second},
           {keyed.take(10), keyed.skip(10).batch(3)},
           {later(counting(40).shard(2, 0)), later(counting(40).shard(2, 1))},
           {later(counting(40).split(0.5).first), later(counting(40).split(0.5).second)}}) {
    Ids keys;
    double agreements = 0;
    for (const Dataset& part : parts) {
      for (std::uint64_t pass = 0; pass < 10; ++pass) {
        const Ids first = column_of(part, pass, 1);
        const Ids second = column_of(part, pass, 2);
        EXPECT_EQ(first, column_of(part, pass, 1));
        for (std::size_t i = 0; i < first.size(); ++i)
          agreements += (first[i] ^ second[i]) % 2 == 0 ? 1 : 0;
        keys.insert(keys.end(), first.begin(), first.end());
        keys.insert(keys.end(), second.begin(), second.end());
      }
    }
    EXPECT_EQ(set_of(keys).size(), keys.size());
    EXPECT_NEAR(2 * agreements / static_cast<double>(keys.size()), 0.5, 0.1);  // four deviations
  }
}

/// A stream has no indices, so it takes the other path through every stage.
TEST(Dataset, RandomRecipesGiveTheSameFromAnyElementOnWithIndicesOrWithout) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<std::int64_t>(random() % bound); };
    const std::int64_t size = below(25);
    std::array recipes{counting(size),
                       Dataset([size](std::uint64_t) { return counting(size).iterate(); }, size)};
    const auto flat = [](const Element& batch) {
      return Element{batch[0].reshaped({batch[0].size()})};
    };
    for (std::int64_t stages = 1 + below(5); stages > 0; --stages) {
      const std::int64_t kind = below(9);
      const std::int64_t n = 1 + below(6);
      for (Dataset& d : recipes) {
        d = std::array{d.shuffle(n),
                       d.shuffle(1, n),
                       d.repeat(n % 3),
                       d.take(3 * n),
                       d.skip(n),
                       d.shard(n, n / 2),
                       d.map(flat).padded_batch(n).map(flat),
                       d.repeat().take(5 * n),
                       d.prefetch()}
                .at(kind);
      }
    }
    const Ids all = column_of(recipes[0], 1);
    ASSERT_EQ(all, column_of(recipes[1], 1)) << seed;
    std::int64_t count = 0;
    std::ptrdiff_t done = 0;
    for (const fr::data::Iterator next = recipes[0].iterate(1); const auto element = next();) {
      done += element->at(0).size();
      ++count;
      for (const Dataset& d : recipes)
        ASSERT_EQ(column_of(d, 1, 0, count), Ids(all.begin() + done, all.end())) << seed;
    }
    ASSERT_EQ(recipes[0].size(), count) << seed;
  }
}

TEST(Dataset, AShuffleHoldsIndicesAndNotElements) {
  int made = 0;
  const Dataset rows =
      Dataset::generate([&](std::int64_t i) { return ++made, Element{i}; }, 3'000'000);
  EXPECT_EQ(rows.shuffle(1).split(0.1).first.shuffle(2).batch(8).iterate()()->at(0).size(), 8);
  EXPECT_EQ(made, 8);
}

TEST(DatasetParts, OfAStreamStillChangeWithTheEpoch) {
  const Dataset keyed = counting(8).map_with_key(with_key);
  const Dataset wrapped([keyed](std::uint64_t pass) { return keyed.iterate(pass); });
  const Dataset part = wrapped.shard(2, 0).map_with_key(with_key);
  EXPECT_NE(column_of(part, 0, 1), column_of(part, 1, 1));
  const Dataset whole = wrapped.map_with_key(with_key);
  EXPECT_NE(column_of(whole, 0, 1), column_of(whole, 0, 2));
  const Dataset seeded([](std::uint64_t pass) { return counting({}).iterate(0, pass % 1000); });
  EXPECT_EQ(column_of(seeded.take(2), 7), (Ids{7, 8}));
}

}  // namespace
