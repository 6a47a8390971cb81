// Reading a file that may be gzipped.
#include "runtime/data/file.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace freshet::internal {

InputFile::InputFile(std::string path)
    : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), &gzclose) {
  if (file_ == nullptr) fail("{}", std::generic_category().message(errno));
}

std::string InputFile::read(std::size_t limit) {
  constexpr std::size_t kChunk = 1U << 20U;
  std::string bytes;
  while (bytes.size() < limit) {
    const std::size_t before = bytes.size();
    const std::size_t wanted = std::min(kChunk, limit - before);
    try {
      bytes.resize(before + wanted);
    } catch (const std::bad_alloc&) {
      fail("out of memory after {} bytes", before);
    }
    const int got = gzread(file_.get(), bytes.data() + before, static_cast<unsigned>(wanted));
    int status = Z_OK;
    const std::string_view reason = gzerror(file_.get(), &status);
    if (status == Z_BUF_ERROR) fail("the gzip data is cut short");
    if (status != Z_OK) {
      // zlib puts the path before its reason.
      fail("{}{}", status == Z_DATA_ERROR ? "the gzip data is damaged: " : "",
           reason.starts_with(path_) ? reason.substr(path_.size() + 2) : reason);
    }
    bytes.resize(before + got);
    if (bytes.size() < before + wanted) break;
  }
  return bytes;
}

Tensor InputFile::read_rest(const Stored& stored, const Shape& shape) {
  const std::size_t size = shape.elements() * stored.size;
  const std::string bytes = read(size + 1);
  if (bytes.size() < size)
    fail("it is cut short: its shape {} needs {} bytes of data, and it has {}", shape, size,
         bytes.size());
  if (bytes.size() > size) fail("it has more data than its shape {} holds", shape);
  return stored.decode(bytes, shape);
}

}  // namespace freshet::internal
