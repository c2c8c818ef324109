// What a file holds, in terms that don't depend on its format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::io {

struct Contents {
  std::vector<TensorInfo> tensors;
  std::vector<std::uint64_t> offsets;  // Where in the file each tensor's data begins.
  std::map<std::string, std::string> metadata;
};

}  // namespace tonnage::io
