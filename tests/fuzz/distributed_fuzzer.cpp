// An input is the index of a distributed checkpoint, in a folder that has the seeds' data files.
#include <algorithm>

#include "formats/distributed_index.hpp"
#include "fuzz/checks.hpp"
#include "io/local_source.hpp"
#include "support/distributed.hpp"

namespace tonnage::fuzz {
namespace {

/// Runs the parser alone, which opens no data file, so that even a faulty one can't lead outside.
bool names_files_within_its_folder(const std::filesystem::path& index) {
  try {
    for (const std::filesystem::path file :
         formats::read_distributed_index(*io::open_local(index)).files) {
      require(file.is_relative() && std::count(file.begin(), file.end(), "..") == 0,
              "a data file lies within the index's folder");
    }
    return true;
  } catch (const FormatError&) {
    return false;
  }
}

bool write_data_files() {
  for (const auto& [name, contents] : test::distributed_files(test::small_sharded_tensors())) {
    write_input("step/" + name, contents);
  }
  return true;
}

}  // namespace

extern "C" int fuzz_distributed(const char* bytes, std::size_t size) {
  [[maybe_unused]] static const bool has_data = write_data_files();
  const std::string_view input(bytes, size);
  const std::filesystem::path index = write_input("step/.metadata", input);
  std::optional<Checkpoint> checkpoint;
  try {
    checkpoint = names_files_within_its_folder(index) ? try_to_open(index) : std::nullopt;
  } catch (const SystemError& missing_file) {
    check_refusal(missing_file);
  }
  if (!checkpoint) {
    return 0;
  }
  Data data;
  for (const auto& [name, array] : checkpoint->load()) {
    if (name == "__metadata__" || array.dtype() != DType::float32) {  // A save may refuse these.
      return 0;
    }
    data[name].assign(static_cast<const char*>(array.data()), array.nbytes());
  }
  check_checkpoint(*checkpoint, data, input);
  return 0;
}

}  // namespace tonnage::fuzz
