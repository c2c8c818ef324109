#include "checkpoint/destination.hpp"

#include <algorithm>
#include <tonnage/interop/cleanup.hpp>

#include "formats/common.hpp"
#include "formats/shard_index.hpp"
#include "os/file.hpp"
#include "os/workers.hpp"

namespace tonnage::checkpoint {

Destination::Destination(const Target& target, const Replacement& plan)
    : path_(target.folder),
      name_(target.name),
      folder_(target.store->write_to(path_, target.form == Target::Form::folder
                                                ? io::MissingFolder::make
                                                : io::MissingFolder::refuse)),
      old_data_(!target.like.empty()                           ? target.like
                : plan.has_old_file || plan.old_shards.empty() ? name_.file()
                                                               : plan.old_shards.back()) {
  // A name that is too long fails here, before the work.
  folder_->has(target.has_shards() ? name_.shards(1, 1).front() : name_.file());
}

Replacement Destination::make_room(const Replacement& plan) {
  remove(plan.old_indexes);
  remove(plan.old_shards);
  // A mount may allow overwriting a file, and not removing one.
  overwrites_ = plan.has_old_file && plan.shards.empty();
  if (plan.has_old_file && !overwrites_) {
    remove({name_.file()});
  }
  return {.shards = plan.shards};
}

io::Sink& Destination::create(const std::string& name, std::uint64_t size) {
  return *files_.emplace_back(
      folder_->create({.name = name, .size = size, .like = old_data_, .overwrites = overwrites_}));
}

void Destination::commit_file(const Replacement& plan) {
  if (plan.index_lists_file) {
    remove(plan.old_indexes);
  }
  folder_->commit(*files_.front(), name_.file());
  folder_->sync();
  remove(plan.old_indexes);
  remove(plan.old_shards);
}

void Destination::commit_shards(std::span<const FilePlan> shards, const Replacement& plan) {
  const std::string index = name_.index();
  const std::vector<std::string>& first_names = plan.spare.empty() ? plan.shards : plan.spare;
  io::Sink& last_index = write_index(shards, plan.shards);
  io::Sink& first_index = plan.spare.empty() ? last_index : write_index(shards, plan.spare);
  bool may_have_switched = false;
  try {
    for_each(shards.size(), [&](std::size_t at) { folder_->commit(*files_[at], first_names[at]); });
    folder_->sync();
    // A request may take effect though its reply is lost.
    may_have_switched = folder_->way() == io::FolderWriter::Way::uploads;
    folder_->commit(first_index, index);
  } catch (...) {
    detail::attempt([&] { remove(may_have_switched ? std::vector<std::string>() : first_names); });
    throw;
  }
  folder_->sync();
  remove(plan.old_indexes, {index});
  if (plan.has_old_file) {  // It would be opened in place of the index.
    remove({name_.file()});
  }
  remove(plan.old_shards, first_names);
  if (plan.spare.empty()) {
    return;
  }
  for (std::size_t at = 0; at < shards.size(); ++at) {
    folder_->copy(plan.spare[at], plan.shards[at]);
  }
  folder_->sync();
  folder_->commit(last_index, index);
  folder_->sync();
  remove(plan.spare);
}

io::Sink& Destination::write_index(std::span<const FilePlan> shards,
                                   const std::vector<std::string>& names) {
  formats::Shards listed;
  std::size_t total_bytes = 0;
  for (std::size_t at = 0; at < shards.size(); ++at) {
    std::ranges::transform(shards[at].layout.tensors, std::back_inserter(listed[names[at]]),
                           &TensorInfo::name);
    total_bytes += shards[at].data_bytes;
  }
  const std::string index = name_.index();
  const std::string text = formats::naming<ValueError>(
      os::checked_name(path_ / index), [&] { return formats::index_text(listed, total_bytes); });
  io::Sink& file = *files_.emplace_back(
      folder_->create({index, text.size(), folder_->has(index) ? index : old_data_}));
  file.write(0, text);
  file.finish();
  return file;
}

void Destination::for_each(std::size_t count, const std::function<void(std::size_t)>& step) const {
  os::parallel_for_disk(count, folder_->way() == io::FolderWriter::Way::uploads ? count : 1, step);
}

/// The removals are on the disk when this returns. `except` is sorted.
void Destination::remove(const std::vector<std::string>& entries,
                         const std::vector<std::string>& except) const {
  for_each(entries.size(), [&](std::size_t at) {
    if (!std::binary_search(except.begin(), except.end(), entries[at])) {
      folder_->remove(entries[at]);
    }
  });
  if (!entries.empty()) {
    folder_->sync();
  }
}

}  // namespace tonnage::checkpoint
