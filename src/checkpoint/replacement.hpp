// Decides what a save replaces. A save removes only what it was asked to.
//
// `survey` reads the target's folder, and `plan_replacement` is a pure function of what that found.
// A save does both before its work, so that a refusal is quick, and again under the folder's lock.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/target.hpp"

namespace tonnage::checkpoint {

/// What a folder holds that a save could replace or disturb.
struct Survey {
  bool is_own(const std::string& entry) const { return own_shards.contains(entry); }
  bool is_others(const std::string& entry) const { return index_of_other.contains(entry); }

  std::set<std::string> entries{};
  /// The target checkpoint's own indexes, and the shards that they list, whether or not they exist.
  std::vector<std::string> own_indexes{};
  std::set<std::string> own_shards{};
  /// The shards that other indexes list, each with the first such index.
  std::map<std::string, std::string> index_of_other{};
  /// The entries that are files of the checkpoint being saved, under whatever name.
  std::set<std::string> of_source{};
};

/// `source` is the checkpoint that is being saved, or null.
Survey survey(const Target& target, const Contents* source, bool is_drop_in);

/// What a save will write, and what its caller allows. The flags are those of SaveRequest.
struct Intent {
  /// 0 for a single file.
  std::size_t shard_count = 0;
  /// What the source has and the result lacks, such as "narrow it to fp8". Empty for nothing.
  std::string loss{};
  bool force = false;
  bool protects_others = false;
  bool is_drop_in = false;
  /// Whether the save has only some of its source's tensors.
  bool is_selection = false;
};

struct Replacement {
  /// The new shards' names. If an old index lists any of them, they are first written as `spare`.
  std::vector<std::string> shards{};
  std::vector<std::string> spare{};

  // What is there now, and is replaced or removed.
  bool has_old_file = false;
  std::vector<std::string> old_indexes{};
  /// With what killed saves have left.
  std::vector<std::string> old_shards{};
  /// Whether an old index lists the single file as a shard.
  bool index_lists_file = false;

  std::vector<std::string> warnings{};

  bool replaces_any() const { return has_old_file || !old_indexes.empty(); }
};

/// Throws a ValueError that doesn't name the path.
Replacement plan_replacement(const Survey& folder, const Target& target, const Intent& intent);

/// Changes a plan for a bucket, which can't rename, and where two saves may overlap in spite of
/// their turns. Shards get the usual names only if no other save has left files or is `under_way`,
/// and else names that no other save has. They keep the `names` that an earlier plan gave them; if
/// those are taken by now, it throws such a ValueError.
void fit_to_bucket(Replacement& plan, const Survey& folder, const Target& target,
                   const std::vector<std::string>& names, bool under_way);

/// For a folder that writes in place, where the old files go before the new ones are whole. Throws
/// such a ValueError if the plan or the `side_files` replace any file, unless `force` allows that.
void refuse_replacing_in_place(const Survey& folder, const Target& target, const Replacement& plan,
                               std::vector<std::string> side_files, bool force);

}  // namespace tonnage::checkpoint
