// The IDX format: two zero bytes, a type code, a rank, 32-bit sizes, and the elements; all
// big-endian.
#include <freshet/data.h>

#include <map>

#include "runtime/data/readers/file.h"

namespace freshet::data {

using namespace internal;

namespace {

Shape read_shape(InputFile& file, std::int64_t rank) {
  const std::string sizes = file.read(4 * rank);
  require(std::ssize(sizes) == 4 * rank, "it is cut short within its header");
  try {
    return Stored{'u', 4, true}.decode(sizes, {rank}).to_vector<std::int64_t>();
  } catch (const Error& error) {
    fail("its header is damaged: {}", error.what());
  }
}

Tensor idx_in(InputFile file) {
  const std::string magic = file.read(4);
  require(!magic.empty(), "it is empty");
  require(magic.size() == 4 && magic[0] == 0 && magic[1] == 0,
          "it is not an IDX file, which starts with two zero bytes, a type and a rank");
  const Shape shape = read_shape(file, static_cast<unsigned char>(magic[3]));
  const std::map<char, Stored> types{{0x08, {'u', 1}},       {0x09, {'i', 1}},
                                     {0x0b, {'i', 2, true}}, {0x0c, {'i', 4, true}},
                                     {0x0d, {'f', 4, true}}, {0x0e, {'f', 8, true}}};
  if (!types.contains(magic[2]))
    fail("{} is not an IDX element type", internal::hex(static_cast<unsigned char>(magic[2])));
  return file.read_rest(types.at(magic[2]), shape);
}

}  // namespace

Tensor read_idx(const std::string& path) {
  return reading(path, [&] { return idx_in(InputFile(path)); });
}

}  // namespace freshet::data
