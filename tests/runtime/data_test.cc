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

Numbers one_pass(fr::data::Batches& batches) {
  Numbers rows;
  for (std::int64_t i = 0; i < batches.count(); ++i) {
    const std::vector<fr::Tensor> batch = batches.next();
    for (const double row : numbers(batch[0])) rows.push_back(row);
    EXPECT_EQ(numbers(batch[1]), numbers(batch[0]));
  }
  return rows;
}

TEST(Batches, EachPassHasEveryRowOnceInAnOrderThatTheSeedFixes) {
  Numbers rows(103);
  std::iota(rows.begin(), rows.end(), 0);
  const std::vector<fr::Tensor> columns{rows, fr::Tensor(rows, {103, 1}).to(fr::u8)};
  fr::data::Batches in_order(columns, {.size = 10});
  EXPECT_EQ(one_pass(in_order), rows);
  fr::data::Batches whole_only(columns, {.size = 10, .drop_remainder = true});
  EXPECT_EQ(one_pass(whole_only).size(), 100);

  fr::data::Batches shuffled(columns, {.size = 10, .shuffle = true, .seed = 5});
  fr::data::Batches unprefetched(columns,
                                 {.size = 10, .shuffle = true, .seed = 5, .prefetch = false});
  fr::data::Batches reseeded(columns, {.size = 10, .shuffle = true, .seed = 6});
  const Numbers first = one_pass(shuffled);
  const Numbers second = one_pass(shuffled);
  EXPECT_TRUE(std::ranges::is_permutation(first, rows) &&
              std::ranges::is_permutation(second, rows));
  EXPECT_NE(first, second);
  EXPECT_NE(first, one_pass(reseeded));
  EXPECT_EQ(first, one_pass(unprefetched));
  EXPECT_EQ(second, one_pass(unprefetched));
}

TEST(Batches, BadArgumentsAreErrors) {
  EXPECT_TRUE(fails_with([] { fr::data::Batches({noise({3}), noise({4})}, {}); }, {"[3] and [4]"}));
  EXPECT_TRUE(
      fails_with([] { fr::data::Batches({noise({3})}, {.size = 0}); }, {"at least one row"}));
  EXPECT_TRUE(fails_with([] { fr::data::Batches({noise({0})}, {}); }, {"0 rows"}));
}

}  // namespace
