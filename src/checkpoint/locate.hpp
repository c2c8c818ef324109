// Which file a path stands for.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/names.hpp"
#include "io/store.hpp"

namespace tonnage::checkpoint {

/// A subfolder that a pipeline's index names.
struct Component {
  std::string name;
  bool exists = false;
  bool has_weights = false;
  /// Whether it has weights of the variant that was asked for.
  bool has_variant = false;
};

struct Location {
  /// The single file, or the index of shards or of a pipeline. Links are not resolved, because
  /// shards lie beside the link to their index.
  std::filesystem::path found;
  Name name;
  /// Whether the caller gave the folder, and not a file in it.
  bool by_folder = false;
  bool variant_was_asked = false;
  std::vector<std::string> warnings{};
  /// The store in which `found` lies. Null for a caller's source, which has nothing beside it.
  io::StorePtr store{};
  /// Set for a pipeline, in which at least one has weights.
  std::vector<Component> components{};
};

/// The store that a checkpoint's path lies in.
io::StoredPath find_store(const std::filesystem::path& path, const std::string& variant,
                          const Remote& remote);

/// A folder stands for the pipeline or the checkpoint in it, and a missing file for its index, if
/// it has one.
Location locate(const io::StoredPath& stored, const std::string& variant);

/// Picks among a folder's entries what transformers or diffusers would open, or else the only
/// checkpoint. `found` is the entry. Throws a FormatError that doesn't name the folder.
Location choose_checkpoint(const std::set<std::string>& entries, const std::string& variant);

/// Whether a local folder is a model's in a Hugging Face cache, or a cache whose models share
/// blobs.
bool is_hub_cache(const std::filesystem::path& path);

}  // namespace tonnage::checkpoint
