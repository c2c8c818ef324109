// What a save of torch.distributed.checkpoint replaces in its folder.
//
// Each rank first saves a data file under a name that no other save uses. The metadata is then
// committed like any single file: it lists the new data files, so it switches the folder from the
// old checkpoint to the new one, and the old data files go afterwards.
#include <algorithm>
#include <chrono>
#include <iterator>
#include <set>
#include <string_view>
#include <tonnage/interop/archives.hpp>
#include <tonnage/interop/urls.hpp>

#include "checkpoint/destination.hpp"
#include "formats/common.hpp"
#include "formats/distributed_index.hpp"
#include "os/file.hpp"

namespace tonnage {
namespace checkpoint {
namespace {

namespace fs = std::filesystem;

/// A save without collectives writes "__0.metadata" and so on instead, one for each rank.
constexpr std::string_view joint_metadata = formats::distributed_index_entry;
/// An older data file that no metadata lists is what a failed save has left.
constexpr std::chrono::hours longest_save(1);

/// PyTorch names them such as "__3_0.distcp", and Tonnage adds twelve random digits.
bool is_rank_file(std::string_view entry) {
  static constexpr const char* form =
      "__+([0-9])_+([0-9])?(_[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
      "[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]).distcp";
  return entry.size() < 64 && formats::has_form(entry, form);
}

/// The metadata is only searched, so that a folder whose old metadata is damaged takes a new save.
std::set<std::string> rank_files_in(std::string_view metadata) {
  std::set<std::string> names;
  for (std::size_t begin = 0, end = 0;
       (end = metadata.find(formats::distributed_data_suffix, begin)) != std::string_view::npos;
       begin = end) {
    end += formats::distributed_data_suffix.size();
    const std::string_view text = metadata.substr(begin, end - begin);
    const std::string_view name = text.substr(std::min(text.rfind("__"), text.size()));
    if (is_rank_file(name)) {
      names.emplace(name);
    }
  }
  return names;
}

Replacement plan_metadata(const Target& target, std::string_view metadata) {
  const std::string own = target.name.file();
  const std::set<std::string> entries =
      target.store->list_if(target.folder, [](std::string_view entry) {
        return entry == joint_metadata || formats::has_form(entry, "__*.metadata") ||
               is_rank_file(entry) || io::is_unfinished(entry);
      });
  Replacement plan{.has_old_file = entries.contains(own)};
  std::set<std::string> kept = rank_files_in(metadata);
  std::set<std::string> replaced;
  for (const std::string& entry : entries) {
    if (!entry.ends_with(joint_metadata)) {
      continue;
    }
    // A reader might take the other kind of metadata for the new checkpoint's.
    const bool is_other_kind = (entry == joint_metadata) != (own == joint_metadata);
    if (is_other_kind) {
      plan.old_indexes.push_back(entry);
    }
    const io::SourcePtr old = target.store->open(target.folder / entry);
    (is_other_kind || entry == own ? replaced : kept)
        .merge(rank_files_in(old->read_text(0, old->size())));
  }
  std::ranges::copy_if(entries, std::back_inserter(plan.old_shards), [&](const std::string& entry) {
    return io::is_unfinished(entry) ||
           (is_rank_file(entry) && !kept.contains(entry) &&
            (replaced.contains(entry) ||
             target.store->age_of(target.folder / entry) > longest_save));
  });
  return plan;
}

/// The old data file whose permissions a rank's new one at `path` takes. Empty if there is none,
/// and in a bucket.
std::string earlier_rank_file(const fs::path& path) {
  if (detail::is_url(path)) {
    return {};
  }
  const std::string own = path.filename();
  const std::set<std::string> old = io::local_store()->list_if(path.parent_path(), is_rank_file);
  for (const std::string& start : {own.substr(0, own.find('_', 2) + 1), std::string("__0_")}) {
    if (const auto found = old.lower_bound(start);
        found != old.end() && found->starts_with(start)) {
      return *found;
    }
  }
  return {};
}

}  // namespace
}  // namespace checkpoint

std::vector<std::size_t> detail::save_rank_file(const std::filesystem::path& path,
                                                std::span<const Archive> archives,
                                                const ArchiveOptions& options) {
  ArchiveOptions own = options;
  own.like = checkpoint::earlier_rank_file(path);
  return save_archives(path, archives, own);
}

void detail::commit_rank_files(const std::filesystem::path& path, std::string_view metadata,
                               const Remote& remote) {
  const checkpoint::Target target{.store = io::find_store_to_save(path, remote).store,
                                  .folder = path.parent_path(),
                                  .name = {path.filename()}};
  checkpoint::Destination destination(target, {});
  // Another rank may be writing its own metadata there, which can't be read yet. So nothing goes.
  const bool in_place = destination.folder().way() == io::FolderWriter::Way::writes_in_place;
  if (in_place &&
      (target.store->has(path) || target.store->has(target.folder / checkpoint::joint_metadata))) {
    throw ValueError(os::checked_name(path) +
                     ": this file system can't replace a checkpoint in one step; save to a new "
                     "folder");
  }
  io::Sink& file = destination.create(target.name.file(), metadata.size());
  file.write(0, metadata);
  file.finish();
  const auto commit = [&] {
    destination.commit_file(in_place ? checkpoint::Replacement()
                                     : checkpoint::plan_metadata(target, metadata));
  };
  destination.folder().take_turn([] {}, commit);
}

}  // namespace tonnage
