// An input is a safetensors file or, if it starts with a brace, a header that is given its data.
#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "formats/npy.hpp"
#include "fuzz/checks.hpp"

namespace tonnage::fuzz {
namespace {

using nlohmann::json;

std::size_t data_wanted_by(const json& header) {
  std::size_t bytes = 0;
  for (const json& entry : header) {
    if (entry.contains("data_offsets")) {
      for (const json& offset : entry["data_offsets"]) {
        bytes = std::max(bytes, offset.is_number_unsigned() ? offset.get<std::size_t>() : 0);
      }
    }
  }
  return std::min<std::size_t>(bytes, 1 << 15);
}

/// Compares the listing with the header, parsed as a tree.
Data safetensors_data(std::string_view file, const Checkpoint& checkpoint) {
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof(length));
  const json header = json::parse(file.substr(sizeof(length), length));
  const std::string_view stored = file.substr(sizeof(length) + length);
  Data data;
  Metadata metadata;
  std::size_t covered = 0;
  for (const auto& [key, entry] : header.get_ref<const json::object_t&>()) {
    if (key == "__metadata__") {
      metadata = entry.is_null() ? Metadata() : entry.get<Metadata>();
      continue;
    }
    const TensorInfo& tensor = checkpoint.tensor(key);
    require(entry.at("shape") == tensor.shape_of_numbers(), "a shape is the header's");
    const std::size_t begin = entry.at("data_offsets").at(0);
    const std::size_t end = entry.at("data_offsets").at(1);
    data[key] = stored.substr(begin, end - begin);
    covered += end - begin;
  }
  require(covered == stored.size(), "the tensors cover the file");
  require(metadata == checkpoint.metadata(), "the metadata is the header's");
  return data;
}

}  // namespace

extern "C" int fuzz_safetensors(const char* bytes, std::size_t size) {
  const std::string_view input(bytes, size);
  if (input.starts_with(formats::npy_magic)) {
    return 0;
  }
  const std::string file =
      input.starts_with('{')
          ? safetensors_file(input, noise(data_wanted_by(json::parse(input, nullptr, false))))
          : std::string(input);
  if (const auto checkpoint = try_to_open(write_input("model.safetensors", file))) {
    check_checkpoint(*checkpoint, safetensors_data(file, *checkpoint), input);
  }
  return 0;
}

}  // namespace tonnage::fuzz
