#include "formats/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory_resource>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/json.hpp"
#include "formats/safetensors_header.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

constexpr std::size_t length_bytes = 8;

/// `start` is the file's first bytes.
std::size_t header_length(std::string_view start, std::uint64_t file_size) {
  if (start.size() < length_bytes) {
    throw FormatError(fmt::format(
        "the file has {} bytes, too few for a safetensors header; is the download complete?",
        file_size));
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > max_header_bytes) {
    if (length > UINT32_MAX || start.substr(length_bytes, 1) != "{") {
      refuse_other_format(start, "safetensors");
    }
    throw FormatError(fmt::format(
        "the header claims {} bytes, over the limit of 100 MB; is this a safetensors file?",
        length));
  }
  if (length > file_size - length_bytes) {
    refuse_truncated("the header", length + length_bytes, file_size);
  }
  return length;
}

const Encoding& encoding_of_entry(const HeaderEntry& entry) {
  for (const Encoding& encoding : Encoding::all()) {
    if (!entry.dtype.empty() && entry.dtype == encoding.safetensors_name) {
      return encoding;
    }
  }
  throw FormatError(
      fmt::format("tensor {} has the unknown dtype {}", quote(entry.name), quote(entry.dtype)));
}

/// Checks an entry by itself.
TensorInfo describe(const HeaderEntry& entry) {
  TensorInfo tensor = describe_tensor(entry.name, encoding_of_entry(entry), entry.shape);
  const auto& offsets = entry.data_offsets;
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > detail::max_bytes) {
    throw FormatError(fmt::format("tensor {}: data_offsets {} is not a range of a file",
                                  quote(entry.name), offsets));
  }
  if (tensor.nbytes != offsets[1] - offsets[0]) {
    throw FormatError(fmt::format(
        "tensor {}: shape {} of {} needs {} bytes, but its offsets hold {}", quote(entry.name),
        entry.shape, entry.dtype, tensor.nbytes, offsets[1] - offsets[0]));
  }
  return tensor;
}

/// In file order, by the offsets at which they begin and end.
using TensorsByRange = std::pmr::multimap<std::pair<std::uint64_t, std::uint64_t>, TensorInfo>;

void refuse_overlap(const TensorsByRange::value_type& first,
                    const TensorsByRange::value_type& second) {
  if (second.first.first < first.first.second) {
    throw FormatError(fmt::format("tensors {} and {} overlap at byte {}", quote(first.second.name),
                                  quote(second.second.name), second.first.first));
  }
}

/// Checks what it can as each tensor comes, so that a long header is refused at its first fault.
void add_entry(TensorsByRange& tensors, const HeaderEntry& entry, std::uint64_t data_start,
               std::uint64_t file_size) {
  TensorInfo tensor = describe(entry);
  const std::uint64_t begin = data_start + entry.data_offsets.front();
  const std::uint64_t end = begin + tensor.nbytes;
  if (end > file_size) {
    refuse_truncated("tensor " + quote(tensor.name), end, file_size);
  }
  const auto added = tensors.emplace_hint(tensors.end(), std::pair(begin, end), std::move(tensor));
  if (added != tensors.begin()) {
    refuse_overlap(*std::prev(added), *added);
  }
  if (std::next(added) != tensors.end()) {
    refuse_overlap(*added, *std::next(added));
  }
}

std::string entry_text(const TensorInfo& tensor, std::size_t offset) {
  const Shape& shape = tensor.shape_of_numbers();
  const std::string_view dtype = tensor.encoding().safetensors_name;
  refuse_blocks(tensor, "safetensors");
  if (dtype.empty()) {
    throw TypeError(fmt::format("tensor {} is {}, which safetensors can't hold, but .npy can",
                                quote(tensor.name), name(tensor.dtype)));
  }
  if (tensor.name == metadata_key) {
    throw ValueError(fmt::format("safetensors reserves the name {}", quote(metadata_key)));
  }
  return fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                     json_string(tensor.name), dtype, fmt::join(shape, ","), offset,
                     offset + tensor.nbytes);
}

}  // namespace

Listing read_safetensors(const io::Source& file) {
  const std::uint64_t file_size = file.size();
  const std::size_t length = header_length(first_bytes(file), file_size);
  std::pmr::monotonic_buffer_resource nodes;
  TensorsByRange tensors(&nodes);
  Listing listing = parse_header(file, length_bytes, length, [&](const HeaderEntry& entry) {
    add_entry(tensors, entry, length_bytes + length, file_size);
  });
  listing.tensors.reserve(tensors.size());
  listing.places.reserve(tensors.size());
  std::uint64_t covered = length_bytes + length;
  for (auto& [range, tensor] : tensors) {
    if (range.first > covered) {
      throw FormatError(fmt::format("bytes {} to {}, before tensor {}, belong to no tensor",
                                    covered, range.first, quote(tensor.name)));
    }
    covered = range.second;
    listing.tensors.push_back(std::move(tensor));
    listing.places.push_back({.offset = range.first});
  }
  if (covered != file_size) {
    throw FormatError(
        fmt::format("the tensors end at byte {}, but the file goes on to {}", covered, file_size));
  }
  return listing;
}

// Wider dtypes come first, which keeps each tensor aligned in a format that allows no padding.
FileLayout lay_out_safetensors(std::vector<const TensorInfo*> tensors, const Metadata* metadata) {
  static constexpr std::array<std::string_view, 22> order{
      "U64", "I64", "F64",     "C64",         "F32",         "U32",     "I32",     "BF16",
      "F16", "U16", "I16",     "F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2",
      "I8",  "U8",  "F6_E3M2", "F6_E2M3",     "F4",          "BOOL"};
  const auto rank = [](const TensorInfo* tensor) {
    return std::find(order.begin(), order.end(), tensor->encoding().safetensors_name);
  };
  std::stable_sort(tensors.begin(), tensors.end(),
                   [&](const TensorInfo* a, const TensorInfo* b) { return rank(a) < rank(b); });
  std::vector<std::string> entries;
  if (metadata != nullptr) {
    std::vector<std::string> pairs;
    for (const auto& [key, value] : *metadata) {
      pairs.push_back(json_string(key) + ':' + json_string(value));
    }
    entries.push_back(fmt::format(R"("{}":{{{}}})", metadata_key, fmt::join(pairs, ",")));
  }
  std::size_t offset = 0;
  for (const TensorInfo* tensor : tensors) {
    entries.push_back(entry_text(*tensor, offset));
    offset += tensor->nbytes;
  }
  std::string header = fmt::format("{:{}}{{{}}}", "", length_bytes, fmt::join(entries, ","));
  header.resize(detail::round_up(header.size(), 8), ' ');
  const std::uint64_t length = header.size() - length_bytes;
  if (length > max_header_bytes) {
    throw ValueError(fmt::format(
        "the names and metadata need a header of {} bytes, over the limit of 100 MB", length));
  }
  std::memcpy(header.data(), &length, length_bytes);
  return {std::move(header), std::move(tensors), true};
}

}  // namespace tonnage::formats
