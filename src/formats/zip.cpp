#include "formats/zip.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/cursor.hpp"
#include "io/inflate.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

constexpr std::size_t max_zip_entries = 1'000'000;
/// Deflate can pack no tighter than this.
constexpr std::uint64_t max_inflation = 1032;

constexpr std::uint16_t deflate_method = 8;
constexpr std::uint8_t latest_zip_version = 63;
constexpr unsigned encryption_flags = 1U | 1U << 6 | 1U << 13;
constexpr unsigned patch_flag = 1U << 5;
constexpr unsigned utf8_flag = 1U << 11;

void expect_record(Cursor& cursor, std::uint64_t offset, std::string_view signature,
                   const std::string& what) {
  cursor.seek(offset);
  if (cursor.bytes_left() < signature.size() || cursor.take(signature.size()) != signature) {
    throw FormatError(what + " is damaged");
  }
}

[[noreturn]] void refuse_directory(std::string_view cause) {
  throw FormatError(fmt::format("the zip archive's directory is damaged: {}", cause));
}

/// What the records at an archive's end say of its directory.
struct Directory {
  /// The parameters are the types of the fields, which zip64 widens.
  template <class Disk, class Count, class Offset>
  static Directory read(Cursor& cursor) {
    const auto disk = cursor.number<Disk>();
    const auto first_disk = cursor.number<Disk>();
    const auto entries_on_disk = cursor.number<Count>();
    const auto entries = cursor.number<Count>();
    const auto bytes = cursor.number<Offset>();
    const auto offset = cursor.number<Offset>();
    if (disk != first_disk || disk > 1 || entries_on_disk != entries) {
      refuse_directory("it claims to be one part of a split archive");
    }
    return {entries, {offset, std::uint64_t{offset} + bytes}};
  }

  /// Throws unless the directory leads up to the record at `end`.
  Directory ending_at(std::uint64_t end) const {
    if (range.begin > end || range.end != end) {
      refuse_directory(fmt::format("it should end at byte {}, not {}", end, range.end));
    }
    return *this;
  }

  std::uint64_t entries = 0;
  io::ByteRange range;
};

/// The cursor is past the signature of the locator, which lies at `locator`.
Directory find_zip64_directory(Cursor& cursor, std::uint64_t locator) {
  const auto disk = cursor.number<std::uint32_t>();
  const auto record = cursor.number<std::uint64_t>();
  if (const auto disks = cursor.number<std::uint32_t>(); disk != 0 || disks > 1) {
    refuse_directory("it claims to be one part of a split archive");
  }
  expect_record(cursor, record, "PK\6\6", "the zip archive's directory");
  const auto record_bytes = cursor.number<std::uint64_t>();
  if (cursor.offset() > locator || record_bytes != locator - cursor.offset()) {
    refuse_directory("its zip64 record has the wrong length");
  }
  cursor.take(4);
  return Directory::read<std::uint32_t, std::uint64_t, std::uint64_t>(cursor).ending_at(record);
}

/// The last record may be followed by a comment of up to 64 KiB, and may follow those of zip64.
Directory find_directory(const io::Source& file, Cursor& cursor) {
  constexpr std::size_t last_record_bytes = 22;
  constexpr std::size_t locator_bytes = 20;
  const auto find_within = [&](std::uint64_t comment_bytes) -> std::optional<std::uint64_t> {
    const std::uint64_t first =
        file.size() - std::min(file.size(), comment_bytes + last_record_bytes);
    const std::string tail = file.read_text(first, file.size() - first);
    const std::size_t found = tail.size() < last_record_bytes
                                  ? std::string::npos
                                  : tail.rfind("PK\5\6", tail.size() - last_record_bytes);
    return found != std::string::npos ? std::optional(first + found) : std::nullopt;
  };
  std::optional<std::uint64_t> found = find_within(0);  // Few archives have a comment.
  found = found ? found : find_within(UINT16_MAX);
  if (!found) {
    throw FormatError("this zip archive has no directory at its end; is the download complete?");
  }
  const std::uint64_t last = *found;
  const std::uint64_t locator = last - std::min(last, locator_bytes);
  cursor.seek(locator);
  if (cursor.take(4) == "PK\6\7") {
    return find_zip64_directory(cursor, locator);
  }
  cursor.seek(last + 4);
  return Directory::read<std::uint16_t, std::uint16_t, std::uint32_t>(cursor).ending_at(last);
}

/// One record of the directory.
struct Declared {
  explicit Declared(Cursor& cursor) {
    expect_record(cursor, cursor.offset(), "PK\1\2", "the zip archive's directory");
    cursor.take(2);
    version = cursor.number<std::uint8_t>();
    cursor.take(1);
    flags = cursor.number<std::uint16_t>();
    method = cursor.number<std::uint16_t>();
    cursor.take(4);
    crc = cursor.number<std::uint32_t>();
    stored_bytes = cursor.number<std::uint32_t>();
    bytes = cursor.number<std::uint32_t>();
    const auto name_bytes = cursor.number<std::uint16_t>();
    const auto extra_bytes = cursor.number<std::uint16_t>();
    const auto comment_bytes = cursor.number<std::uint16_t>();
    // Writers call the only disk 0 or 1, or leave its number to zip64.
    if (const auto disk = cursor.number<std::uint16_t>(); disk > 1 && disk != UINT16_MAX) {
      refuse_directory("it claims to be one part of a split archive");
    }
    cursor.take(6);
    header = cursor.number<std::uint32_t>();
    name = cursor.take(name_bytes);
    const std::uint64_t end = cursor.offset() + extra_bytes;
    read_extra_fields(cursor, end);
    cursor.seek(end + comment_bytes);
  }

  void read_extra_fields(Cursor& cursor, std::uint64_t end) {
    while (cursor.offset() + 4 <= end) {
      const bool is_zip64 = cursor.number<std::uint16_t>() == 1;
      const auto length = cursor.number<std::uint16_t>();
      const std::uint64_t next = cursor.offset() + length;
      for (std::uint64_t* const field : {&bytes, &stored_bytes, &header}) {
        *field = is_zip64 && *field == UINT32_MAX ? cursor.number<std::uint64_t>() : *field;
      }
      if (next > end || cursor.offset() > next) {
        refuse_directory(fmt::format("a field of the entry {} has the wrong length", quote(name)));
      }
      cursor.seek(next);
    }
  }

  void check_features(const std::string& entry) const {
    if ((flags & encryption_flags) != 0) {
      throw FormatError(entry + " is encrypted; unpack the archive first");
    }
    if (method != 0 && method != deflate_method) {
      throw FormatError(
          fmt::format("{} is compressed by method {}, and only deflate is known", entry, method));
    }
    if ((flags & patch_flag) != 0 || version > latest_zip_version) {
      throw FormatError(entry + " is damaged, or needs a feature of zip that is not known");
    }
  }

  /// The data follows a header of its own, in which writers put their padding. Writers fill that
  /// header's sizes and CRC in many ways, so only its name is compared.
  io::ByteRange find_data(Cursor& cursor, std::uint64_t file_size) const {
    const std::string entry = "the entry " + quote(name);
    check_features(entry);
    expect_record(cursor, header, "PK\3\4", "the header of " + entry);
    cursor.take(2);
    const bool is_coded_alike =
        ((cursor.number<std::uint16_t>() ^ flags) & utf8_flag) == 0 ||
        std::ranges::all_of(name, [](unsigned char next) { return next < 0x80; });
    cursor.take(18);
    const std::size_t name_bytes = cursor.number<std::uint16_t>();
    const std::size_t extra_bytes = cursor.number<std::uint16_t>();
    if (!is_coded_alike || name_bytes != name.size() || cursor.take(name_bytes) != name) {
      throw FormatError(entry + " is damaged: its header gives it another name");
    }
    const std::uint64_t begin = cursor.offset() + extra_bytes;
    const std::uint64_t end = begin + std::min(stored_bytes, detail::max_bytes);
    if (end > file_size) {
      refuse_truncated(entry, end, file_size);
    }
    if (method == 0 ? bytes != stored_bytes : bytes / max_inflation > stored_bytes) {
      throw FormatError(
          fmt::format("{} declares {} bytes, which its {} can't hold", entry, bytes, stored_bytes));
    }
    return {begin, end};
  }

  std::string name;
  /// The version of the format that a reader needs.
  std::uint8_t version = 0;
  std::uint16_t flags = 0;
  std::uint16_t method = 0;
  std::uint32_t crc = 0;
  std::uint64_t bytes = 0;
  std::uint64_t stored_bytes = 0;
  /// The offset of the entry's own header.
  std::uint64_t header = 0;
};

/// With overlaps, a small file could stand for any number of bytes.
void check_apart(std::vector<io::ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &io::ByteRange::begin);
  const auto overlap = [](io::ByteRange one, io::ByteRange next) { return one.end > next.begin; };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) {
    throw FormatError("the zip archive is damaged: its entries overlap");
  }
}

}  // namespace

bool starts_as_zip(std::string_view start) {
  return start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06");
}

Zip::Zip(const io::Source& file) : file_(file) {
  if (const std::string start = first_bytes(file); !starts_as_zip(start)) {
    refuse_other_format(start, "a zip archive");
  }
  Cursor records(file, "the directory");
  const Directory directory = find_directory(file, records);
  if (directory.entries > max_zip_entries) {
    throw FormatError(fmt::format("the zip archive claims {} entries, over the limit of {}",
                                  directory.entries, max_zip_entries));
  }
  records.seek(directory.range.begin);
  std::vector<io::ByteRange> taken{{directory.range.begin, file.size()}};
  std::vector<io::Deflated> deflated;
  std::vector<Declared> declared;
  std::vector<io::ByteRange> starts;
  for (std::uint64_t number = 0; number < directory.entries; ++number) {
    const std::uint64_t header = std::min(declared.emplace_back(records).header, file.size());
    starts.push_back({header, header + Cursor::bytes_after_a_jump});
  }
  starts_ = io::expecting(file, starts);
  Cursor headers(*starts_, "an entry's header");
  for (Declared& entry : declared) {
    const io::ByteRange range = entry.find_data(headers, file.size());
    taken.push_back({entry.header, range.end});
    if (entry.name.ends_with('/')) {
      continue;
    }
    if (entry.method == deflate_method) {
      deflated.push_back({entry.name, range, entry.bytes, entry.crc});
      entries_.push_back({std::move(entry.name), deflated.size(), {0, entry.bytes}, entry.crc});
    } else {
      entries_.push_back({std::move(entry.name), 0, range, entry.crc});
    }
  }
  if (records.offset() != directory.range.end) {
    refuse_directory(fmt::format("its {} bytes don't hold the {} entries that it claims",
                                 directory.range.size(), directory.entries));
  }
  check_apart(std::move(taken));
  inflated_ = io::inflated(file, std::move(deflated));
}

std::vector<io::SourcePtr> Zip::sources(io::StoredEntries stored) const {
  std::vector<io::SourcePtr> all{io::checked(file_, std::move(stored))};
  all.insert(all.end(), inflated_.begin(), inflated_.end());
  return all;
}

void Zip::check(const ZipEntry& entry) const {
  if (entry.is_stored()) {
    io::check_entry(file_, {entry.name, entry.range, entry.crc});
  } else {
    open(entry)->read_text(entry.range.size(), 0);
  }
}

io::SourcePtr Zip::open(const ZipEntry& entry) const {
  const io::Source& source = entry.is_stored() ? *starts_ : *inflated_[entry.source - 1];
  return io::part_of(source, entry.range.begin, entry.range.size());
}

}  // namespace tonnage::formats
