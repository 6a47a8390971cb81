// What the fuzzers share.
#include "tests/fuzz/harness.h"

#include <unistd.h>
#include <zlib.h>

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "core/tensor/utf8.h"

namespace {

const std::string& scratch_path() {
  static const std::string path =
      std::filesystem::temp_directory_path() / ("fuzz-" + std::to_string(getpid()));
  return path;
}

const std::string& gzipped_file_with(std::string_view contents) {
  gzFile file = gzopen(scratch_path().c_str(), "wb1");
  gzfwrite(contents.data(), 1, contents.size(), file);
  check(gzclose(file) == Z_OK, "the scratch file can be written");
  return scratch_path();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}

void check(bool holds, const char* invariant) {
  if (holds) return;
  std::fprintf(stderr, "it does not hold that %s\n", invariant);
  std::abort();
}

const std::string& file_with(std::string_view contents) {
  std::ofstream file(scratch_path(), std::ios::binary);
  check((file << contents).flush().good(), "the scratch file can be written");
  return scratch_path();
}

bool succeeds(const std::function<void()>& read) try {
  read();
  return true;
} catch (const fr::Error& error) {
  const std::string_view text = error.what();
  const std::size_t at = text.find(scratch_path());
  check(at != std::string_view::npos, "an error names the file");
  const std::size_t length = text.size() - scratch_path().size();
  check(length < 2000 || text.find("its columns are") != std::string_view::npos,
        "an error is short");
  check(fr::internal::valid_utf8(text) == text, "an error is UTF-8");
  return false;
}

bool same(const fr::Tensor& a, const fr::Tensor& b) {
  const auto text = [](const fr::Tensor& tensor) {
    return std::string_view(reinterpret_cast<const char*>(tensor.bytes().data()),
                            tensor.bytes().size());
  };
  return a.dtype() == b.dtype() && a.shape() == b.shape() && text(a) == text(b);
}

void fuzz_array(fr::Tensor (*read)(const std::string&), std::string_view input) {
  fr::Tensor plain;
  const bool is_good = succeeds([&] { plain = read(file_with(input)); });
  if (input.starts_with("\x1f\x8b")) return;
  check(plain.size() <= std::ssize(input), "each element takes a byte of the file");
  fr::Tensor unpacked;
  check(succeeds([&] { unpacked = read(gzipped_file_with(input)); }) == is_good &&
            same(plain, unpacked),
        "gzip makes no difference");
}
