// Fuzzes the ONNX reader and importer. Most mutations change one field, so that the file parses.
#include <freshet/onnx.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "runtime/io/onnx/import/call.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/running.h"

// NOLINTNEXTLINE(*-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

class Mutator {
 public:
  Mutator(onnx::ModelProto& model, unsigned seed) : random_(seed) { collect(model); }

  void mutate() {
    if (fields_.empty()) return;
    const auto [parent, field] = pick(fields_);
    const auto& access = *parent->GetReflection();
    const int count = field->is_repeated() ? access.FieldSize(*parent, field) : 1;
    const int index = static_cast<int>(random_() % count);
    const bool is_message = field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
    if (!field->is_repeated()) {
      is_message || random_() % 8 == 0 ? access.ClearField(parent, field) : set(*parent, field);
      return;
    }
    // A new element takes the place of any, which then stays at the end or goes.
    if (is_message) {
      access.AddMessage(parent, field)->CopyFrom(access.GetRepeatedMessage(*parent, field, index));
    } else {
      set(*parent, field);
    }
    access.SwapElements(parent, field, index, count);
    for (int gone = pick<int>({0, is_message ? 0 : 1, is_message ? 2 : 1, 2}); gone > 0; --gone)
      access.RemoveLast(parent, field);
  }

 private:
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }

  void collect(Message& parent) {
    const auto& access = *parent.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    access.ListFields(parent, &fields);
    for (const FieldDescriptor* field : fields) {
      fields_.emplace_back(&parent, field);
      const bool is_list = field->is_repeated();
      for (int i = 0; i < (is_list ? access.FieldSize(parent, field) : 1); ++i) {
        if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE)
          collect(is_list ? *access.MutableRepeatedMessage(&parent, field, i)
                          : *access.MutableMessage(&parent, field));
        if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING)
          words_.push_back(is_list ? access.GetRepeatedString(parent, field, i)
                                   : access.GetString(parent, field));
      }
    }
  }

  std::int64_t number() {
    if (random_() % 8 > 0) return static_cast<std::int64_t>(random_() % 15) - 3;
    return pick<std::int64_t>(
        {INT64_MIN, INT32_MIN, -9, 16, 1 << 24, INT32_MAX, 1LL << 56, INT64_MAX});
  }

  std::string text(const Message& parent, const FieldDescriptor* field) {
    if (field->name() == "op_type") {
      const auto& all = fr::internal::onnx::translators();
      return std::string(std::next(all.begin(), static_cast<int>(random_() % all.size()))->first);
    }
    if (field->name() != "raw_data") return pick(words_);
    std::string bytes = parent.GetReflection()->GetString(parent, field);
    const std::int64_t element = number();
    if (bytes.size() >= 8)
      bytes.replace(random_() % (bytes.size() / 8) * 8, 8, reinterpret_cast<const char*>(&element),
                    8);
    return bytes;
  }

  /// Or appends, to a list.
  void set(Message& parent, const FieldDescriptor* field) {
    using R = google::protobuf::Reflection;
    const auto put = [&](auto one, auto more, auto value) {
      (parent.GetReflection()->*(field->is_repeated() ? more : one))(&parent, field, value);
    };
    const auto real = pick<float>({0, -1, 0.5, 2, 1e-30F, 1e30F, INFINITY, NAN});
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return put(&R::SetInt32, &R::AddInt32, static_cast<int>(number()));
      case FieldDescriptor::CPPTYPE_INT64:
        return put(&R::SetInt64, &R::AddInt64, number());
      case FieldDescriptor::CPPTYPE_UINT64:
        return put(&R::SetUInt64, &R::AddUInt64, number());
      case FieldDescriptor::CPPTYPE_FLOAT:
        return put(&R::SetFloat, &R::AddFloat, real);
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return put(&R::SetDouble, &R::AddDouble, real);
      case FieldDescriptor::CPPTYPE_ENUM:
        return put(&R::SetEnumValue, &R::AddEnumValue, static_cast<int>(random_() % 2));
      default:
        return put(&R::SetString, &R::AddString, text(parent, field));
    }
  }

  std::minstd_rand random_;
  std::vector<std::pair<Message*, const FieldDescriptor*>> fields_;
  std::vector<std::string> words_{""};
};

}  // namespace

// NOLINTNEXTLINE(*-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  onnx::ModelProto model;
  if (seed % 8 == 0 || !model.ParseFromArray(data, static_cast<int>(size)))
    return LLVMFuzzerMutate(data, size, most);
  Mutator(model, seed).mutate();
  const std::string bytes = model.SerializeAsString().substr(0, most);
  std::ranges::copy(bytes, data);
  return bytes.size();
}

void fuzz(std::string_view input) {
  const std::string& path = file_with(input);
  const std::size_t variant = std::hash<std::string_view>()(input);
  fr::Graph graph;
  fr::Interface interface;
  fr::OnnxOptions options;
  if (variant % 4 == 1) options.training = true;
  if (succeeds([&] { interface = fr::import_onnx(graph, path, options); }))
    exercise(graph, interface, variant / 4);
}
