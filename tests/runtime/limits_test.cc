// The readers' limits, and files that lie about their size, in a process that is short of memory.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tests/image_files.h"

namespace {

using namespace std::string_literals;
using fr::data::read_idx;
using fr::data::read_image;
using fr::data::read_npy;
using fr::data::read_text;
using fr::data::Table;
using Reader = std::function<void(const std::string& path)>;

// The sanitizers map more memory than any cap would allow.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kCanCap = false;
#else
constexpr bool kCanCap = true;
#endif
#ifdef __OPTIMIZE__
constexpr rlim_t kCpuSeconds = kCanCap ? 5 : 100;
#else
constexpr rlim_t kCpuSeconds = 100;
#endif
constexpr std::size_t kMiB = 1 << 20;

void cap_memory(std::size_t more) {
  std::ifstream figures("/proc/self/statm");
  std::size_t data_pages = 0;
  for (int i = 0; i < 6; ++i) figures >> data_pages;
  const rlim_t most = (data_pages * getpagesize()) + more;
  const rlimit cap{most, most};
  if (kCanCap && (!figures || setrlimit(RLIMIT_DATA, &cap) != 0)) std::abort();
}

/// Whether `read` gives that error in a child that may take 100 MiB more and a few seconds.
testing::AssertionResult refuses(const Reader& read, const std::string& path,
                                 const std::string& cause) {
  const pid_t child = fork();
  if (child == 0) {
    [&]() noexcept {
      const rlimit seconds{kCpuSeconds, kCpuSeconds};
      setrlimit(RLIMIT_CPU, &seconds);
      alarm(120);
      cap_memory(100 * kMiB);
      const testing::AssertionResult result = fails_with([&] { read(path); }, {path, cause});
      std::fprintf(stderr, "%.500s", result.message());
      std::_Exit(result ? 0 : 1);
    }();
  }
  int status = -1;
  waitpid(child, &status, 0);
  return testing::AssertionResult(status == 0) << "the child's wait status is " << status;
}

void read_table(const std::string& path) { Table(path).rows(); }

std::string repeated(const std::string& text, std::size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

std::string little_endian(std::uint64_t number, std::size_t size) {
  return {reinterpret_cast<const char*>(&number), size};
}

std::string big_endian(std::uint64_t number, std::size_t size) {
  const std::string bytes = little_endian(number, size);
  return {bytes.rbegin(), bytes.rend()};
}

std::string npy(const std::string& shape) {
  const std::string header = "{'descr':'|u1','fortran_order':False,'shape':(" + shape + ")}";
  return "\x93NUMPY\2\0"s + little_endian(header.size(), 4) + header;
}

std::string safetensors(const std::string& fields) {
  const std::string header = R"({"a":{"dtype":"U8",)" + fields + "}}";
  return little_endian(header.size(), 8) + header;
}

std::string gigabyte_tensor() {
  return safetensors(R"("shape":[1000000000],"data_offsets":[0,1000000000])");
}

std::string png_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size(), 4) + body +
         big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()), 4);
}

/// Where a PNG's first chunk ends.
constexpr std::size_t kAfterIhdr = 33;

/// A PNG of one pixel that claims more.
std::string png_claiming(int height, int width) {
  const std::string png = png_file(1, 1, "abc");
  return png.substr(0, 8) +
         png_chunk("IHDR", big_endian(width, 4) + big_endian(height, 4) + png.substr(24, 5)) +
         png.substr(kAfterIhdr);
}

/// A JPEG of noise that claims to have another side.
std::string jpeg_claiming(int side, int real_side, bool progressive) {
  const fr::Tensor pixels =
      painted(real_side, real_side, 1, [](int y, int x, int) { return (y * 7919) ^ (x * x * 31); });
  std::string jpeg = jpeg_file(pixels, {.progressive = progressive});
  return jpeg.replace(jpeg.find(progressive ? "\xff\xc2" : "\xff\xc0") + 5, 4,
                      repeated(big_endian(side, 2), 2));
}

class Limits : public testing::Test {
 protected:
  /// `zeros` follow the contents, and take no room on the disk.
  std::string file(const std::string& contents, std::size_t zeros = 0,
                   const std::string& name = "file") const {
    std::string path = folder.write(name, contents);
    std::filesystem::resize_file(path, contents.size() + zeros);
    return path;
  }

  TemporaryFolder folder;
};

TEST_F(Limits, AnArrayHasEightAxes) {
  EXPECT_EQ(read_npy(file(npy(repeated("1,", 8)), 1)).shape().rank(), 8);
  EXPECT_TRUE(refuses(read_npy, file(npy(repeated("1,", 9)), 1), "at most 8 axes"));
  EXPECT_TRUE(refuses(read_idx, file(idx_file(8, std::vector(255, 1U), "x")), "at most 8 axes"));
  EXPECT_TRUE(refuses(fr::read_safetensors,
                      file(safetensors(R"("shape":[)" + repeated("1,", 8 * kMiB) + "1]")),
                      "at most 8 axes"));
}

TEST_F(Limits, SizesCannotOverflow) {
  EXPECT_TRUE(refuses(read_npy, file(npy("4294967296,4294967296")), "too many elements"));
  EXPECT_TRUE(refuses(read_npy, file(npy("18446744073709551617,"), 1), "tuple of sizes"));
  EXPECT_TRUE(refuses(read_idx, file(idx_file(8, {0, ~0U, ~0U}, "")), "too many elements"));
  EXPECT_TRUE(refuses(fr::read_safetensors, file(safetensors(R"("shape":[4294967296,4294967296])")),
                      "too many elements"));
  EXPECT_TRUE(refuses(fr::read_safetensors, file(safetensors(R"("shape":[18446744073709551615])")),
                      "whole numbers"));
}

TEST_F(Limits, HeadersHaveALengthAndADepth) {
  EXPECT_TRUE(refuses(read_npy, file("\x93NUMPY\2\0"s + little_endian(kMiB + 1, 4), 2 * kMiB),
                      "the most is 1048576"));
  EXPECT_TRUE(refuses(fr::read_safetensors, file(little_endian(100'000'001, 8), 200 * kMiB),
                      "the most is 100000000"));
  const auto nested = [&](std::size_t depth) {
    return file(safetensors(R"("shape":[0],"data_offsets":[0,0],"x":)" +
                            std::string(depth - 2, '[') + std::string(depth - 2, ']')));
  };
  EXPECT_EQ(fr::read_safetensors(nested(8)).tensors.size(), 1);
  for (const std::size_t depth : {std::size_t{9}, kMiB})
    EXPECT_TRUE(refuses(fr::read_safetensors, nested(depth), "the most is 8 levels"));
}

TEST_F(Limits, AnArraysHeaderThatLiesAllocatesNothing) {
  EXPECT_TRUE(refuses(read_npy, file(npy("1000000000,"), 900 * kMiB), "cut short"));
  EXPECT_TRUE(refuses(read_idx, file(idx_file(8, {1U << 30U}, ""), 900 * kMiB), "cut short"));
  EXPECT_TRUE(refuses(fr::read_safetensors, file(gigabyte_tensor(), 900 * kMiB), "cut short"));
  EXPECT_TRUE(refuses(fr::read_safetensors, file(little_endian(100'000'000, 8)), "cut short"));
  const std::string zeros = repeated(gzipped(std::string(kMiB, '\0')), 150);
  EXPECT_TRUE(refuses(read_npy, file(gzipped(npy("200000000,")) + zeros), "cut short"));
  // These elements widen to 4 bytes each.
  EXPECT_TRUE(
      refuses(read_idx, file(gzipped(idx_file(9, {128 * kMiB}, "")), 4 * kMiB), "cut short"));
}

TEST_F(Limits, GzipUnpacksOnlySoFar) {
  const std::string mebibyte = gzipped(std::string(kMiB, 'x'));
  EXPECT_EQ(read_npy(file(gzipped(npy("20,1048576")) + repeated(mebibyte, 20))).size(), 20 * kMiB);
  const std::string bomb = repeated(mebibyte, 1024);
  EXPECT_TRUE(refuses(read_npy, file(gzipped(npy("1024,1048576")) + bomb), "gunzip it first"));
  for (const Reader& read : {Reader(read_text), Reader(read_table), Reader(read_image)})
    EXPECT_TRUE(refuses(read, file(gzipped("\x89PNG") + bomb), "gunzip it first"));
}

TEST_F(Limits, TextsAndImagesHaveFourGibibytes) {
  const std::string path = file("\x89PNG", 4096 * kMiB);
  for (const Reader& read : {Reader(read_text), Reader(read_table), Reader(read_image)})
    EXPECT_TRUE(refuses(read, path, "over 4 GiB"));
  EXPECT_TRUE(refuses(read_image, file("a film", 1024 * kMiB), "neither a JPEG nor a PNG"));
}

TEST_F(Limits, AnImageHasSoManyPixels) {
  EXPECT_TRUE(refuses(read_image, file(png_claiming(16'000, 16'000)), "250000000 in all"));
  EXPECT_TRUE(refuses(read_image, file(png_claiming(1, 200'000'000)), "1000000 on a side"));
  EXPECT_TRUE(refuses(read_image, file(jpeg_claiming(16'000, 8, true)), "250000000 in all"));
}

TEST_F(Limits, AnImagesHeaderThatLiesAllocatesNothing) {
  EXPECT_TRUE(refuses(read_image, file(png_claiming(15'000, 15'000)), "Not enough image data"));
  const std::string start = png_file(1, 1, "abc").substr(0, kAfterIhdr);
  for (const char* chunk : {"eXIf", "tEXt", "IDAT"})
    EXPECT_TRUE(refuses(read_image, file(start + "\x7f\0\0\0"s + chunk + "MM"), "cut short"));
  for (const bool progressive : {false, true})
    EXPECT_TRUE(refuses(read_image, file(jpeg_claiming(15'000, 8, progressive)), "cut short"));
  EXPECT_TRUE(refuses(read_image, file(jpeg_claiming(15'000, 800, false)), "premature end"));
}

TEST_F(Limits, AnImageThatPacksWellIsRead) {
  const fr::Tensor grey(std::vector<std::uint8_t>(6'000'000, 77), {2000, 3000, 1});
  for (const std::string& contents :
       {jpeg_file(grey), png_file(2000, 3000, std::string(grey.size(), 77), {.colour = 0})}) {
    const fr::Tensor image = read_image(file(contents));
    EXPECT_EQ(image.shape(), fr::Shape({2000, 3000, 3}));
    EXPECT_EQ(std::ranges::count(image.data<std::uint8_t>(), 77), image.size());
  }
}

TEST_F(Limits, AJpegHasSoManyScans) {
  std::string jpeg = jpeg_claiming(8, 8, true);
  const std::size_t first = jpeg.find("\xff\xda");
  // The first scan, made to give all the bits of its coefficients, which lets it come again.
  std::string scan = jpeg.substr(first, jpeg.find("\xff\xc4", first) - first);
  scan[9] = 0;
  const auto with = [&](std::size_t scans) {
    return file(jpeg.substr(0, first) + repeated(scan, scans) + "\xff\xd9");
  };
  EXPECT_EQ(read_image(with(256)).shape()[0], 8);
  EXPECT_TRUE(refuses(read_image, with(257), "over 256 scans"));
}

TEST_F(Limits, ATableHasSoManyColumnsOfSoLongCells) {
  for (const std::string cell : {"1,", "1;"})
    EXPECT_TRUE(refuses(read_table, file(repeated(cell, 5'000'000)), "over 1000000 cells"));
  const std::string longest(16 * kMiB, 'x');
  EXPECT_EQ(Table(file("a,b\n1," + longest)).texts("b")[0].size(), longest.size());
  EXPECT_TRUE(refuses(read_table, file("a,b\n1,x" + longest), "line 2 has a cell of 16777217"));
}

TEST_F(Limits, AMessageShowsOnlyTheStartOfALongText) {
  const std::string word = "\x1b" + std::string(kMiB, 'x');
  const std::string shown = "\"\\x1b" + std::string(199, 'x') + "...\"";
  EXPECT_TRUE(fails_with([&] { Table(file("a\n" + word)).numbers({"a"}); }, {shown}));
  EXPECT_TRUE(fails_with([&] { Table(file(word + "\n1")).numbers({"a"}); }, {shown}));
}

TEST_F(Limits, OnlyRegularFilesAreOpened) {
  const std::string pipe = folder.path() + "/pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  for (const Reader& read :
       std::vector<Reader>{read_idx, read_npy, read_text, read_table, read_image,
                           fr::read_safetensors, fr::read_checkpoint}) {
    EXPECT_TRUE(refuses(read, pipe, "not a regular file"));
    EXPECT_TRUE(refuses(read, folder.path(), "Is a directory"));
  }
}

TEST_F(Limits, AGoodFileThatDoesNotFitInMemoryIsAnError) {
  if (!kCanCap) GTEST_SKIP() << "it needs the cap";
  EXPECT_TRUE(refuses(read_npy, file(npy("1073741824,"), 1024 * kMiB), "out of memory"));
  EXPECT_TRUE(refuses(read_idx, file(idx_file(8, {1U << 30U}, ""), 1024 * kMiB), "out of memory"));
  EXPECT_TRUE(refuses(read_text, file("", 1024 * kMiB), "out of memory"));
  EXPECT_TRUE(refuses(read_image, file("\x89PNG", 1024 * kMiB), "out of memory"));
  EXPECT_TRUE(refuses(read_table, file(repeated("1\n", 10 * kMiB)), "out of memory"));
  const Table table(file(repeated("1\n", 10'000)));
  const auto widen = [&](const std::string&) { table.numbers(std::vector(10'000, "1"s)); };
  EXPECT_TRUE(refuses(widen, folder.path(), "out of memory"));
}

TEST_F(Limits, ACheckpointThatDoesNotFitInMemoryIsNotPassedOver) {
  if (!kCanCap) GTEST_SKIP() << "it needs the cap";
  file("", 0, "step-1.safetensors");
  EXPECT_TRUE(refuses([&](const std::string&) { fr::Checkpoints(folder.path()).read(); },
                      file(gigabyte_tensor(), 1'000'000'000, "step-2.safetensors"),
                      "out of memory"));
}

}  // namespace
