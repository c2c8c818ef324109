#pragma once

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// Opens all the files of the checkpoint at `path`, and checks their headers. They are all of one
/// save, even while other saves replace it. Of the options, it takes `variant`, `key`,
/// `skip_objects` and `remote`.
Contents open_checkpoint(const std::filesystem::path& path, const OpenOptions& options);
/// Opens a checkpoint that is one file, and lies in no store.
Contents open_checkpoint(const io::SourcePtr& file, const OpenOptions& options);

}  // namespace tonnage::checkpoint
