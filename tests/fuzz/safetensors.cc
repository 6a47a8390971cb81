// Fuzzes the safetensors reader, and a checkpoint's metadata on top of it.
#include <algorithm>

#include "runtime/data/readers/file.h"
#include "runtime/io/checksums.h"
#include "tests/fuzz/harness.h"

void fuzz(std::string_view input) {
  const std::string& path = file_with(input);
  fr::TensorFile file;
  if (!succeeds([&] { file = fr::read_safetensors(path); })) return;
  const auto verify = [&] {
    fr::internal::reading(path, [&] { fr::internal::verify_checkpoint(path, file); });
  };
  succeeds(verify);
  // Mutations hardly ever get past the checksums by themselves.
  fr::internal::add_checksums(file);
  succeeds(verify);

  fr::write_safetensors(path, file);
  const fr::TensorFile again = fr::read_safetensors(path);
  const auto same_entry = [](const auto& a, const auto& b) {
    return a.first == b.first && same(a.second, b.second);
  };
  check(again.metadata == file.metadata &&
            std::ranges::equal(again.tensors, file.tensors, same_entry),
        "what is written reads back the same");
}
