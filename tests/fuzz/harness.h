// What the fuzzers share. A harness may end with a value or an fr::Error; all else is a finding.
#pragma once

#include <freshet/tensor.h>

#include <functional>
#include <string>
#include <string_view>

namespace fr = freshet;

/// Each harness defines this.
void fuzz(std::string_view input);

/// Aborts unless the invariant holds.
void check(bool holds, const char* invariant);

/// The path of this process's scratch file, which now holds `contents`.
const std::string& file_with(std::string_view contents);
/// Whether `read` returned. If it threw, the message must be short UTF-8 that names the file.
bool succeeds(const std::function<void()>& read);

/// It reads every byte, which shows the sanitizer a buffer that is smaller than its shape.
bool same(const fr::Tensor& a, const fr::Tensor& b);
/// Checks that a reader of arrays gives the same for `input` gzipped, and never more than it holds.
void fuzz_array(fr::Tensor (*read)(const std::string&), std::string_view input);
