// Text files, for the readers that work on UTF-8.
#pragma once

#include <string>

namespace freshet::internal {

/// `read_text` without the four bytes for each character, for use within `reading`.
std::string read_utf8(const std::string& path);

}  // namespace freshet::internal
