// Reading, resizing and batching photos.
#include <filesystem>

#include "tests/image_files.h"

namespace {

namespace fs = std::filesystem;
using fr::data::ImageFolder;

class Images : public testing::Test {
 protected:
  fr::Tensor read(const std::string& contents) const {
    return fr::data::read_image(folder.write("a.jpg", contents));
  }

  TemporaryFolder folder;
};

TEST_F(Images, EveryKindOfPngBecomesRgb) {
  const auto pair = [&](const std::string& row, const PngForm& form) {
    return read(png_file(1, 2, row, form));
  };
  EXPECT_TRUE(near(pair("\1\2\3\4\5\6", {.interlaced = true}), {1, 2, 3, 4, 5, 6}, 0));
  EXPECT_TRUE(near(pair("\x80", {.colour = 0, .bits = 1}), {255, 255, 255, 0, 0, 0}, 0));
  EXPECT_TRUE(
      near(pair("\x80\x80\xff\xff", {.colour = 0, .bits = 16}), {128, 128, 128, 255, 255, 255}, 0));
  EXPECT_TRUE(near(pair("\x10", {.colour = 3, .bits = 4, .palette = "abcdef"}),
                   {100, 101, 102, 97, 98, 99}, 0));
  EXPECT_TRUE(
      near(pair(std::string("\x37\x33\7\0", 4), {.colour = 4}), {215, 215, 215, 255, 255, 255}, 0));
  EXPECT_TRUE(near(pair("\1\2\3\xff\x37\x9b\xff\x33", {.colour = 6}), {1, 2, 3, 215, 235, 255}, 0));
}

TEST_F(Images, EveryKindOfJpegBecomesRgb) {
  const auto flat = [](std::vector<int> colour) {
    return painted(9, 11, static_cast<int>(colour.size()),
                   [&](int, int, int channel) { return colour[channel]; });
  };
  EXPECT_TRUE(near(read(jpeg_file(flat({200, 100, 30}), {.progressive = true})),
                   numbers(flat({200, 100, 30})), 2));
  EXPECT_TRUE(near(read(jpeg_file(flat({77}))), numbers(flat({77, 77, 77})), 1));
  EXPECT_TRUE(near(read(jpeg_file(flat({250, 100, 0, 204}))), numbers(flat({200, 80, 0})), 2));
}

TEST_F(Images, AreTurnedUprightAsTheirExifSays) {
  const fr::Tensor stored =
      painted(16, 32, 1, [](int y, int x, int) { return 60 * ((2 * (y / 8)) + (x / 16)); });
  // The stored corners that come to the top left and the top right, in reading order from 0.
  const std::array<Numbers, 8> corners{
      {{0, 1}, {1, 0}, {3, 2}, {2, 3}, {0, 2}, {2, 0}, {3, 1}, {1, 3}}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const fr::Tensor image = read(jpeg_file(stored, {.orientation = orientation}));
    EXPECT_EQ(image.shape()[0], orientation > 4 ? 32 : 16);
    const Numbers top = numbers(image.rows(0, 1));
    EXPECT_TRUE(near(Numbers{top.front() / 60, top.back() / 60}, corners.at(orientation - 1), 0.1))
        << orientation;
  }
}

TEST_F(Images, ThatAreDamagedGiveTheCause) {
  const std::string jpeg =
      jpeg_file(painted(64, 64, 3, [](int y, int x, int c) { return y * x * (c + 7); }));
  std::string png = png_file(2, 1, "abcdef");
  EXPECT_TRUE(
      fails_with([&] { read(jpeg.substr(0, jpeg.size() / 2)); }, {"a.jpg", "Premature end"}));
  EXPECT_TRUE(fails_with([&] { read(png.substr(0, 45)); }, {"a.jpg", "cut short"}));
  png[45] ^= 1;
  EXPECT_TRUE(fails_with([&] { read(png); }, {"PNG data is damaged"}));
  EXPECT_TRUE(fails_with([&] { read("GIF89a"); }, {"neither a JPEG nor a PNG"}));
  std::string huge = jpeg;
  huge.replace(huge.find("\xff\xc0") + 5, 4, "\xf0\1\xf0\1");
  EXPECT_TRUE(fails_with([&] { read(huge); }, {"61441 by 61441 pixels"}));
}

TEST(Image, BatchesRefuseBadOptionsAtOnce) {
  const ImageFolder one{{"a"}, {"a.png"}, {0}};
  EXPECT_TRUE(fails_with([] { ImageFolder().batches(1); }, {"no images"}));
  EXPECT_TRUE(fails_with([&] { one.batches(-1); }, {"at least one row"}));
  EXPECT_TRUE(fails_with([&] { one.batches(1, {.height = -1}); }, {"224 by -1 pixels"}));
  EXPECT_TRUE(fails_with([&] { one.batches(1, {.threads = 1 << 30}); }, {"threads"}));
}

TEST(Image, IsResizedCroppedAndFlipped) {
  const fr::Tensor ramp = painted(2, 16, 1, [](int, int x, int) { return 10 * x; });
  EXPECT_TRUE(near(fr::data::resize_image(ramp, 1, 3, {{0, 5, 2, 6}}), {55, 75, 95}, 0));
  EXPECT_TRUE(near(fr::data::resize_image(ramp, 1, 2, {{0, 4, 1, 1}}), {37.5, 42.5}, 0.5));
  EXPECT_EQ(numbers(fr::data::resize_image(ramp, 2, 16)), numbers(ramp));
  const fr::Tensor stripes = painted(1, 64, 1, [](int, int x, int) { return 200 * (x % 2); });
  EXPECT_TRUE(near(fr::data::resize_image(stripes, 1, 4), Numbers(4, 100), 4));
  EXPECT_EQ(numbers(fr::data::flip_image(ramp))[0], 150);
  EXPECT_TRUE(fails_with([&] { fr::data::resize_image(ramp, 1, 1, {{0, 10, 2, 7}}); },
                         {"does not lie in"}));
}

TEST_F(Images, ThatAnEpochCouldNotReadAreRefusedByTheScan) {
  fs::create_directory(folder.path() + "/\x1b[2J");
  const std::string good =
      jpeg_file(painted(64, 64, 3, [](int y, int x, int) { return x * y % 256; }));
  folder.write("\x1b[2J/1.jpg", good);
  folder.write("\x1b[2J/2.jpg", good.substr(0, good.size() - 200));
  folder.write("\x1b[2J/3.jpg", "BM and a bitmap");
  folder.write("\x1b[2J/4.png", png_file(2, 2, std::string(12, 'x')).substr(0, 45));
  EXPECT_TRUE(fails_with([&] { ImageFolder::scan(folder.path()); },
                         {"3 of its images", "\\x1b[2J/2.jpg", "3.jpg\": it is neither", "4.png"}));
  EXPECT_EQ(ImageFolder::scan(folder.path(), {}, {.check = false}).paths.size(), 4);
}

TEST_F(Images, WithAnAdobeTransformThatLibjpegDoesNotKnowAreWhole) {
  const std::string good =
      jpeg_file(painted(8, 8, 3, [](int, int, int channel) { return 60 * channel; }));
  // An Adobe segment takes the place of the JFIF one, which is 18 bytes long.
  const std::string odd = good.substr(0, 2) +
                          std::string(
                              "\xff\xee\0\x0e"
                              "Adobe\0\x64\0\0\0\0\7",
                              16) +
                          good.substr(20);
  EXPECT_EQ(numbers(fr::data::read_image(folder.write("odd.jpg", odd))),
            numbers(fr::data::read_image(folder.write("good.jpg", good))));
}

TEST_F(Images, InFoldersAreLabelledSplitAndBatched) {
  for (const char* name : {"dogs/old", "cats", ".cache", "__MACOSX"})
    fs::create_directories(folder.path() + "/" + name);
  for (int i = 0; i < 10; ++i) {
    const std::string name = std::string(i < 4   ? "cats/"
                                         : i < 8 ? "dogs/"
                                                 : "dogs/old/") +
                             std::to_string(i);
    folder.write(name + (i % 2 == 0 ? ".JPG" : ".jpeg"),
                 jpeg_file(painted(20 + i, 300, 1,
                                   [&](int, int x, int) { return (i < 4 ? 0 : 150) + (x / 3); })));
  }
  for (const char* stray : {"README.txt", "cats/Thumbs.db", "cats/._0.JPG", ".cache/a.png"})
    folder.write(stray, "x");
  const ImageFolder all = ImageFolder::scan(folder.path());
  EXPECT_EQ(all.classes, (std::vector<std::string>{"cats", "dogs"}));
  EXPECT_EQ(all.labels, (std::vector{0, 0, 0, 0, 1, 1, 1, 1, 1, 1}));
  EXPECT_EQ(all.split(0.3).second.labels, (std::vector{0, 1, 1}));

  fr::data::ImageOptions options{
      .height = 4, .width = 4, .augment = true, .shuffle = true, .threads = 1};
  const auto second = [&](std::uint64_t pass) {
    return *all.batches(4, options).iterate(pass, 1)();
  };
  const fr::data::Element batch = second(0);
  for (int i = 0; i < 4; ++i)
    EXPECT_EQ(numbers(batch[0].rows(i, i + 1))[0] > 125, numbers(batch[1])[i] == 1);
  options.threads = 3;
  const fr::data::Iterator from_start = all.batches(4, options).iterate();
  from_start();
  EXPECT_EQ(numbers(from_start()->at(0)), numbers(batch[0]));
  options.shuffle = false;
  EXPECT_NE(numbers(second(1)[0]), numbers(second(0)[0]));

  folder.write("cats/0.JPG", "");
  EXPECT_TRUE(fails_with([&] { all.batches(4, options).iterate()(); }, {"cats/0.JPG", "empty"}));
  EXPECT_TRUE(
      fails_with([&] { ImageFolder::scan(folder.path(), {"cats"}); }, {"dogs", "no class"}));
  EXPECT_TRUE(fails_with([&] { ImageFolder::scan(folder.path() + "/cats"); },
                         {"a folder of JPEG or PNG files for each class"}));
}

}  // namespace
