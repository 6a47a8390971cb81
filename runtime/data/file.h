// Reading a file that may be gzipped.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "core/message.h"
#include "runtime/data/stored.h"

struct gzFile_s;

namespace freshet::internal {

class InputFile {
 public:
  explicit InputFile(std::string path);

  /// Up to `limit` bytes; fewer only at the end. Memory grows with what is there, not with `limit`.
  std::string read(std::size_t limit);

  /// All that is left, which must be as much as the shape needs.
  Tensor read_rest(const Stored& stored, const Shape& shape);

  template <class... Args>
  [[noreturn]] void fail(std::string_view pattern, const Args&... args) const {
    throw Error(message("cannot read \"{}\": ", path_) + message(pattern, args...));
  }

 private:
  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

}  // namespace freshet::internal
