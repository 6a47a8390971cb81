// What all readers of files share.
#include "runtime/data/readers/file.h"

#include <sys/stat.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

#include "core/tensor/storage.h"
#include "core/tensor/utf8.h"

namespace freshet::internal {
namespace {

constexpr std::uint64_t kLargestWholeFile = std::uint64_t{4} << 30U;
/// A gzipped file may unpack to the larger of these.
constexpr std::uint64_t kUnpackedBytes = 256 << 20;
constexpr std::uint64_t kUnpackedTimes = 100;

[[noreturn]] void fail_with_code(int code) { throw Error(std::generic_category().message(code)); }

}  // namespace

std::string excerpt(std::string_view text) {
  constexpr std::size_t kShown = 200;
  return escaped(valid_utf8(text.substr(0, kShown))) + (text.size() > kShown ? "..." : "");
}

std::uint64_t size_of_file(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_with_code(errno);
  if (S_ISDIR(status.st_mode)) fail_with_code(EISDIR);
  require(S_ISREG(status.st_mode), "it is a pipe, a socket or a device, and not a regular file");
  return status.st_size;
}

InputFile::InputFile(const std::string& path)
    : size_(size_of_file(path)), file_(gzopen(path.c_str(), "rbe"), &gzclose) {
  if (file_ == nullptr) fail_with_code(errno);
}

std::size_t InputFile::fill(std::span<char> bytes) {
  const std::size_t filled = gzfread(bytes.data(), 1, bytes.size(), file_.get());
  int status = Z_OK;
  std::string_view reason = gzerror(file_.get(), &status);
  if (status == Z_OK) return filled;
  require(status != Z_BUF_ERROR, "the gzip data is cut short");
  // zlib puts the path before its reason.
  if (const auto at = reason.rfind(": "); at != std::string_view::npos)
    reason.remove_prefix(at + 2);
  fail("{}{}", status == Z_DATA_ERROR ? "the gzip data is damaged: " : "", reason);
}

void InputFile::require_unpacks_to(std::uint64_t size) const {
  require(
      size <= std::max(kUnpackedBytes, kUnpackedTimes * size_),
      "it would unpack to over {} MiB and over {} times its size; if it should, gunzip it first",
      kUnpackedBytes >> 20U, kUnpackedTimes);
}

std::size_t InputFile::count(std::size_t limit) {
  const std::uint64_t start = gztell(file_.get());
  if (gzdirect(file_.get()) != 0) return std::min(limit, std::max(size_, start) - start);
  std::string scratch(std::min<std::size_t>(limit, 1 << 16), '\0');
  std::size_t total = 0;
  while (const std::size_t more = fill({scratch.data(), std::min(scratch.size(), limit - total)}))
    require_unpacks_to(total += more);
  if (gzseek(file_.get(), static_cast<z_off_t>(start), SEEK_SET) < 0) fail_with_code(errno);
  return total;
}

std::string InputFile::read(std::size_t limit) {
  std::string bytes(count(limit), '\0');
  bytes.resize(fill(bytes));
  return bytes;
}

std::string InputFile::read_rest() {
  const std::size_t size = count(kLargestWholeFile + 1);
  require(size <= kLargestWholeFile, "it has over {} GiB, the most for a file of its kind",
          kLargestWholeFile >> 30U);
  std::string bytes(size, '\0');
  bytes.resize(fill(bytes));
  return bytes;
}

Tensor InputFile::read_rest(const Stored& stored, const Shape& shape) {
  const std::size_t size = shape.elements() * stored.size;
  const auto require_all = [&](std::size_t there) {
    require(there == size, "it is cut short: its shape {} needs {} bytes of data, and it has {}",
            shape, size, there);
  };
  const bool is_gzipped = gzdirect(file_.get()) == 0;
  if (is_gzipped) require_unpacks_to(size);
  if (!is_gzipped || !is_believable(byte_size(*stored.dtype(), shape), size_))
    require_all(count(size));
  Tensor tensor = stored.decode(shape, [&](std::span<char> bytes) { require_all(fill(bytes)); });
  char more = 0;
  require(fill({&more, 1}) == 0, "it has more data than its shape {} holds", shape);
  return tensor;
}

}  // namespace freshet::internal
