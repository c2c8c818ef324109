#include "formats/zip_layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>

namespace tonnage::formats {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr std::size_t max_zip_alignment = 32768;
constexpr U16 zip64_version = 45;

template <class... Fields>
std::string packed(Fields... fields) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof(fields)), ...);
  return bytes;
}

/// The largest value stands for one in a field of zip64.
template <class Narrow>
Narrow clamped(U64 value) {
  return static_cast<Narrow>(std::min<U64>(value, std::numeric_limits<Narrow>::max()));
}

std::string extra_field(U16 tag, const std::string& data) {
  return packed(tag, static_cast<U16>(data.size())) + data;
}

/// An entry's header and its record in the directory share these fields.
std::string description(const std::string& name, U64 size, U32 crc, const std::string& extra) {
  constexpr U16 utf8_names = 1 << 11;
  constexpr U16 first_day = 0x21;  // 1 January 1980, so that equal states give equal files.
  return packed(zip64_version, utf8_names, U16{0}, U16{0}, first_day, crc, clamped<U32>(size),
                clamped<U32>(size), static_cast<U16>(name.size()), static_cast<U16>(extra.size()));
}

std::string wide_sizes(U64 size) { return size >= UINT32_MAX ? packed(size, size) : ""; }

std::string zip64_field(const std::string& data) {
  return data.empty() ? data : extra_field(1, data);
}

}  // namespace

ZipLayout::ZipLayout(std::size_t alignment) : alignment_(alignment) {
  if (alignment == 0 || alignment > max_zip_alignment) {
    throw ValueError(fmt::format("a zip archive's entries can be aligned to 1 to {} bytes, not {}",
                                 max_zip_alignment, alignment));
  }
}

std::string ZipLayout::add(const std::string& name, std::uint64_t size) {
  constexpr std::size_t fixed_bytes = 30 + 4;  // The second are the padding's tag and length.
  constexpr U16 padding_tag = 0x4246;
  std::string extra = zip64_field(wide_sizes(size));
  const U64 least = end_ + fixed_bytes + name.size() + extra.size();
  extra += extra_field(padding_tag,
                       std::string(detail::divide_up(least, alignment_) * alignment_ - least, 0));
  std::string header = "PK\3\4" + description(name, size, 0, extra) + name + extra;
  entries_.push_back({name, size, end_});
  end_ += header.size() + size;
  return header;
}

std::string ZipLayout::directory(std::span<const std::uint32_t> crcs) const {
  std::string records;
  records.reserve(128 + 72 * entries_.size());  // Enough for the names that PyTorch gives.
  for (std::size_t at = 0; at < entries_.size(); ++at) {
    const auto& [name, size, header] = entries_[at];
    const std::string extra =
        zip64_field(wide_sizes(size) + (header >= UINT32_MAX ? packed(header) : ""));
    records += "PK\1\2" + packed(zip64_version) + description(name, size, crcs[at], extra);
    records += packed(U16{0}, U16{0}, U16{0}, U32{0}, clamped<U32>(header));
    records += name + extra;
  }
  const U64 count = entries_.size();
  const U64 size = records.size();
  return std::move(records) + "PK\6\6" +
         packed(U64{44}, zip64_version, zip64_version, U32{0}, U32{0}, count, count, size, end_) +
         "PK\6\7" + packed(U32{0}, end_ + size, U32{1}) + "PK\5\6" +
         packed(U32{0}, clamped<U16>(count), clamped<U16>(count), clamped<U32>(size),
                clamped<U32>(end_), U16{0});
}

}  // namespace tonnage::formats
