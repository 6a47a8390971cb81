// File readers and batches.
#include <algorithm>
#include <numeric>

#include "tests/support.h"

namespace {

using namespace std::string_literals;

TEST(Idx, ReadsEachElementTypeGzippedOrNot) {
  const TemporaryFolder folder;
  const std::string bytes = idx_file(0x08, {2, 1, 2}, "\x01\x02\x03\xff");
  for (const std::string& contents : {bytes, gzipped(bytes)}) {
    const fr::Tensor tensor = fr::data::read_idx(folder.write("file", contents));
    EXPECT_EQ(to_string(fr::Type{tensor.dtype(), tensor.shape()}), "u8[2, 1, 2]");
    EXPECT_TRUE(near(tensor, {1, 2, 3, 255}));
  }
  for (const auto& [type, data, value] : {std::tuple{0x09, "\xfe"s, -2.0},
                                          {0x0b, "\xff\x00"s, -256},
                                          {0x0c, "\x00\x01\x00\x02"s, 65538},
                                          {0x0d, "\x3f\xc0\x00\x00"s, 1.5},
                                          {0x0e, "\xc0\x04\0\0\0\0\0\0"s, -2.5}}) {
    EXPECT_TRUE(
        near(fr::data::read_idx(folder.write("file", idx_file(static_cast<char>(type), {1}, data))),
             {value}));
  }
}

TEST(Idx, DamageGivesTheFileAndTheCause) {
  const TemporaryFolder folder;
  const std::string good = idx_file(0x08, {1000}, std::string(1000, 'x'));
  const std::string zipped = gzipped(good);
  std::string wrong_checksum = zipped;
  wrong_checksum[zipped.size() - 6] ^= 1;
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "it is empty"},
           {"<html>", "not an IDX file"},
           {good.substr(0, 6), "cut short within its header"},
           {good.substr(0, 500), "needs 1000 bytes of data, and it has 492"},
           {good + "x", "more data than"},
           {idx_file(0x42, {1}, "x"), "0x42 is not an IDX element type"},
           {idx_file(0x08, {1U << 31U, 1U << 20U}, "x"), "cut short"},
           {idx_file(0x08, {1U << 31U, 1U << 31U}, "x"), "header is damaged"},
           {zipped.substr(0, zipped.size() / 2), "gzip data is cut short"},
           {zipped.substr(0, zipped.size() - 2), "gzip data is cut short"},
           {wrong_checksum, "gzip data is damaged"}}) {
    const std::string path = folder.write("data.idx", contents);
    EXPECT_TRUE(fails_with([&] { fr::data::read_idx(path); }, {path, cause}));
  }
  EXPECT_TRUE(
      fails_with([&] { fr::data::read_idx(folder.path() + "/none"); }, {"none", "No such file"}));
  EXPECT_TRUE(
      fails_with([&] { fr::data::read_idx(folder.path()); }, {folder.path(), "Is a directory"}));
}

TEST(Text, ReadsTheSameHoweverItWasSaved) {
  const TemporaryFolder folder;
  const std::string utf8 = "a\xc3\xa9\n\xe2\x82\xac\xf0\x9f\x8c\x8a\n";
  for (const std::string& contents :
       {utf8, "\xef\xbb\xbf" + utf8, gzipped(utf8), "a\xc3\xa9\r\n\xe2\x82\xac\xf0\x9f\x8c\x8a\r"s,
        "\xff\xfe\x61\0\xe9\0\r\0\n\0\xac\x20\x3c\xd8\x0a\xdf\n\0"s,
        "\xfe\xff\0\x61\0\xe9\0\n\x20\xac\xd8\x3c\xdf\x0a\0\n"s}) {
    const std::u32string text = fr::data::read_text(folder.write("text", contents));
    EXPECT_TRUE(text == U"a\u00e9\n\u20ac\U0001f30a\n");
    EXPECT_EQ(fr::data::to_utf8(text), utf8);
  }
}

TEST(Text, WhatIsNotTextGivesTheLine) {
  const TemporaryFolder folder;
  for (const char* bad : {"caf\xe9 au lait", "\xc0\xaf", "\xed\xa0\x80", "\xe2\x82", "\x80"}) {
    EXPECT_TRUE(
        fails_with([&] { fr::data::read_text(folder.write("notes.txt", "one\r\n"s + bad)); },
                   {"notes.txt", "line 2 is not valid UTF-8"}));
  }
  EXPECT_TRUE(
      fails_with([&] { fr::data::read_text(folder.write("a.bin", "a\0b"s)); }, {"a.bin", "NUL"}));
}

using fr::data::Dataset;
using fr::data::Element;

Numbers one_pass(const Dataset& dataset, std::uint64_t pass = 0) {
  Numbers rows;
  std::int64_t count = 0;
  const fr::data::Iterator next = dataset.iterate(pass);
  for (; const std::optional<Element> element = next(); ++count) {
    for (const double row : numbers(element->front())) rows.push_back(row);
    EXPECT_EQ(numbers(element->back()), numbers(element->front()));
  }
  EXPECT_FALSE(next().has_value());
  EXPECT_EQ(dataset.size().value_or(count), count);
  return rows;
}

Dataset counting(std::optional<std::int64_t> size) {
  return Dataset::generate([](std::int64_t i) { return Element{i}; }, size);
}

TEST(Dataset, EachPassHasEveryRowOnceInAnOrderThatTheSeedFixes) {
  Numbers rows(103);
  std::iota(rows.begin(), rows.end(), 0);
  const Dataset all = Dataset::from_tensors({rows, fr::Tensor(rows, {103, 1}).to(fr::u8)});
  EXPECT_EQ(one_pass(all.batch(10)), rows);
  EXPECT_EQ(one_pass(all.batch(10, true)).size(), 100);
  const Dataset shuffled = all.shuffle(5).batch(10);
  const Numbers first = one_pass(shuffled);
  const Numbers second = one_pass(shuffled, 1);
  EXPECT_TRUE(std::ranges::is_permutation(first, rows) &&
              std::ranges::is_permutation(second, rows));
  EXPECT_NE(first, second);
  EXPECT_NE(first, one_pass(all.shuffle(6)));
  EXPECT_EQ(second, one_pass(shuffled.prefetch(), 1));
  const Numbers twice = one_pass(all.shuffle(5).repeat(2));
  EXPECT_FALSE(std::equal(twice.begin(), twice.begin() + 103, twice.begin() + 103));
}

TEST(Dataset, StepsCompose) {
  const auto doubled = [](Element element) { return Element{element[0].item<int>() * 2}; };
  EXPECT_EQ(one_pass(counting(3).map(doubled).repeat(2)), (Numbers{0, 2, 4, 0, 2, 4}));
  EXPECT_EQ(one_pass(counting(2).repeat().batch(3).take(2)), (Numbers{0, 1, 0, 1, 0, 1}));
  EXPECT_EQ(one_pass(counting({}).skip(5).take(2)), (Numbers{5, 6}));
  EXPECT_EQ(one_pass(counting(8).shard(3, 1)), (Numbers{1, 4, 7}));
  EXPECT_EQ(one_pass(counting(8).shard(3, 2)), (Numbers{2, 5}));
  EXPECT_EQ(one_pass(counting(0).repeat().prefetch()), Numbers());
  EXPECT_LT(std::ranges::max(one_pass(counting({}).shuffle(1, 4).take(10))), 13);
}

TEST(Dataset, APaddedBatchIsAsLongAsItsLongestSequence) {
  const auto make = [](std::int64_t i) {
    return fr::data::Element{fr::Tensor(std::vector<int>(2 * i, 7), {i, 2}), i};
  };
  const fr::data::Dataset sequences = fr::data::Dataset::generate(make, 4);
  const fr::data::Iterator next = sequences.padded_batch(3, -1).iterate();
  const fr::data::Element first = *next();
  EXPECT_EQ(first[0].shape(), (fr::Shape{3, 2, 2}));
  EXPECT_TRUE(near(first[0], {-1, -1, -1, -1, 7, 7, -1, -1, 7, 7, 7, 7}));
  EXPECT_TRUE(near(first[1], {0, 1, 2}));
  EXPECT_EQ(next()->at(0).shape(), (fr::Shape{1, 3, 2}));
  EXPECT_TRUE(fails_with([&] { sequences.batch(2).iterate()(); }, {"padded_batch"}));
  EXPECT_TRUE(
      fails_with([&] { sequences.padded_batch(2, 0.5).iterate()(); }, {"of i32, with 0.5"}));
}

TEST(Dataset, ASplitsPartsNeverShareAnElement) {
  const auto [train, held_out] = counting(20).shuffle(1).split(0.25);
  Numbers all = one_pass(train, 3);
  EXPECT_EQ(all.size(), 15);
  for (const double row : one_pass(held_out, 7)) all.push_back(row);
  EXPECT_TRUE(std::ranges::is_permutation(all, one_pass(counting(20))));
}

TEST(Dataset, BadArgumentsAndFailingGeneratorsAreErrors) {
  EXPECT_TRUE(fails_with([] { Dataset::from_tensors({noise({3}), noise({4})}); }, {"[3] and [4]"}));
  EXPECT_TRUE(fails_with([] { counting(3).batch(0); }, {"at least one row"}));
  EXPECT_TRUE(fails_with([] { counting({}).shuffle(1); }, {"buffer size"}));
  EXPECT_TRUE(fails_with([] { counting(3).split(0.1); }, {"leaves one part empty"}));
  EXPECT_TRUE(fails_with([] { counting(3).shard(2, 2); }, {"no shard 2 of 2"}));
  const Dataset ragged =
      Dataset::generate([](std::int64_t i) { return Element{noise({1 + (i / 3)})}; });
  const fr::data::Iterator next = ragged.batch(2).prefetch().iterate();
  EXPECT_TRUE(next().has_value());
  EXPECT_TRUE(fails_with([&] { next(); }, {"cannot batch column 0", "f32[1]", "f32[2]"}));
}

TEST(Dataset, NegativeSizesAreErrors) {
  EXPECT_TRUE(fails_with([] { counting(-1); }, {"cannot have -1 elements"}));
  EXPECT_TRUE(fails_with([] { counting(3).take(-1); }, {"cannot take -1"}));
  EXPECT_TRUE(fails_with([] { counting(3).skip(-1); }, {"cannot skip -1"}));
  EXPECT_TRUE(fails_with([] { counting(3).repeat(-1); }, {"-1 times"}));
  EXPECT_TRUE(fails_with([] { counting(3).shuffle(1, 0); }, {"a buffer of 0"}));
  EXPECT_TRUE(fails_with([] { counting(3).iterate(0, -1); }, {"element -1"}));
}

TEST(Dataset, EmptyAndMovedFromHandlesAreErrors) {
  std::vector moved{counting(3)};
  const Dataset taken = std::move(moved[0]);
  EXPECT_TRUE(fails_with([&] { moved[0].iterate(); }, {"Dataset has been moved from"}));
  EXPECT_TRUE(fails_with([&] { moved[0].batch(2); }, {"Dataset has been moved from"}));
  EXPECT_TRUE(fails_with([] { fr::data::Iterator()(); }, {"Iterator is empty"}));
  const Dataset hollow([](std::uint64_t) { return fr::data::Iterator(); });
  EXPECT_TRUE(fails_with([&] { hollow.iterate()(); }, {"Iterator is empty"}));
  EXPECT_TRUE(fails_with([&] { taken.map(nullptr); }, {"needs a function"}));
}

TEST(Dataset, AnIteratorOutlivesIt) {
  const fr::data::Iterator next =
      Dataset::from_tensors({floats({7, 7, 7})}).shuffle(1).repeat(2).batch(4).prefetch().iterate();
  EXPECT_TRUE(near(next()->at(0), {7, 7, 7, 7}));
  EXPECT_TRUE(near(next()->at(0), {7, 7}));
}

TEST(Dataset, WhatAFunctionThrowsIsAnErrorThatEndsThePass) {
  const Dataset failing = counting(9).map([](Element element) {
    if (element[0].item<int>() == 3) throw std::out_of_range("no three");
    return element;
  });
  for (const Dataset& dataset : {failing.batch(2), failing.batch(2).prefetch()}) {
    const fr::data::Iterator next = dataset.iterate();
    EXPECT_TRUE(near(next()->at(0), {0, 1}));
    for (int call = 0; call < 2; ++call)
      EXPECT_TRUE(fails_with([&] { next(); }, {"a dataset's function failed: no three"}));
  }
  const Dataset odd([](std::uint64_t) -> fr::data::Iterator { throw 1; });
  EXPECT_TRUE(fails_with([&] { odd.iterate(); }, {"not a std::exception"}));
}

}  // namespace
