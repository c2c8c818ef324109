// What a save of torch.distributed.checkpoint replaces in its folder.
//
// Each rank first saves a data file under a name that no other save uses. The metadata is then
// committed like any single file: it lists the new data files, so it switches the folder from the
// old checkpoint to the new one, and the old data files go afterwards.
#pragma once

#include <filesystem>
#include <string>

namespace tonnage::checkpoint {

/// The old data file whose permissions a rank's new one at `path` takes. Empty if there is none,
/// and in a bucket.
std::string earlier_rank_file(const std::filesystem::path& path);

}  // namespace tonnage::checkpoint
