// What a save's path asks for.
#pragma once

#include <filesystem>
#include <optional>
#include <tonnage/checkpoint.hpp>

#include "checkpoint/contents.hpp"
#include "formats/table.hpp"
#include "io/store.hpp"

namespace tonnage::checkpoint {

/// A caller's options, and the rules of the call that took them.
struct SaveRequest : SaveOptions {
  /// A drop-in takes a file's path as the call that it replaces does: whatever the name ends in,
  /// and even if an index lists it or would be opened instead.
  bool is_drop_in = false;
  /// Refuses, unless forced, to replace another checkpoint in a folder, or a file that is none.
  bool protects_others = false;
  /// Writes the header's entry for metadata even if there is none.
  bool has_metadata = false;
  /// Null if the file's name decides.
  const formats::Format* format = nullptr;
  /// As in Target.
  std::string like{};
};

struct Target {
  /// What the path names. Only a file leaves the rest of the checkpoint of its name alone.
  enum class Form { file, shards, folder };

  /// Null for a caller's sink, which has no folder and no name either.
  io::StorePtr store{};
  std::filesystem::path folder{};
  Name name{};
  Form form = Form::file;
  std::optional<std::size_t> shard_bytes{};
  /// Set where each new shard has the tensors of one of the source's.
  bool keeps_shards = false;
  const formats::Format* format = &formats::default_format();
  /// The entry whose permissions the new files take, if that isn't the old checkpoint's data.
  std::string like{};

  bool has_shards() const { return shard_bytes || keeps_shards; }
};

/// `source` is the checkpoint that is being saved, or null. Throws ValueError for a path that no
/// save may write.
Target choose_target(const std::filesystem::path& path, const SaveRequest& request,
                     const Contents* source);
/// Throws ValueError for a sink that can't write, and for options that need a folder.
Target choose_target(const Sink& sink, const SaveRequest& request, const Contents* source);

/// What messages call a save's target.
std::string name_of(const Sink& sink);

/// Whether the checkpoint lies in the target's folder.
bool lies_in(const Contents& source, const Target& target);

}  // namespace tonnage::checkpoint
