#include "formats/pytorch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "formats/common.hpp"
#include "formats/cursor.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;
using namespace std::string_view_literals;

constexpr std::string_view old_pytorch_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::int64_t old_pytorch_version = 1001;
constexpr unsigned latest_archive_version = 10;
constexpr std::string_view pickle_entry = "data.pkl";

/// The entry `ROOT/data.pkl`, whatever the root's name.
const ZipEntry* find_pickle(const Zip& zip) {
  const auto found = std::ranges::find_if(zip.entries(), [](const ZipEntry& entry) {
    return entry.name.substr(entry.name.find('/') + 1) == pickle_entry;
  });
  return found != zip.entries().end() ? &*found : nullptr;
}

/// Fills `storages`, each with its size and no place yet. An id is the word "storage", a class, a
/// key, a location, a count of elements, and in the older form a view.
void declare_storages(TorchFile& file, std::size_t least_fields) {
  const Pickle& pickle = file.pickle;
  for (const PickleValue id : pickle.persistent_ids()) {
    const std::vector<PickleValue>& fields = pickle.items(id);
    if (!fields.empty() && pickle.text(fields[0]) == "module") {  // An old file's source code.
      continue;
    }
    if (fields.size() < least_fields || pickle.text(fields[0]) != "storage" ||
        fields[2].kind != Pickle::Kind::text || fields[3].kind != Pickle::Kind::text ||
        fields[4].kind != Pickle::Kind::integer || fields[2].length > 255 ||
        fields[3].length > 255) {
      throw FormatError("the pickle refers to something outside it that is no storage");
    }
    const std::string key(pickle.text(fields[2]));
    const std::optional<DType> dtype = dtype_of_storage(pickle.global(fields[1]));
    if (!dtype) {
      throw FormatError(fmt::format("storage {} has the unknown class {}", quote(key),
                                    quote(pickle.global(fields[1]))));
    }
    const auto count = static_cast<std::uint64_t>(fields[4].number);
    if (count > io::max_source_bytes / element_size(*dtype)) {
      throw FormatError(fmt::format("storage {} claims {} elements", quote(key), fields[4].number));
    }
    const TorchStorage storage{key,
                               as_utf8(std::string(pickle.text(fields[3]))),
                               *dtype,
                               {0, count * element_size(*dtype)}};
    const auto [known, is_new] = file.storage_numbers.emplace(key, file.storages.size());
    if (is_new) {
      file.storages.push_back(storage);
    } else if (file.storages[known->second].range.size() != storage.range.size()) {
      throw FormatError(fmt::format("storage {} is declared with two sizes", quote(key)));
    }
  }
}

/// The entries of an archive of torch.save's, by their names under its root.
class Records {
 public:
  Records(const Zip& zip, const ZipEntry& pickled)
      : zip_(zip), root_(pickled.name.substr(0, pickled.name.size() - pickle_entry.size())) {
    for (const ZipEntry& entry : zip.entries()) {
      by_name_.emplace(entry.name, &entry);
    }
  }

  /// Null if there is no such entry.
  const ZipEntry* find(const std::string& name) const {
    const auto found = by_name_.find(root_ + name);
    return found != by_name_.end() ? found->second : nullptr;
  }

  /// The start of a short entry's text, or `absent`.
  std::string text(const std::string& name, const std::string& absent) const {
    const ZipEntry* const entry = find(name);
    return entry != nullptr ? first_bytes(*zip_.open(*entry), 64) : absent;
  }

  /// Throws if there is such an entry, and it doesn't hold a number from 1 to `most`.
  void check_number(const std::string& name, unsigned most) const {
    const std::string digits = text(name, "1");
    const auto number = detail::to_number(digits.substr(0, digits.find_first_of("\n\0"sv)));
    if (!number || *number == 0 || *number > most) {
      refuse(name, digits);
    }
  }

  [[noreturn]] void refuse(const std::string& name, const std::string& holds) const {
    throw FormatError(fmt::format("the entry {} holds {}, which no known PyTorch writes there",
                                  quote(root_ + name), quote(holds)));
  }

 private:
  const Zip& zip_;
  std::string root_;
  std::unordered_map<std::string_view, const ZipEntry*> by_name_;
};

/// PyTorch writes a CRC of 0 if it was told to compute none, or to skip the data.
void note_crc(const ZipEntry* entry, std::vector<io::StoredEntry>& entries) {
  if (entry != nullptr && entry->is_stored() && entry->crc != 0 && entry->range.size() != 0) {
    entries.push_back({entry->name, entry->range, entry->crc});
  }
}

}  // namespace

std::optional<DType> dtype_of_storage(std::string_view global) {
  using enum DType;
  static const std::map<std::string_view, DType> classes{{"Bool", bool_},
                                                         {"Byte", uint8},
                                                         {"Char", int8},
                                                         {"Short", int16},
                                                         {"Int", int32},
                                                         {"Long", int64},
                                                         {"Half", float16},
                                                         {"BFloat16", bfloat16},
                                                         {"Float", float32},
                                                         {"Double", float64},
                                                         {"ComplexFloat", complex64},
                                                         {"ComplexDouble", complex128},
                                                         {"QUInt8", uint8},
                                                         {"QInt8", int8},
                                                         {"QInt32", int32},
                                                         {"QUInt4x2", uint8},
                                                         {"QUInt2x4", uint8},
                                                         {"Untyped", uint8},
                                                         {"_Untyped", uint8}};
  const std::size_t dot = global.rfind('.');
  const std::string_view module = global.substr(0, dot);
  if (!global.ends_with("Storage") ||
      (module != "torch" && module != "torch.cuda" && module != "torch.storage")) {
    return std::nullopt;
  }
  global.remove_suffix("Storage"sv.size());
  const auto found = classes.find(global.substr(dot + 1));
  return found != classes.end() ? std::optional(found->second) : std::nullopt;
}

bool is_pytorch(const Zip& zip) { return find_pickle(zip) != nullptr; }

TorchFile read_pytorch(const Zip& zip) {
  if (!is_pytorch(zip)) {
    throw FormatError("this zip archive has no data.pkl, so torch.save didn't write it");
  }
  const ZipEntry& pickled = *find_pickle(zip);
  if (pickled.range.size() > max_header_bytes) {
    throw FormatError(
        fmt::format("the pickle has {} bytes, over the limit of 100 MB", pickled.range.size()));
  }
  TorchFile file{.stem = zip.file().path().stem(), .end = zip.file().size()};
  std::string text = zip.open(pickled)->read_text(0, pickled.range.size());
  file.root = file.pickle.load([&] { return std::exchange(text, {}); });
  file.pickled = {0, file.pickle.parsed().size()};
  declare_storages(file, 5);

  const Records records(zip, pickled);
  records.check_number("version", latest_archive_version);
  records.check_number(".data/version", latest_archive_version);
  records.check_number(".format_version", UINT_MAX);
  records.check_number(".storage_alignment", UINT_MAX);
  const std::string order = records.text("byteorder", "little");
  if (order != "little" && order != "big") {
    records.refuse("byteorder", order);
  }
  file.is_big_endian = order == "big";
  if (const std::string id = records.text(".data/serialization_id", ""); !detail::is_utf8(id)) {
    records.refuse(".data/serialization_id", id);
  }
  io::StoredEntries stored;
  for (const char* const name : {"data.pkl", "byteorder", "version", ".format_version",
                                 ".storage_alignment", ".data/version", ".data/serialization_id"}) {
    note_crc(records.find(name), stored.descriptions);
  }
  for (TorchStorage& storage : file.storages) {
    const ZipEntry* const entry = records.find("data/" + storage.key);
    if (entry == nullptr) {
      throw FormatError(fmt::format("storage {} has no entry in the archive", quote(storage.key)));
    }
    const io::ByteRange range = entry->range;
    if (range.size() != storage.range.size()) {
      throw FormatError(fmt::format("storage {} needs {} bytes, but its entry has {}",
                                    quote(storage.key), storage.range.size(), range.size()));
    }
    storage.range = range;
    storage.source = entry->source;
    note_crc(entry, stored.with_tensors);
  }
  // A job that reads only deflated entries would check none of these.
  for (std::size_t at = 0; zip.has_deflated() && at < stored.descriptions.size(); ++at) {
    io::check_entry(zip.file(), stored.descriptions[at]);
  }
  file.sources = zip.sources(std::move(stored));
  return file;
}

bool starts_as_old_pytorch(std::string_view start) {
  return start.starts_with('\x80') && start.find(old_pytorch_magic) != std::string_view::npos;
}

// The pickles are a magic number, a version, facts about the system, the object, and the keys of
// the storages. Each of those follows as its count of elements and its bytes, always little-endian.
TorchFile read_old_pytorch(const io::Source& source) {
  if (const std::string start = first_bytes(source); !starts_as_old_pytorch(start)) {
    if (start.size() < 2 + old_pytorch_magic.size()) {
      refuse_truncated("the header", 2 + old_pytorch_magic.size(), source.size());
    }
    refuse_other_format(start, "a checkpoint");
    throw FormatError("this doesn't start as PyTorch's files do, or as any other checkpoint");
  }
  Cursor cursor(source, "the list of storages");
  const Pickle::Source more = [&] {
    return std::string(cursor.take(std::min(64 * detail::kib, cursor.bytes_left())));
  };
  TorchFile file{.stem = source.path().stem()};
  file.pickle.load(more);
  if (const PickleValue version = file.pickle.load(more);
      version.kind != Pickle::Kind::integer || version.number != old_pytorch_version) {
    throw FormatError(
        fmt::format("the header is damaged: its version is not {}", old_pytorch_version));
  }
  file.pickle.load(more);
  file.pickled.begin = file.pickle.parsed().size();
  file.root = file.pickle.load(more);
  file.pickled.end = file.pickle.parsed().size();
  const PickleValue keys = file.pickle.load(more);
  declare_storages(file, 6);

  cursor.seek(file.pickle.parsed().size());
  for (const PickleValue key : file.pickle.items(keys)) {
    const auto number = file.storage_numbers.find(file.pickle.text(key));
    if (number == file.storage_numbers.end()) {
      throw FormatError(
          fmt::format("the pickle doesn't declare storage {}", quote(file.pickle.text(key))));
    }
    TorchStorage& storage = file.storages[number->second];
    const std::uint64_t bytes = storage.range.size();
    if (const auto count = cursor.number<std::uint64_t>();
        count != bytes / element_size(storage.dtype)) {
      throw FormatError(fmt::format("storage {} has {} elements, but the pickle declares {}",
                                    quote(storage.key), count,
                                    bytes / element_size(storage.dtype)));
    }
    storage.range = {cursor.offset(), cursor.offset() + bytes};
    if (storage.range.end > source.size()) {
      refuse_truncated("storage " + quote(storage.key), storage.range.end, source.size());
    }
    cursor.seek(storage.range.end);
  }
  for (const TorchStorage& storage : file.storages) {
    if (storage.range.begin == 0) {
      throw FormatError(
          fmt::format("storage {} lacks data: the file doesn't list it", quote(storage.key)));
    }
  }
  file.end = cursor.offset();
  return file;
}

}  // namespace tonnage::formats
