// The saves whose rules differ from those of `tonnage::save`.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::detail {

/// Takes a file's path as safetensors' own `save_file` does: whatever its name ends in, and even if
/// an index lists it or would be opened instead. With `has_metadata`, the header has an entry for
/// the metadata even if that is empty.
TONNAGE_API void save_file(const std::filesystem::path& path,
                           const std::map<std::string, Operand>& arrays, const SaveOptions& options,
                           bool has_metadata);

/// `save_file` as `save_async`. `gpu_budgets` is what the snapshot may take of each GPU, by index.
TONNAGE_API SaveJob save_file_async(const std::filesystem::path& path,
                                    const std::map<std::string, Operand>& arrays,
                                    const SaveOptions& options, bool has_metadata,
                                    const std::map<int, std::size_t>& gpu_budgets);

struct SaveResult {
  /// The last is the one to open.
  std::vector<std::filesystem::path> files{};
  /// The old checkpoint's files that are gone.
  std::vector<std::filesystem::path> removed{};
  /// What the option `dtype` made of each tensor, before any was quantised.
  std::vector<DType> dtypes{};
};

/// `Checkpoint::save` for a path that was typed, and may be mistyped. Unless forced, it refuses to
/// replace a folder's other checkpoint, or a file that is no checkpoint.
TONNAGE_API SaveResult convert(const Checkpoint& checkpoint, const std::filesystem::path& path,
                               const SaveOptions& options);

}  // namespace tonnage::detail
