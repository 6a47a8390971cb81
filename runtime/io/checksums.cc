// Making and verifying a checkpoint's checksums.
#include "runtime/io/checksums.h"

#include <fmt/format.h>
#include <zlib.h>

#include "runtime/data/readers/file.h"

namespace freshet::internal {
namespace {

std::string checksum_key(const std::string& tensor) { return "freshet.crc32:" + tensor; }

std::string checksum(std::span<const std::byte> bytes) {
  return fmt::format("{:08x}",
                     crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

/// Of what the header says, not of its bytes, so that another library may write the file again.
std::string header_checksum(const TensorFile& file) {
  std::string text;
  for (const auto& [key, value] : file.metadata) {
    if (key != kHeaderChecksum) text += key + '\0' + value + '\0';
  }
  for (const auto& [name, tensor] : file.tensors)
    text += fmt::format("{}{}{}[{}]{}", name, '\0', to_string(tensor.dtype()),
                        fmt::join(tensor.shape(), ","), '\0');
  return checksum(std::as_bytes(std::span(text)));
}

std::string value_in(const TensorFile& file, const std::string& key) {
  return file.metadata.contains(key) ? file.metadata.at(key) : "";
}

}  // namespace

void add_checksums(TensorFile& file) {
  for (const auto& [name, tensor] : file.tensors)
    file.metadata[checksum_key(name)] = checksum(tensor.bytes());
  file.metadata[kHeaderChecksum] = header_checksum(file);
}

bool verify_checkpoint(const std::string& path, const TensorFile& file) {
  if (!file.metadata.contains(kFormat) && !file.metadata.contains(kHeaderChecksum)) return false;
  if (value_in(file, kHeaderChecksum) != header_checksum(file))
    throw Damage(path, "it is damaged: its header does not match its checksum");
  require(value_in(file, kFormat) == kVersion,
          "it has format version {}, which needs a newer Freshet",
          excerpt(value_in(file, kFormat)));
  for (const auto& [name, tensor] : file.tensors) {
    if (value_in(file, checksum_key(name)) != checksum(tensor.bytes()))
      throw Damage(path,
                   message("it is damaged: \"{}\" does not match its checksum", excerpt(name)));
  }
  for (const char* key : {kSeed, kRandomSteps}) {
    if (!integer_in<std::uint64_t>(value_in(file, key)))
      throw Damage(path, message("it has no {}", key));
  }
  return true;
}

}  // namespace freshet::internal
