// The data files of torch.distributed.checkpoint, which are runs of torch.save's archives.
//
// The index says in which range of which file each shard lies. Only the archive in that range says
// where the shard's elements start, and with which strides. So listing a tensor reads the header of
// each of its shards, and a caller leaves out the values that it doesn't need.
#pragma once

#include <span>
#include <vector>

#include "formats/distributed_index.hpp"
#include "formats/listing.hpp"
#include "io/checksum.hpp"

namespace tonnage::formats {

/// What one saved value holds.
struct ValueListing {
  /// A tensor, the tensors within another value such as a tuple, or what is left out.
  std::vector<TensorInfo> tensors{};
  std::vector<Place> places{};
  std::vector<LeftOut> left_out{};
  /// The entries of its archives that have CRCs, each with the number of its file.
  std::vector<std::pair<std::size_t, io::StoredEntry>> entries{};
};

/// The files, in the order of the index's list. Null for one that no listed value needs.
using DataFiles = std::span<const io::SourcePtr>;

/// Throws a FormatError that names the file if two of the values' chunks share bytes.
void check_chunks_apart(std::span<const SavedValue* const> values, DataFiles files);

/// Reads the headers of the value's chunks, and joins a tensor's shards. Safe from any thread.
/// Throws a FormatError that names a data file, or else `index_name`.
ValueListing list_value(const SavedValue& value, DataFiles files, const std::string& index_name);

/// Reads nothing. A tensor is listed with its shape and dtype, and its place `is_skipped`.
ValueListing list_skipped_value(const SavedValue& value);

}  // namespace tonnage::formats
