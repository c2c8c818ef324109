// A file of torch.distributed.checkpoint, in which each tensor is a file of torch.save's.
#include <fmt/format.h>

#include <tonnage/interop/checkpoint_access.hpp>

#include "checkpoint/contents.hpp"
#include "formats/common.hpp"
#include "formats/pytorch.hpp"

namespace tonnage::detail {

Checkpoint CheckpointAccess::open_embedded(
    const std::filesystem::path& path,
    std::span<const std::pair<std::uint64_t, std::uint64_t>> offsets_and_sizes) {
  const auto contents = std::make_shared<checkpoint::Contents>();
  const io::SourcePtr source = io::store_of(path)->open(path);
  const io::Source& file = *source;
  contents->name = file.name();
  *contents->opened = {{source}, {source}};
  for (const auto& each : offsets_and_sizes) {
    const std::uint64_t offset = each.first;
    formats::naming(fmt::format("{}, at byte {}", file.name(), offset), [&] {
      const io::SourcePtr part = io::part_of(file, offset, each.second);
      const formats::Zip zip(*part);
      formats::Listing listing = list_tensors(read_pytorch(zip));
      for (const formats::LeftOut& each : listing.left_out) {
        if (each.what.starts_with(formats::damaged_tensor)) {
          throw FormatError("the tensor is " + each.what);
        }
      }
      if (listing.tensors.size() == 1 && listing.left_out.empty() && !zip.has_deflated()) {
        listing.tensors[0].name = std::to_string(offset);
        listing.places[0].offset += offset;
        contents->add(std::move(listing.tensors[0]), listing.places[0]);
      }
    });
  }
  contents->number_tensors();
  return Checkpoint(contents);
}

}  // namespace tonnage::detail
