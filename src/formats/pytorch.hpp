// The files of torch.save, in both forms: a zip archive, and the older run of pickles.
//
// Both hold one pickle, which describes the saved object, and flat storages, which the pickle's
// tensors are views of.
#pragma once

#include <map>
#include <string>

#include "formats/listing.hpp"
#include "formats/pickle.hpp"
#include "formats/zip.hpp"

namespace tonnage::formats {

struct TorchStorage {
  std::string key;
  /// The device that it was saved from, such as "cuda:0".
  std::string location;
  DType dtype;
  io::ByteRange range;
  /// The number of the source in which that range lies.
  std::size_t source = 0;
};

struct TorchFile {
  /// The name of a tensor that was saved by itself.
  std::string stem;
  Pickle pickle{};
  PickleValue root{};
  /// Where the object's pickle lies in `pickle.parsed()`.
  io::ByteRange pickled{};
  /// Each lies whole in the file.
  std::vector<TorchStorage> storages{};
  std::map<std::string, std::size_t, std::less<>> storage_numbers{};
  bool is_big_endian = false;
  /// As in Listing.
  std::vector<io::SourcePtr> sources{};
  /// The byte after the last that belongs to it.
  std::uint64_t end = 0;
};

bool is_pytorch(const Zip& zip);
bool starts_as_old_pytorch(std::string_view start);

enum class TensorsOf {
  a_checkpoint,  // Those that load as arrays. Of a pickled module, only its state dict.
  the_object,    // All the plain views that the rebuilt object has.
};

/// Starts the `what` of a checkpoint's tensor that lies outside its storage. That is an error if
/// the tensor is selected, even with `skip_objects`.
constexpr std::string_view damaged_tensor = "damaged: it ";

// These throw FormatError.
TorchFile read_pytorch(const Zip& zip);
TorchFile read_old_pytorch(const io::Source& source);
/// Lists each tensor under the keys and positions that lead to it, joined with dots. Two names may
/// be equal, and needn't be UTF-8.
Listing list_tensors(const TorchFile& file, TensorsOf whose = TensorsOf::a_checkpoint);

/// The encoding of a dtype such as "torch.float32", or null.
const Encoding* encoding_of_global(std::string_view global);
/// The dtype of a class such as "torch.FloatStorage", or nothing if that is no storage's class.
std::optional<DType> dtype_of_storage(std::string_view global);

}  // namespace tonnage::formats
