#pragma once

#include <zlib.h>

#include <cstdint>
#include <map>
#include <string>

namespace tonnage::test {

/// Little-endian fields, one after another.
template <class... Field>
std::string fields_of(Field... field) {
  return (std::string(reinterpret_cast<const char*>(&field), sizeof(field)) + ...);
}

inline std::string raw_deflate(const std::string& data) {
  std::string packed(compressBound(data.size()), '\0');
  uLongf size = packed.size();
  if (::compress(reinterpret_cast<Bytef*>(packed.data()), &size,
                 reinterpret_cast<const Bytef*>(data.data()), data.size()) != Z_OK) {
    throw std::bad_alloc();
  }
  return packed.substr(2, size - 6);  // Without zlib's own header and checksum.
}

/// A zip archive of these entries, each deflated or each stored.
inline std::string zip_of(const std::map<std::string, std::string>& entries, bool deflates) {
  const auto short_of = [](std::size_t number) { return static_cast<std::uint16_t>(number); };
  const auto long_of = [](std::size_t number) { return static_cast<std::uint32_t>(number); };
  std::string file;
  std::string directory;
  for (const auto& [name, data] : entries) {
    const std::string stored = deflates ? raw_deflate(data) : data;
    const std::string record =
        fields_of(short_of(20), short_of(0), short_of(deflates ? Z_DEFLATED : 0), 0U,
                  long_of(crc32_z(0, reinterpret_cast<const Bytef*>(data.data()), data.size())),
                  long_of(stored.size()), long_of(data.size()), short_of(name.size()), short_of(0));
    directory.append("PK\1\2").append(fields_of(short_of(20))).append(record);
    directory.append(fields_of(short_of(0), 0U, 0U, long_of(file.size()))).append(name);
    file.append("PK\3\4").append(record).append(name).append(stored);
  }
  return file + directory + "PK\5\6" +
         fields_of(0U, short_of(entries.size()), short_of(entries.size()),
                   long_of(directory.size()), long_of(file.size()), short_of(0));
}

}  // namespace tonnage::test
