// A safetensors file whose tensors are read when they are wanted.
#pragma once

#include <freshet/checkpoint.h>

namespace freshet::internal {

struct OpenFile {
  struct Item {
    Shape shape;
    /// Copies it once, straight into a new tensor. Call it within `reading`, one at a time.
    std::function<Tensor()> read;
  };
  std::map<std::string, Item> items;
  std::map<std::string, std::string> metadata;
};

OpenFile open_safetensors(const std::string& path);

}  // namespace freshet::internal
