#pragma once

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// Opens all the files of the checkpoint at `path`, and checks their headers. They are all of one
/// save, even while other saves replace it. Of the options, it takes `variant`, `key`,
/// `skip_objects` and `remote`.
Contents open_checkpoint(const std::filesystem::path& path, const OpenOptions& options);
/// Opens a checkpoint that is one file, and lies in no store.
Contents open_checkpoint(const io::SourcePtr& file, const OpenOptions& options);

/// Opens one model in a pipeline's store.
Contents open_component(const io::StoredPath& folder, const OpenOptions& options);

/// Takes in a file, and all that it lists.
void add_file(Contents& contents, io::SourcePtr file, formats::Listing listing);

/// Opens the files that an index names, and gives null for an empty name. Messages call each a
/// `kind`, such as "shard".
std::vector<io::SourcePtr> open_listed(const Contents& contents, const io::Source& index,
                                       std::span<const std::string> names, std::string_view kind);

}  // namespace tonnage::checkpoint
