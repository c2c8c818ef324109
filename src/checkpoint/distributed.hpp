// Opens a folder of torch.distributed.checkpoint.
#pragma once

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// Fills `contents`, which has its name and location, from the index and the data files beside it.
/// Opens only the files, and reads only the shards' headers, that the options `key` and `only`
/// need.
void add_distributed(Contents& contents, const io::SourcePtr& index_file,
                     const OpenOptions& options);

}  // namespace tonnage::checkpoint
