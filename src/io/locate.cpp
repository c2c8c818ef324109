#include "io/locate.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/text.hpp"
#include "cpu/paths.hpp"
#include "io/formats.hpp"
#include "io/shard_index.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

using cpu::has_entry;
using cpu::is_folder;

fs::path file_or_its_index(const fs::path& path) {
  const fs::path index = fs::path(path).concat(index_suffix);
  return !has_entry(path) && has_entry(index) ? index : path;
}

/// Without the hidden ones, such as those that macOS adds.
std::set<std::string> entries_of(const fs::path& folder) {
  std::set<std::string> entries = cpu::entries_in(folder);
  std::erase_if(entries, [](const std::string& entry) { return entry.starts_with('.'); });
  return entries;
}

[[noreturn]] void refuse_folder(const fs::path& folder, std::string_view cause) {
  throw FormatError(fmt::format("{}: this folder has {}", cpu::checked_name(folder), cause));
}

/// The one entry that is `wanted`, or nothing if there is none.
template <class Wanted>
std::optional<std::string> sole(const fs::path& folder, const std::set<std::string>& entries,
                                const Wanted& wanted) {
  std::vector<std::string> found;
  std::copy_if(entries.begin(), entries.end(), std::back_inserter(found), wanted);
  if (found.size() > 1) {
    refuse_folder(
        folder, fmt::format("{} candidates, such as {} and {}; name the one to open", found.size(),
                            detail::quote(found[0]), detail::quote(found[1])));
  }
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

/// Of a model's folder in a Hugging Face cache.
fs::path current_snapshot(const fs::path& folder) {
  const fs::path snapshots = folder / "snapshots";
  if (has_entry(folder / "refs/main")) {
    constexpr std::size_t longest = 256;
    const cpu::File file(folder / "refs/main");
    const std::string text = file.read_text(0, std::min<std::uint64_t>(file.size(), longest));
    if (const std::string commit = text.substr(0, text.find_first_of(" \r\n"));
        entries_of(snapshots).contains(commit)) {
      return snapshots / commit;
    }
  }
  return snapshots /
         sole(snapshots, entries_of(snapshots), [](const auto&) { return true; }).value_or("");
}

fs::path checkpoint_in(const fs::path& folder) {
  const std::set<std::string> entries = entries_of(folder);
  const std::string index_ending = fmt::format("{}{}", safetensors_suffix, index_suffix);
  if (const auto index = sole(folder, entries, [&](const std::string& entry) {
        return entry.ends_with(index_ending);
      })) {
    return file_or_its_index(folder / index->substr(0, index->size() - index_suffix.size()));
  }
  if (const auto variant = sole(folder, entries, [](const std::string& entry) {
        return entry.find(".safetensors.index.") != std::string::npos && entry.ends_with(".json");
      })) {
    return folder / *variant;  // Such as model.safetensors.index.fp16.json.
  }
  if (const auto shard = std::find_if(entries.begin(), entries.end(), is_shard);
      shard != entries.end()) {
    refuse_folder(folder, fmt::format("the shard {}, but no index; is the download complete?",
                                      detail::quote(*shard)));
  }
  if (const auto file = sole(folder, entries, [](const std::string& entry) {
        return entry.ends_with(safetensors_suffix);
      })) {
    return folder / *file;
  }
  for (const std::string& entry : entries) {
    if (is_foreign_name(entry)) {
      refuse_folder(folder, fmt::format("no safetensors file; convert {} to one first",
                                        detail::quote(entry)));
    }
  }
  refuse_folder(folder, "no safetensors file, and no index of shards");
}

}  // namespace

Location::Location(const fs::path& path, const fs::path& located)
    : given(cpu::absolute_path(path)), found(cpu::absolute_path(located)) {}

bool is_hub_cache(const fs::path& path) {
  return is_folder(path / "snapshots") && (is_folder(path / "blobs") || is_folder(path / "refs"));
}

fs::path locate(const fs::path& path) {
  if (!is_folder(path)) {
    return file_or_its_index(path);
  }
  const auto usual_in = [](const fs::path& folder) {
    return file_or_its_index(folder / usual_name);
  };
  const fs::path folder =
      is_hub_cache(path) && !has_entry(usual_in(path)) ? current_snapshot(path) : path;
  return has_entry(usual_in(folder)) ? usual_in(folder) : checkpoint_in(folder);
}

}  // namespace tonnage::io
