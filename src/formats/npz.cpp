#include "formats/npz.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/npy.hpp"
#include "formats/npy_header.hpp"

namespace tonnage::formats {
namespace {

/// Any read checks an entry of up to this size, as that costs next to nothing.
constexpr std::uint64_t small_entry_bytes = 64 * detail::kib;
/// Damage to its header can make an array look like one without numbers, which no read would then
/// check. So opening does, up to this size.
constexpr std::uint64_t max_left_out_check_bytes = 16 * detail::mib;

/// Has the entry's CRC checked when its array is read, or now if there is nothing to read.
void plan_check(const Zip& zip, const ZipEntry& entry, std::size_t array_bytes,
                io::StoredEntries& stored) {
  if (array_bytes == 0) {
    zip.check(entry);
  } else if (entry.is_stored()) {
    stored.with_tensors.push_back({entry.name, entry.range, entry.crc,
                                   entry.range.size() <= small_entry_bytes ? 1 : array_bytes});
  }
}

}  // namespace

Listing read_npz(const Zip& zip) {
  constexpr std::string_view ending = ".npy";
  const auto is_array = [&](const ZipEntry& entry) {
    return entry.name.ends_with(ending) && !entry.name.starts_with("__MACOSX/");
  };
  if (!zip.entries().empty() && std::ranges::none_of(zip.entries(), is_array)) {
    throw FormatError(fmt::format(
        "this zip archive is neither PyTorch's nor an .npz; unpack it to get at files such as {}",
        detail::quote(zip.entries().front().name)));
  }
  Listing listing;
  io::StoredEntries stored{.are_checked_by_loads = true};
  UniqueNames names;
  for (const ZipEntry& entry : zip.entries()) {
    const std::string name =
        entry.name.substr(0, entry.name.size() - (is_array(entry) ? ending.size() : 0));
    names.add(name);
    if (!is_array(entry)) {
      listing.left_out.push_back({name, "no .npy file", LeftOut::Kind::entry});
      continue;
    }
    try {
      Listing array = read_npy_as(*zip.open(entry), name, 1'000'000);
      plan_check(zip, entry, array.tensors[0].nbytes, stored);
      array.places[0].offset += entry.range.begin;
      array.places[0].file = entry.source;
      listing.tensors.push_back(std::move(array.tensors[0]));
      listing.places.push_back(std::move(array.places[0]));
    } catch (const NoNumbers& error) {
      if (entry.range.size() <= max_left_out_check_bytes) {
        zip.check(entry);
      }
      listing.left_out.push_back({name, error.holds, LeftOut::Kind::entry});
    } catch (const FormatError& error) {
      if (std::string_view(error.what()).starts_with(zip.file().name() + ": ")) {
        throw;
      }
      throw FormatError(fmt::format("the entry {}: {}", detail::quote(entry.name), error.what()));
    }
  }
  listing.sources = zip.sources(std::move(stored));
  return listing;
}

}  // namespace tonnage::formats
