// The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors' bytes.
#include <freshet/checkpoint.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/message.h"
#include "core/utf8.h"
#include "runtime/data/stored.h"
#include "runtime/storage/damage.h"
#include "runtime/storage/output_file.h"

namespace freshet {

using namespace internal;

namespace {

using Json = nlohmann::json;

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr const char* kMetadata = "__metadata__";

const std::map<std::string, Stored>& stored_types() {
  static const std::map<std::string, Stored> types{
      {"F64", {'f', 8}}, {"F32", {'f', 4}}, {"F16", {'f', 2}}, {"BF16", {'B', 2}},
      {"I64", {'i', 8}}, {"I32", {'i', 4}}, {"I16", {'i', 2}}, {"I8", {'i', 1}},
      {"U32", {'u', 4}}, {"U16", {'u', 2}}, {"U8", {'u', 1}},  {"BOOL", {'b', 1}}};
  return types;
}

const std::string& stored_name(DType dtype) {
  for (const auto& [name, stored] : stored_types()) {
    if (stored.dtype() == dtype && stored.size == size_of(dtype)) return name;
  }
  fail("{} cannot be stored", dtype);
}

struct Entry {
  std::string name;
  Stored stored;
  Shape shape;
  std::int64_t begin;
  std::int64_t end;
};

std::vector<std::int64_t> sizes_in(const Json& list) {
  const auto is_size = [](const Json& n) {
    return n.is_number_unsigned() && n.get<std::int64_t>() >= 0;
  };
  require(list.is_array() && std::all_of(list.begin(), list.end(), is_size),
          "sizes must be whole numbers");
  return list;
}

Entry entry_for(const std::string& name, const Json& fields) try {
  const auto type = stored_types().find(fields.at("dtype").get<std::string>());
  require(type != stored_types().end(), "its dtype {} is not supported", fields.at("dtype").dump());
  const std::vector<std::int64_t> offsets = sizes_in(fields.at("data_offsets"));
  require(offsets.size() == 2, "it needs two offsets");
  Entry entry{name, type->second, sizes_in(fields.at("shape")), offsets[0], offsets[1]};
  require(std::cmp_equal(entry.end - entry.begin, entry.shape.elements() * entry.stored.size),
          "its {} bytes do not fit its shape {}", entry.end - entry.begin, entry.shape);
  return entry;
} catch (const std::exception& error) {
  fail("the tensor \"{}\": {}", name, error.what());
}

Json parsed(const std::string& text) {
  constexpr int kDeepest = 8;
  require(text.find('\0') == std::string::npos, "its header is damaged: it has a NUL");
  std::set<std::string> names;
  // The parser would let the later of two equal names win.
  return Json::parse(text, [&](int depth, Json::parse_event_t event, const Json& value) {
    require(depth < kDeepest, "its header is nested too deeply");
    if (depth == 1 && event == Json::parse_event_t::key)
      require(names.insert(value.get<std::string>()).second, "it has {} twice", value.dump());
    return true;
  });
}

TensorFile read_contents(std::istream& file, std::uint64_t size) {
  std::string bytes;
  const auto read = [&](std::uint64_t count) -> const std::string& {
    bytes.resize(count);
    require(file.read(bytes.data(), std::ssize(bytes)).good(), "it is cut short");
    return bytes;
  };
  const auto length =
      static_cast<std::uint64_t>(Stored{'i', 8}.decode(read(8), {}).item<std::int64_t>());
  require(length <= kLongestHeader || !(bytes.starts_with("PK") || bytes.starts_with('\x80')),
          "it is a PyTorch pickle; convert it with safetensors.torch.save_file(state_dict, path)");
  require(length <= kLongestHeader, "it is not a safetensors file: its header would have {} bytes",
          length);
  require(length <= size - 8, "it is cut short within its header");
  const Json header = parsed(read(length));
  require(header.is_object(), "its header is not a JSON object");
  TensorFile result;
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.items()) {
    if (name != kMetadata) entries.push_back(entry_for(name, fields));
    if (name == kMetadata && !fields.is_null()) fields.get_to(result.metadata);
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::int64_t end = 0;
  for (const Entry& entry : entries)
    require(std::exchange(end, entry.end) == entry.begin,
            "\"{}\" overlaps another tensor or leaves a gap", entry.name);
  const auto data = static_cast<std::int64_t>(size - 8 - length);
  require(end == data, "{}: its tensors have {} bytes, and there are {}",
          end > data ? "it is cut short" : "it is too long", end, data);
  for (const Entry& entry : entries) {
    read(entry.end - entry.begin);
    require(entry.stored.kind != 'b' ||
                bytes.find_first_not_of(std::string_view("\0\1", 2)) == std::string::npos,
            "the tensor \"{}\" has a bool that is neither 0 nor 1", entry.name);
    result.tensors[entry.name] = entry.stored.decode(bytes, entry.shape);
  }
  return result;
}

}  // namespace

TensorFile read_safetensors(const std::string& path) {
  std::error_code error;
  const std::uint64_t size = std::filesystem::file_size(path, error);
  require(!error, "cannot read \"{}\": {}", path, error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read \"{}\": {}", path, std::generic_category().message(errno));
  try {
    return read_contents(file, size);
  } catch (const Json::exception& problem) {
    throw Damage(path, message("its header is damaged: {}", problem.what()));
  } catch (const Error& problem) {
    throw Damage(path, problem.what());
  }
}

void write_safetensors(const std::string& path, const TensorFile& file) {
  const auto check = [&](const std::string& text) {
    require(valid_utf8(text) == text, "cannot write \"{}\": \"{}\" is not valid UTF-8", path,
            valid_utf8(text));
  };
  require(!file.tensors.contains(kMetadata), "cannot write \"{}\": no tensor can be called {}",
          path, kMetadata);
  Json header = Json::object();
  for (const auto& [key, text] : file.metadata) {
    check(key);
    check(text);
    header[kMetadata][key] = text;
  }
  // The widest go first, so that each is aligned for a reader that maps the file.
  std::vector<std::pair<std::string, Tensor>> tensors(file.tensors.begin(), file.tensors.end());
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& entry) { return size_of(entry.second.dtype()); });
  std::vector<std::span<const std::byte>> parts(2);
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    check(name);
    const std::size_t begin =
        std::exchange(offset, offset + parts.emplace_back(tensor.bytes()).size());
    header[name] = {{"dtype", stored_name(tensor.dtype())},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, offset}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  require(length <= kLongestHeader, "cannot write \"{}\": its header would have {} bytes", path,
          length);
  parts[0] = std::as_bytes(std::span(&length, 1));
  parts[1] = std::as_bytes(std::span(text));
  replace_file(path, parts);
}

}  // namespace freshet
