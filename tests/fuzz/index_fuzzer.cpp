// An input is an index, in a folder that has a few shards. It is also tried as a pipeline's.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/model_config.hpp"
#include "formats/shard_index.hpp"
#include "fuzz/checks.hpp"
#include "io/local_source.hpp"

namespace tonnage::fuzz {
namespace {

/// The data of each shard that is sound, by its path.
std::map<std::string, Data> write_shards() {
  const std::string a = R"("a":{"dtype":"F16","shape":[2,2],"data_offsets":[0,8]})";
  const std::string b = R"("b":{"dtype":"U8","shape":[3],"data_offsets":[8,11]})";
  const std::string c = R"("c":{"dtype":"F32","shape":[],"data_offsets":[0,4]})";
  write_input("1", safetensors_file('{' + a + ',' + b + '}', "aAbBcCdDxyz"));
  write_input("2", safetensors_file(R"({"__metadata__":{"format":"pt"},)" + c + '}', "1234"));
  write_input("d/3", safetensors_file('{' + a + '}', "12345678"));
  write_input("4", safetensors_file('{' + c + '}', "cut"));
  return {{"1", {{"a", "aAbBcCdD"}, {"b", "xyz"}}},
          {"2", {{"c", "1234"}}},
          {"d/3", {{"a", "12345678"}}}};
}

/// Runs the parser alone, which opens no shard, so that even a faulty one can't lead outside.
bool names_shards_within_its_folder(const std::filesystem::path& index) {
  try {
    const formats::ShardIndex parsed = formats::read_index(*io::open_local(index));
    for (const auto& [shard, names] : parsed.shards) {
      const std::filesystem::path path = shard;
      require(path.is_relative() && std::count(path.begin(), path.end(), "..") == 0,
              "a shard lies within the index's folder");
    }
    return true;
  } catch (const FormatError& error) {
    check_refusal(error);
    return false;
  }
}

void check_components(const std::filesystem::path& index) {
  try {
    for (const std::string& name : formats::read_components(*io::open_local(index))) {
      require(!name.empty() && name != ".." && name.find('/') == std::string::npos,
              "a component is a subfolder");
    }
  } catch (const FormatError& error) {
    check_refusal(error);
  }
}

/// Follows the index, parsed as a tree.
Data indexed_data(std::string_view text, const std::map<std::string, Data>& shards) {
  const auto index = nlohmann::json::parse(text);
  Data data;
  std::set<std::string, std::greater<>> last_first;
  for (const auto& [tensor, shard] : index.at("weight_map").get<Metadata>()) {
    const std::string path = std::filesystem::path(shard).lexically_normal();
    last_first.insert(path);
    if (const Data& held = shards.at(path); held.contains(tensor)) {
      data[tensor] = held.at(tensor);
    }
  }
  for (const std::string& path : last_first) {
    data.insert(shards.at(path).begin(), shards.at(path).end());
  }
  return data;
}

}  // namespace

extern "C" int fuzz_index(const char* bytes, std::size_t size) {
  static const std::map<std::string, Data> shards = write_shards();
  const std::string_view input(bytes, size);
  const std::filesystem::path index = write_input("model.safetensors.index.json", input);
  check_components(index);
  if (!names_shards_within_its_folder(index)) {
    return 0;
  }
  std::optional<Checkpoint> checkpoint;
  try {
    checkpoint = try_to_open(index);
  } catch (const SystemError& missing_shard) {
    check_refusal(missing_shard);
  }
  if (checkpoint) {
    check_checkpoint(*checkpoint, indexed_data(input, shards), input);
  }
  return 0;
}

}  // namespace tonnage::fuzz
