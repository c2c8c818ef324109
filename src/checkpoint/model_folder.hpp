// What the library that wrote a model can load from the folder that a save writes.
//
// transformers, diffusers and PEFT each look for their own file names, and each reads only some of
// the forms that a save can write. A save that would give a folder that its library can't load, or
// would load with weights missing, is refused.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/target.hpp"

namespace tonnage::checkpoint {

/// The source's folder, if the save takes that folder's config and tokenizer along. `source` may be
/// null, here and below.
std::optional<io::StoredPath> folder_taken_along(const Contents* source, const Target& target);

/// Whether `entry` is reached through a link that leaves the model's files. The folder may be a
/// stranger's, and the link may lead to a private file.
bool links_outside(const io::StoredPath& folder, const std::filesystem::path& entry);

/// The text of the config.json that the saved folder will have, before any edit. Nothing if it will
/// have none, or if the target is no folder.
std::optional<std::string> config_of_result(const Contents* source, const Target& target);

/// Throws a ValueError, which doesn't name the target, for a result that its library can't load.
void check_loadable(const Contents* source, const Target& target, const SaveOptions& options);
/// The same for what a pipeline needs besides loadable models, and for links to other folders.
void check_pipeline(const Contents& source, const Target& target, const SaveOptions& options);

}  // namespace tonnage::checkpoint
