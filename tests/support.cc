// What the tests share.
#include "tests/support.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>

testing::AssertionResult near(const fr::Tensor& actual, const Numbers& expected, double tolerance) {
  const Numbers got = numbers(actual);
  if (got.size() != expected.size()) {
    return testing::AssertionFailure() << got.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == expected[i] || std::abs(got[i] - expected[i]) <= tolerance) continue;
    if (std::isnan(got[i]) && std::isnan(expected[i])) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << expected[i] << " +- " << tolerance;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult fails_with(const std::function<void()>& action,
                                    std::initializer_list<std::string> parts) {
  try {
    action();
  } catch (const fr::Error& error) {
    for (const std::string& part : parts) {
      if (std::string_view(error.what()).find(part) != std::string_view::npos) continue;
      return testing::AssertionFailure() << "\"" << part << "\" is not in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "there was no error";
}

fr::Tensor noise(const fr::Shape& shape, fr::DType dtype, unsigned seed) {
  std::mt19937 random(seed);
  Numbers values(shape.elements());
  for (double& value : values) value = std::uniform_real_distribution(-1.0, 1.0)(random);
  return fr::Tensor(values, shape).to(dtype);
}

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it
  return text != nullptr ? std::stoull(text) : otherwise;
}

std::string device(int index) {
  return (index < fr::gpu_count() ? "gpu:" : "cpu:") + std::to_string(index);
}

fr::Strategy replicas(int count, const fr::MirrorOptions& options) {
  std::vector<std::string> devices;
  devices.reserve(count);
  for (int i = 0; i < count; ++i)
    devices.push_back((count <= fr::gpu_count() ? "gpu:" : "cpu:") + std::to_string(i));
  return fr::mirrored(devices, options);
}

fr::Tensor evaluate(const fr::Value& value, const fr::Feeds& feeds) {
  return fr::Session(value.graph()).run({value}, feeds)[0];
}

fr::Value repeat(const fr::Operand& count, const fr::Value& initial,
                 const std::function<fr::Value(const fr::Value&)>& body,
                 const fr::LoopOptions& options) {
  return std::get<1>(fr::while_loop(
      [&](const fr::Value& i, const fr::Value&) { return i < count; },
      [&](const fr::Value& i, const fr::Value& x) { return std::tuple{i + 1, body(x)}; },
      std::tuple{initial.graph().constant(0), initial}, options));
}

fr::Value calling(const fr::Value& x, std::function<void()> action) {
  static const fr::Primitive record{
      .name = "calling",
      .infer = [](const fr::Signature& s) { return s.inputs; },
      .gradient = [](const fr::Backward& b) { return b.gradients; },
      .cpu = [](const fr::Signature& s) -> fr::Kernel {
        return [call = s.get<std::function<void()>>()](const fr::KernelContext& c) {
          call();
          std::ranges::copy(c.input_tensor(0).data<float>(), c.output<float>(0));
        };
      },
      .cost = [](const fr::Signature&) { return 1e6; },
      .traits = {.stateful = true}};
  return fr::apply(record, {x}, std::move(action))[0];
}

TemporaryFolder::TemporaryFolder()
    : path_(std::filesystem::temp_directory_path() / "freshet-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TemporaryFolder::write(const std::string& name, const std::string& contents) const {
  const std::filesystem::path file = std::filesystem::path(path_) / name;
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

std::string idx_file(char type, const std::vector<std::uint32_t>& sizes, const std::string& data) {
  std::string header{0, 0, type, static_cast<char>(sizes.size())};
  for (const std::uint32_t size : sizes) {
    for (const unsigned shift : {24U, 16U, 8U, 0U})
      header.push_back(static_cast<char>(size >> shift));
  }
  return header + data;
}

std::string gzipped(const std::string& contents) {
  const TemporaryFolder folder;
  const std::string path = folder.write("file.gz", "");
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, contents.data(), static_cast<unsigned>(contents.size()));
  gzclose(file);
  std::string zipped(std::filesystem::file_size(path), 0);
  std::ifstream(path, std::ios::binary).read(zipped.data(), std::ssize(zipped));
  return zipped;
}

std::string contents_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}
