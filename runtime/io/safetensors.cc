// The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors' bytes.
#include "runtime/io/safetensors.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/tensor/utf8.h"
#include "runtime/data/readers/file.h"
#include "runtime/io/output_file.h"

namespace freshet {

using namespace internal;

namespace {

using Json = nlohmann::json;

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr int kDeepest = 8;
constexpr const char* kMetadata = "__metadata__";

const std::map<std::string, Stored>& stored_types() {
  static const std::map<std::string, Stored> types{
      {"F64", {'f', 8}}, {"F32", {'f', 4}}, {"F16", {'f', 2}}, {"BF16", {'B', 2}},
      {"I64", {'i', 8}}, {"I32", {'i', 4}}, {"I16", {'i', 2}}, {"I8", {'I', 1}},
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
  Stored stored{};
  Shape shape{};
  std::vector<std::int64_t> offsets{};
};

struct Header {
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
};

/// Takes the header as it is parsed, and refuses the first thing that is out of place. A tree of
/// JSON values would keep only the later of two equal keys, and needs memory even to be destroyed.
class HeaderReader final : public nlohmann::json_sax<Json> {
 public:
  Header header;

  bool null() override { return (depth_ == 1 && in_metadata()) || expect(Kind::null); }
  bool boolean(bool /*value*/) override { return expect(Kind::boolean); }
  bool number_integer(std::int64_t /*value*/) override { return expect(Kind::number_integer); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return expect(Kind::number_float);
  }
  bool binary(binary_t& /*value*/) override { return expect(Kind::binary); }

  bool number_unsigned(std::uint64_t value) override {
    const auto size = static_cast<std::int64_t>(value);
    expect(size >= 0 ? Kind::number_unsigned : Kind::number_float);
    if (is_in("shape")) entry_.shape.push_back(size);
    if (is_in("data_offsets")) entry_.offsets.push_back(size);
    require(entry_.offsets.size() <= 2, "it needs two offsets");
    return true;
  }

  bool string(std::string& text) override {
    expect(Kind::string);
    if (in_metadata()) header.metadata[field_] = text;
    if (!is_in("dtype")) return true;
    if (!stored_types().contains(text)) fail("its dtype \"{}\" is not supported", excerpt(text));
    entry_.stored = stored_types().at(text);
    return true;
  }

  bool key(std::string& key) override {
    if (depth_ > 2) return true;
    if (!(depth_ == 1 ? names_ : fields_).insert(key).second)
      fail("it has \"{}\" twice", excerpt(key));
    if (depth_ == 1) entry_ = {key};
    field_ = depth_ == 1 ? "" : key;
    return true;
  }

  bool start_object(std::size_t /*size*/) override { return open(Kind::object); }
  bool start_array(std::size_t /*size*/) override { return open(Kind::array); }
  bool end_array() override { return --depth_ >= 0; }
  bool end_object() override {
    if (depth_ == 2 && !in_metadata()) add_entry();
    if (--depth_ == 1) fields_.clear();
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail("its header is damaged: {}", excerpt(error.what()));
  }

  /// Where it has got to, as the start of a message.
  std::string place() const {
    if (depth_ < 2) return "";
    return in_metadata() ? "the metadata: " : message("the tensor \"{}\": ", excerpt(entry_.name));
  }

 private:
  using Kind = Json::value_t;

  bool in_metadata() const { return entry_.name == kMetadata; }
  bool is_in(std::string_view field) const { return !in_metadata() && field_ == field; }

  /// Fields that the format does not have may hold anything.
  bool expect(Kind kind) const {
    if (depth_ == 0) {
      require(kind == Kind::object, "its header is not a JSON object");
    } else if (depth_ == 1) {
      if (kind != Kind::object) fail("its \"{}\" is not a JSON object", excerpt(entry_.name));
    } else if (in_metadata() || is_in("dtype")) {
      if (kind != Kind::string) fail("its \"{}\" is not a string", excerpt(field_));
    } else if (is_in("shape") || is_in("data_offsets")) {
      require(kind == (depth_ == 2 ? Kind::array : Kind::number_unsigned),
              "its {} must be a list of whole numbers", field_);
    }
    return true;
  }

  bool open(Kind kind) {
    expect(kind);
    require(++depth_ <= kDeepest, "it is nested too deeply; the most is {} levels", kDeepest);
    return true;
  }

  void add_entry() {
    for (const char* field : {"dtype", "shape", "data_offsets"})
      require(fields_.contains(field), "it has no {}", field);
    require(entry_.offsets.size() == 2, "it needs two offsets");
    const std::int64_t bytes = entry_.offsets[1] - entry_.offsets[0];
    require(std::cmp_equal(bytes, entry_.shape.elements() * entry_.stored.size),
            "its {} bytes do not fit its shape {}", bytes, entry_.shape);
    header.entries.push_back(std::exchange(entry_, {}));
  }

  int depth_ = 0;
  Entry entry_;
  std::string field_;
  std::set<std::string> names_;
  std::set<std::string> fields_;
};

Header parsed(const std::string& text) {
  require(text.find('\0') == std::string::npos, "its header is damaged: it has a NUL");
  HeaderReader reader;
  try {
    Json::sax_parse(text, &reader);
  } catch (const Error& error) {
    fail("{}{}", reader.place(), error.what());
  }
  return std::move(reader.header);
}

/// Its entries are in the file's order, and fill the rest of the file exactly.
Header read_header(std::istream& file, std::uint64_t size) {
  const auto read = [&](std::uint64_t count) {
    std::string bytes(count, '\0');
    require(file.read(bytes.data(), std::ssize(bytes)).good(), "it is cut short");
    return bytes;
  };
  const std::string start = read(8);
  const auto length =
      static_cast<std::uint64_t>(Stored{'i', 8}.decode(start, {}).item<std::int64_t>());
  require(length <= kLongestHeader || !(start.starts_with("PK") || start.starts_with('\x80')),
          "it is a PyTorch pickle; convert it with safetensors.torch.save_file(state_dict, path)");
  require(length <= kLongestHeader,
          "it is not a safetensors file: its header would have {} bytes, and the most is {}",
          length, kLongestHeader);
  require(length + 8 <= size, "it is cut short within its header");
  Header header = parsed(read(length));
  std::ranges::sort(header.entries, {}, &Entry::offsets);
  std::int64_t end = 0;
  for (const Entry& entry : header.entries) {
    if (std::exchange(end, entry.offsets[1]) != entry.offsets[0])
      fail("\"{}\" overlaps another tensor or leaves a gap", excerpt(entry.name));
  }
  const auto data = static_cast<std::int64_t>(size - 8 - length);
  require(end == data, "{}: its tensors have {} bytes, and there are {}",
          end > data ? "it is cut short" : "it is too long", end, data);
  return header;
}

/// A want of memory must not count as Damage, or resuming would pass over a good checkpoint.
OpenFile open_contents(const std::string& path) {
  const std::uint64_t size = size_of_file(path);
  const auto file = std::make_shared<std::ifstream>(path, std::ios::binary);
  if (!*file) fail("{}", std::generic_category().message(errno));
  Header header;
  try {
    header = read_header(*file, size);
  } catch (const Error& error) {
    throw Damage(path, error.what());
  }
  OpenFile result{{}, std::move(header.metadata)};
  for (const Entry& entry : header.entries) {
    const auto read = [path, file, entry, start = file->tellg()] {
      return entry.stored.decode(entry.shape, [&](std::span<char> bytes) {
        if (!file->seekg(start + entry.offsets[0]).read(bytes.data(), std::ssize(bytes)))
          throw Damage(path, "it is cut short");
        if (entry.stored.kind == 'b' &&
            std::ranges::any_of(bytes, [](unsigned char c) { return c > 1; }))
          throw Damage(path, message("the tensor \"{}\" has a bool that is neither 0 nor 1",
                                     excerpt(entry.name)));
      });
    };
    result.items[entry.name] = {entry.shape, read};
  }
  return result;
}

}  // namespace

OpenFile internal::open_safetensors(const std::string& path) {
  return reading(path, [&] { return open_contents(path); });
}

TensorFile read_safetensors(const std::string& path) {
  return reading(path, [&] {
    const OpenFile file = open_contents(path);
    TensorFile result{.metadata = file.metadata};
    for (const auto& [name, item] : file.items) result.tensors[name] = item.read();
    return result;
  });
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
