#include "checkpoint/replacement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <tonnage/interop/text.hpp>

#include "formats/shard_index.hpp"
#include "os/paths.hpp"

namespace tonnage::checkpoint {
namespace {

using detail::quote;
using Entries = std::set<std::string>;

constexpr std::string_view force_hint = "give force (--force in the command) to do it anyway";
constexpr std::chrono::hours longest_commit(1);

/// None unless the file is an index. A malformed one has none too, so that a save may replace it.
Entries shards_listed_by(const io::Store& store, const std::filesystem::path& index) {
  Entries shards;
  try {
    if (is_index(index.filename().native()) && store.is_file(index)) {
      for (const formats::ShardIndex contents = formats::read_index(*store.open(index));
           const auto& [shard, tensors] : contents.shards) {
        shards.insert(shard);
      }
    }
  } catch (const FormatError&) {
    return {};
  } catch (const SystemError& error) {
    if (!store.is_local() || !os::leads_nowhere(error.code())) {
      throw;
    }
  }
  return shards;
}

/// Such as `"a"`, or `"a", "b", "c" and 5 more`.
std::string some_of(std::vector<std::string> entries) {
  std::ranges::transform(entries, entries.begin(), quote);
  return detail::some_of(entries, 3);
}

/// `data` are the files that hold the checkpoint which the save does away with.
void refuse_losses(const Survey& folder, const Entries& data, const Intent& intent) {
  std::vector<std::string> others;
  std::copy_if(data.begin(), data.end(), std::back_inserter(others),
               [&](const std::string& entry) { return !folder.of_source.contains(entry); });
  const bool has_source = others.size() < data.size();
  if (intent.force) {
    return;
  }
  if (has_source && !others.empty()) {
    throw ValueError(
        fmt::format("this would replace more than the source, and {} would be lost; {}",
                    some_of(others), force_hint));
  }
  if (has_source && !intent.loss.empty()) {
    throw ValueError(
        fmt::format("this would replace the source and {}; save to another path, or {}",
                    intent.loss, force_hint));
  }
  if (!others.empty() && intent.protects_others) {
    throw ValueError(fmt::format("this would replace another checkpoint, and remove {}; {}",
                                 some_of(others), force_hint));
  }
}

Replacement replace_file(const Survey& folder, const Target& target, Intent intent) {
  const std::string file = target.name.file();
  if (!intent.is_drop_in && (folder.is_own(file) || folder.is_others(file))) {
    throw ValueError(fmt::format(
        "this is a shard that {} lists; to replace the whole checkpoint, save to that index",
        quote(folder.is_own(file) ? folder.own_indexes.front() : folder.index_of_other.at(file))));
  }
  Replacement plan{.has_old_file = folder.entries.contains(file)};
  if (target.name.index_wins() && !folder.own_indexes.empty() && !folder.is_own(file)) {
    const std::string message = fmt::format(
        "readers would open {} and not this file; to replace that checkpoint, save to its folder, "
        "{}",
        quote(folder.own_indexes.front()),
        quote(target.folder.empty() ? "./" : (target.folder / "").native()));
    if (!intent.is_drop_in) {
      throw ValueError(message);
    }
    plan.warnings.push_back(message);
  }
  std::copy_if(folder.entries.begin(), folder.entries.end(), std::back_inserter(plan.old_shards),
               io::is_unfinished);
  intent.protects_others = false;  // The caller named this very file.
  refuse_losses(folder, plan.has_old_file ? Entries{file} : Entries{}, intent);
  if (!intent.is_selection) {  // Readers would see all the tensors still, and the shards stay.
    intent.loss.clear();
  }
  refuse_losses(folder, folder.own_shards, intent);  // One shard must not hide all of them.
  return plan;
}

Replacement replace_checkpoint(const Survey& folder, const Target& target, const Intent& intent) {
  const std::string file = target.name.file();
  Replacement plan{.shards = target.name.shards(intent.shard_count),
                   .has_old_file = folder.entries.contains(file),
                   .old_indexes = folder.own_indexes,
                   .index_lists_file = folder.is_own(file)};
  for (const std::vector<std::string>& needed : {plan.shards, {file}}) {
    for (const std::string& entry : needed) {
      if (folder.is_others(entry)) {
        throw ValueError(fmt::format(
            "this would replace {}, which {} lists too; remove that index, or save elsewhere",
            quote(entry), quote(folder.index_of_other.at(entry))));
      }
    }
  }

  // A listed file that isn't named as a shard may serve other checkpoints too, and stays.
  Entries data = plan.has_old_file ? Entries{file} : Entries{};
  Entries unlisted;
  for (const std::string& entry : folder.entries) {
    if (io::is_unfinished(entry)) {
      plan.old_shards.push_back(entry);
    } else if (!folder.is_others(entry) && is_shard(entry) &&
               (folder.is_own(entry) || target.name.names_shard(entry))) {
      plan.old_shards.push_back(entry);
      (folder.is_own(entry) ? data : unlisted).insert(entry);
    }
  }
  // Beside a whole checkpoint, unlisted shards are what a kill left. Alone, they may be the data.
  const auto is_source = [&](const std::string& entry) { return folder.of_source.contains(entry); };
  if (data.empty() || std::any_of(unlisted.begin(), unlisted.end(), is_source)) {
    data.merge(unlisted);
  }
  std::copy_if(folder.own_shards.begin(), folder.own_shards.end(), std::inserter(data, data.end()),
               [&](const std::string& entry) { return !is_shard(entry); });
  refuse_losses(folder, data, intent);

  const auto is_taken = [&](const std::vector<std::string>& names) {
    return std::any_of(names.begin(), names.end(), [&](const std::string& entry) {
      return folder.is_own(entry) || folder.is_others(entry);
    });
  };
  for (std::size_t spare = 1; is_taken(plan.spare.empty() ? plan.shards : plan.spare); ++spare) {
    plan.spare = target.name.shards(intent.shard_count, spare);
  }
  return plan;
}

}  // namespace

Survey survey(const Target& target, const Contents* source, bool is_drop_in) {
  const io::Store& store = *target.store;
  Survey found;
  const std::string file = target.name.file();
  const std::vector<std::string> own_forms = target.name.forms();
  for (const std::string& entry : own_forms) {
    if (store.has(target.folder / entry)) {
      found.entries.insert(entry);
    }
  }
  // People save many thousands of new files to one folder, so a save lists it only if it must.
  const bool may_be_listed = !is_drop_in && (found.entries.contains(file) || is_shard(file));
  if ((target.form != Target::Form::file || may_be_listed) &&
      store.is_folder(store.absolute(target.folder))) {
    found.entries.merge(store.list_if(target.folder, [](std::string_view entry) {
      return os::is_visible(entry) ? is_index(entry) || is_shard(entry) : io::is_unfinished(entry);
    }));
  }
  Entries all = found.entries;
  for (const std::string& entry : found.entries) {
    const bool is_own_index = entry != file && std::ranges::count(own_forms, entry) != 0;
    if (is_own_index) {
      found.own_indexes.push_back(entry);
    }
    for (const std::string& shard : shards_listed_by(store, target.folder / entry)) {
      all.insert(shard);
      if (is_own_index) {
        found.own_shards.insert(shard);
      } else {
        found.index_of_other.emplace(shard, entry);
      }
    }
  }
  if (source != nullptr) {
    const std::set<std::string> ids = source->file_ids();
    std::copy_if(
        all.begin(), all.end(), std::inserter(found.of_source, found.of_source.end()),
        [&](const std::string& entry) { return ids.contains(store.id_of(target.folder / entry)); });
  }
  return found;
}

Replacement plan_replacement(const Survey& folder, const Target& target, const Intent& intent) {
  return target.form == Target::Form::file ? replace_file(folder, target, intent)
                                           : replace_checkpoint(folder, target, intent);
}

void fit_to_bucket(Replacement& plan, const Survey& folder, const Target& target,
                   const std::vector<std::string>& names, bool under_way) {
  plan.spare.clear();
  if (!names.empty()) {
    plan.shards = names;
  } else if (under_way || plan.replaces_any() || !plan.old_shards.empty()) {
    plan.shards = target.name.shards(plan.shards.size(), 1 + std::size_t{std::random_device()()});
  }
  if (std::ranges::any_of(names, [&](const auto& name) { return folder.entries.contains(name); })) {
    throw ValueError("another save has written shards of the same names meanwhile; save again");
  }
  // A shard that no index lists may be one that another save is just committing.
  std::erase_if(plan.old_shards, [&](const std::string& entry) {
    return !folder.is_own(entry) && target.store->age_of(target.folder / entry) < longest_commit;
  });
}

void refuse_replacing_in_place(const Survey& folder, const Target& target, const Replacement& plan,
                               std::vector<std::string> side_files, bool force) {
  std::vector<std::string> old = plan.old_indexes;
  if (plan.has_old_file) {
    old.push_back(target.name.file());
  }
  std::ranges::remove_copy_if(plan.old_shards, std::back_inserter(old), io::is_unfinished);
  constexpr std::string_view cause = "this file system can't replace a file in one step";
  if (std::ranges::any_of(old,
                          [&](const auto& entry) { return folder.of_source.contains(entry); })) {
    throw ValueError(fmt::format(
        "{}, so the source would be gone before it is read; save to another path", cause));
  }
  std::ranges::move(side_files, std::back_inserter(old));
  if (!old.empty() && !force) {
    throw ValueError(
        fmt::format("{}, so {} would be lost if the save failed; save to a new path, or {}", cause,
                    some_of(old), force_hint));
  }
}

}  // namespace tonnage::checkpoint
