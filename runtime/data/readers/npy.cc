// NumPy's .npy format: a magic string, a version, and a Python dict that describes the elements.
#include <freshet/data.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "runtime/data/readers/file.h"
#include "runtime/io/output_file.h"

namespace freshet::data {

using namespace internal;

namespace {

constexpr std::size_t kLongestHeader = 1 << 20;

std::string read_header(InputFile& file) {
  const std::string magic = file.read(8);
  if (magic.starts_with("PK"))
    fail("it is a zip archive, as .npz files are; save each array with numpy.save");
  if (magic.size() < 8 || !magic.starts_with("\x93NUMPY")) fail("it is not an NPY file");
  if (magic[6] < 1 || magic[6] > 3)
    fail("NPY version {} is not known", int{static_cast<unsigned char>(magic[6])});
  const Stored length{'u', magic[6] == 1 ? 2U : 4U};
  const std::string bytes = file.read(length.size);
  if (bytes.size() < length.size) fail("it is cut short within its header");
  const auto size = static_cast<std::size_t>(length.decode(bytes, {}).item<std::int64_t>());
  if (size > kLongestHeader) fail("its header has {} bytes; the most is {}", size, kLongestHeader);
  std::string header = file.read(size);
  if (header.size() < size) fail("it is cut short within its header");
  std::erase(header, ' ');
  std::ranges::replace(header, '"', '\'');
  return header;
}

/// What follows a key of the dict.
std::string_view entry(std::string_view header, const std::string& key) {
  const std::string start = "'" + key + "':";
  const std::size_t at = header.find(start);
  if (at == std::string_view::npos) fail("its header is damaged: it has no '{}'", key);
  require(header.rfind(start) == at, "its header is damaged: it has '{}' twice", key);
  return header.substr(at + start.size());
}

Stored stored_type(std::string_view text) {
  const std::string_view code =
      text.starts_with('\'') ? text.substr(1, text.find('\'', 1) - 1) : "";
  if (code.ends_with("V2") && code.size() == 3) return {'B', 2};  // as NumPy saves a bfloat16
  if (code.size() == 3 && std::string_view("<>|=").find(code[0]) != std::string_view::npos &&
      code[1] != 'B') {
    const Stored stored{code[1], static_cast<std::size_t>(code[2] - '0'), code[0] == '>'};
    if (stored.dtype()) return stored;
  }
  fail(
      "it holds {}; only floats, bools and integers up to int64 are read, so convert it with "
      "astype",
      code.empty() ? "records" : message("the dtype '{}'", excerpt(code)));
}

std::vector<std::int64_t> sizes_in(std::string_view text) {
  std::vector<std::int64_t> sizes;
  bool is_good = text.starts_with('(');
  for (text.remove_prefix(is_good ? 1 : 0); is_good && !text.starts_with(')');) {
    const auto [end, error] =
        std::from_chars(text.data(), text.data() + text.size(), sizes.emplace_back());
    text.remove_prefix(end - text.data());
    if (text.starts_with('L')) text.remove_prefix(1);  // Python 2's
    is_good = error == std::errc() && sizes.back() >= 0 &&
              (text.starts_with(',') || text.starts_with(')'));
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  if (!is_good) fail("its header is damaged: the shape is not a tuple of sizes");
  return sizes;
}

Tensor npy_in(InputFile file) {
  const std::string header = read_header(file);
  const Stored stored = stored_type(entry(header, "descr"));
  const std::string_view order = entry(header, "fortran_order");
  const bool by_column = order.starts_with("True");
  if (!by_column && !order.starts_with("False")) fail("its header is damaged: it gives no order");
  std::vector<std::int64_t> sizes = sizes_in(entry(header, "shape"));
  if (by_column) std::ranges::reverse(sizes);
  const Tensor tensor = file.read_rest(stored, sizes);
  std::vector<int> reversed(sizes.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return by_column ? permuted(tensor, reversed) : tensor;
}

}  // namespace

Tensor read_npy(const std::string& path) {
  return reading(path, [&] { return npy_in(InputFile(path)); });
}

void write_npy(const std::string& path, const Tensor& tensor) {
  constexpr std::size_t kAlignment = 64;
  const Tensor stored = tensor.dtype() == bf16 ? tensor.to(f32) : tensor;
  const DType dtype = stored.dtype();
  std::string sizes;
  for (const std::int64_t size : stored.shape()) sizes += message("{}, ", size);
  std::string header = std::string("\x93NUMPY\x01\0..", 10) +
                       message("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({})}}",
                               to_string(dtype).substr(0, 1), size_of(dtype), sizes);
  header.resize(((header.size() / kAlignment) + 1) * kAlignment, ' ');
  header.back() = '\n';
  header[8] = static_cast<char>(header.size() - 10);
  header[9] = static_cast<char>((header.size() - 10) >> 8U);
  replace_file(path, std::array{std::as_bytes(std::span(header)), stored.bytes()});
}

}  // namespace freshet::data
