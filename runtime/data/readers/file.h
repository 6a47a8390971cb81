// What all readers of files share: errors that name the file, limits, and gzip.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>

#include "core/tensor/message.h"
#include "runtime/data/readers/stored.h"
#include "runtime/io/damage.h"

struct gzFile_s;

namespace freshet::internal {

/// Gives `read()`. Its errors need only give the cause, and a want of memory becomes one too.
template <class F>
auto reading(const std::string& path, const F& read) try {
  return read();
} catch (const Damage&) {
  throw;
} catch (const Error& error) {
  fail("cannot read \"{}\": {}", path, error.what());
} catch (const std::bad_alloc&) {
  fail("cannot read \"{}\": out of memory", path);
}

/// The start of some text from a file, fit to be shown in a message.
std::string excerpt(std::string_view text);

/// An error for anything but a regular file, since even opening a pipe may wait for ever.
std::uint64_t size_of_file(const std::string& path);

/// Whether to allocate what a compressed file's header asks for before seeing that it is there.
constexpr bool is_believable(std::uint64_t claimed, std::uint64_t file_size) {
  return claimed <= std::max<std::uint64_t>(16 << 20, 32 * file_size);
}

/// A file that may be gzipped, for use within `reading`.
class InputFile {
 public:
  explicit InputFile(const std::string& path);

  /// Up to `limit` bytes; fewer only at the end. It allocates what is there, and not `limit`.
  std::string read(std::size_t limit);
  std::string read_rest();
  /// All that is left, which must be as much as the shape needs.
  Tensor read_rest(const Stored& stored, const Shape& shape);

 private:
  /// How many bytes it filled; all but at the end.
  std::size_t fill(std::span<char> bytes);
  /// How many bytes `read(limit)` would give.
  std::size_t count(std::size_t limit);
  void require_unpacks_to(std::uint64_t size) const;

  std::uint64_t size_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

}  // namespace freshet::internal
