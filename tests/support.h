// What the tests share.
#pragma once

#include <freshet/freshet.h>
#include <freshet/testing.h>
#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

namespace fr = freshet;

using Numbers = std::vector<double>;

/// Whether the elements are `expected`, each to within `tolerance`. NaN matches NaN.
testing::AssertionResult near(const fr::Tensor& actual, const Numbers& expected,
                              double tolerance = 1e-6);
/// Whether `action` throws an fr::Error whose message has all of `parts`.
testing::AssertionResult fails_with(const std::function<void()>& action,
                                    std::initializer_list<std::string> parts);

inline testing::AssertionResult holds(const fr::testing::Result& result) {
  return testing::AssertionResult(static_cast<bool>(result)) << result.failure;
}

inline Numbers numbers(const fr::Tensor& tensor) { return tensor.to_vector<double>(); }
inline fr::Tensor floats(const std::vector<float>& values) { return values; }
inline fr::Tensor column(const std::vector<float>& values) {
  return {values, {std::ssize(values), 1}};
}
/// Values in (-1, 1) that depend only on the arguments.
fr::Tensor noise(const fr::Shape& shape, fr::DType dtype = fr::f32, unsigned seed = 1);

/// The number in that environment variable, if it is set.
std::uint64_t setting(const char* name, std::uint64_t otherwise);

/// The GPU of that number if there is one, or else that logical CPU.
std::string device(int index);

/// That many replicas: on GPUs if there are enough, and else on CPUs.
fr::Strategy replicas(int count, const fr::MirrorOptions& options = {});

/// Runs `value` in a session of its own.
fr::Tensor evaluate(const fr::Value& value, const fr::Feeds& feeds = {});

/// `body` applied `count` times to `initial`, in a while loop.
fr::Value repeat(const fr::Operand& count, const fr::Value& initial,
                 const std::function<fr::Value(const fr::Value&)>& body,
                 const fr::LoopOptions& options = {});

/// An op that passes its f32 input on after calling `action`, and claims to be slow.
fr::Value calling(const fr::Value& x, std::function<void()> action);

/// A folder that is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  TemporaryFolder(TemporaryFolder&&) = delete;
  TemporaryFolder& operator=(TemporaryFolder&&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }
  /// Gives the file's path.
  std::string write(const std::string& name, const std::string& contents) const;

 private:
  std::string path_;
};

std::string contents_of(const std::string& path);

/// An IDX file's contents, and a file's contents gzipped.
std::string idx_file(char type, const std::vector<std::uint32_t>& sizes, const std::string& data);
std::string gzipped(const std::string& contents);
