#include "formats/distributed.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>
#include <tuple>

#include "core/joined.hpp"
#include "formats/common.hpp"
#include "formats/pytorch.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

/// Throws if the chunk is in one of the forms that torch.save's archives don't have.
void refuse_other_serialization(const Chunk& chunk, const io::Source& file) {
  if (!chunk.extension.empty()) {
    throw FormatError(fmt::format(
        "this was saved through the extension {}, which Tonnage can't undo; load it with PyTorch",
        quote(chunk.extension)));
  }
  if (chunk.offset < file.size() && starts_as_safetensors(first_bytes(*io::part_of(
                                        file, chunk.offset, file.size() - chunk.offset)))) {
    throw FormatError(
        "this was saved with the serialization format SAFETENSORS, for which the index has no "
        "true offsets; save it with TORCH_SAVE");
  }
}

/// What the chunk's archive holds, with places in its file. A tensor by itself has no name.
Listing list_archive(const SavedValue& value, const Chunk& chunk, const io::Source& file,
                     ValueListing& found) {
  const io::SourcePtr archive = io::part_of(file, chunk.offset, chunk.bytes);
  if (!chunk.extension.empty() || !starts_as_zip(first_bytes(*archive))) {
    refuse_other_serialization(chunk, file);
    if (!value.is_tensor()) {  // A planner may store any bytes.
      return {};
    }
    throw FormatError("this is no archive of torch.save's; is the file of another save?");
  }
  const Zip zip(*archive);
  if (zip.has_deflated()) {
    throw FormatError("this archive is compressed, as none of PyTorch's is");
  }
  TorchFile saved = read_pytorch(zip);
  saved.stem.clear();
  Listing listing = list_tensors(saved);
  for (Place& place : listing.places) {
    place.file = chunk.file;
    place.offset += chunk.offset;
  }
  for (const ZipEntry& entry : zip.entries()) {
    // PyTorch writes a CRC of 0 if it was told to compute none.
    if (entry.crc != 0 && entry.range.size() != 0 && !listing.tensors.empty()) {
      const io::ByteRange range{chunk.offset + entry.range.begin, chunk.offset + entry.range.end};
      found.entries.emplace_back(chunk.file, io::StoredEntry{entry.name, range, entry.crc});
    }
  }
  return listing;
}

Listing list_chunk(const SavedValue& value, const Chunk& chunk, DataFiles files,
                   ValueListing& found) {
  const io::Source& file = *files[chunk.file];
  return naming(fmt::format("{}: {}, at byte {}", file.name(), quote(value.name), chunk.offset),
                [&] { return list_archive(value, chunk, file, found); });
}

/// A value that isn't a tensor is listed as it would be within a file of torch.save's.
ValueListing list_other_value(const SavedValue& value, DataFiles files) {
  ValueListing found;
  Listing listing = list_chunk(value, value.chunks.at(0), files, found);
  const auto is_plain = [](const LeftOut& each) { return each.kind == LeftOut::Kind::value; };
  if (listing.tensors.empty() && std::ranges::all_of(listing.left_out, is_plain)) {
    return {.left_out = {{value.name, "a value", LeftOut::Kind::value}}};
  }
  const auto add_keys = [&](std::string& name) {
    name = name.empty() ? value.name : fmt::format("{}.{}", value.name, name);
  };
  std::ranges::for_each(listing.tensors, add_keys, &TensorInfo::name);
  std::ranges::for_each(listing.left_out, add_keys, &LeftOut::name);
  found.tensors = std::move(listing.tensors);
  found.places = std::move(listing.places);
  found.left_out = std::move(listing.left_out);
  return found;
}

ValueListing left_out_tensor(const SavedValue& value, std::string what) {
  return {.left_out = {{value.name, std::move(what), LeftOut::Kind::tensor}}};
}

/// Says what a tensor is if this chunk holds anything but its shard. Empty if all is well.
std::string fault_of_shard(const Listing& shard, const TensorInfo& tensor, const Chunk& chunk) {
  const auto worst = std::ranges::max_element(shard.left_out, {}, &LeftOut::kind);
  if (worst != shard.left_out.end() && worst->kind != LeftOut::Kind::value) {
    return worst->what;
  }
  if (shard.tensors.size() != 1 || !shard.tensors[0].name.empty()) {
    return fmt::format("{}has a shard at {} that is no tensor", damaged_tensor, chunk.corner);
  }
  const TensorInfo& stored = shard.tensors[0];
  if (&stored.encoding() != &tensor.encoding()) {
    return fmt::format("a tensor that is declared as {}, and stored as {}", tensor.encoding().name,
                       stored.encoding().name);
  }
  return stored.shape == chunk.shape
             ? ""
             : fmt::format("{}declares a shard of the shape {} at {}, but stores one of {}",
                           damaged_tensor, chunk.shape, chunk.corner, stored.shape);
}

}  // namespace

// With overlaps, a small file could stand for any number of bytes.
void check_chunks_apart(std::span<const SavedValue* const> values, DataFiles files) {
  std::vector<const Chunk*> chunks;
  for (const SavedValue* const value : values) {
    for (const Chunk& chunk : value->chunks) {
      chunks.push_back(&chunk);
    }
  }
  std::ranges::sort(chunks, {}, [](const Chunk* chunk) {
    return std::tuple(chunk->file, chunk->offset, chunk->bytes);
  });
  const auto first = std::ranges::adjacent_find(chunks, [](const Chunk* one, const Chunk* next) {
    return one->file == next->file && one->bytes > next->offset - one->offset;
  });
  if (first != chunks.end()) {
    const Chunk& chunk = **std::next(first);
    naming(files[chunk.file]->name(), [&] {
      refuse_other_serialization(chunk, *files[chunk.file]);
      throw FormatError(fmt::format("the index gives byte {} to two shards", chunk.offset));
    });
  }
}

ValueListing list_skipped_value(const SavedValue& value) {
  if (!value.is_tensor()) {
    return {.left_out = {{value.name, "a value", LeftOut::Kind::value}}};
  }
  const Encoding* const encoding = encoding_of_global(value.dtype);
  if (encoding == nullptr || (value.shape.empty() && encoding->block_numbers != 1)) {
    return left_out_tensor(value, "a tensor of the dtype " + quote(value.dtype));
  }
  Shape numbers = value.shape;  // PyTorch counts the elements that hold them.
  if (!numbers.empty()) {
    numbers.back() *= encoding->block_numbers;
  }
  if (!detail::element_count(numbers, encoding->dtype)) {
    return left_out_tensor(value, "a tensor whose shape overflows the limit of 2^63 - 1 bytes");
  }
  return {{describe_tensor(value.name, *encoding, numbers)}, {{.is_skipped = true}}};
}

ValueListing list_value(const SavedValue& value, DataFiles files, const std::string& index_name) {
  if (!value.is_tensor()) {
    return list_other_value(value, files);
  }
  ValueListing found = list_skipped_value(value);
  if (found.tensors.empty()) {
    return found;
  }
  const TensorInfo& tensor = found.tensors[0];
  Place& place = found.places[0] = {};
  std::vector<detail::Joined::Piece> pieces;
  for (const Chunk& chunk : value.chunks) {
    const Listing shard = list_chunk(value, chunk, files, found);
    if (std::string fault = fault_of_shard(shard, tensor, chunk); !fault.empty()) {
      return left_out_tensor(value, std::move(fault));
    }
    place = shard.places[0];
    pieces.push_back({chunk.corner,
                      {.start = place.offset,
                       .file = static_cast<std::uint32_t>(place.file + 1),
                       .dtype = tensor.dtype,
                       .is_big_endian = place.big_endian},
                      place.layout.value_or(Layout::row_major(chunk.shape))});
  }
  auto joined = naming(fmt::format("{}: tensor {}", index_name, quote(value.name)), [&] {
    return std::make_shared<const detail::Joined>(tensor.shape, std::move(pieces));
  });
  if (value.chunks.size() > 1) {  // A tensor in one shard is as any other file's.
    place = {.file = value.chunks[0].file, .joined = std::move(joined)};
  }
  return found;
}

}  // namespace tonnage::formats
