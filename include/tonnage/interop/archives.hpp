// Saves of PyTorch's files, for a binding that has pickled the saved object itself.
//
// torch.save writes one zip archive, and torch.distributed.checkpoint writes many of them back to
// back. Both are saved as a checkpoint is: by many threads, and in the old file's place only once
// they are whole and on the disk.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::detail {

struct ArchiveEntry {
  std::string name;
  /// Contiguous, on any device.
  View bytes;
  /// For a save in the background: an optimizer's tensor, which the caller keeps alive until
  /// `on_copied`. The call only takes its CRC, and doesn't wait for its snapshot. If the bytes that
  /// are written have another CRC, the save fails with StateError.
  bool is_lent = false;
};

/// One entry with an empty name stands for its bytes as they are, in no archive.
using Archive = std::vector<ArchiveEntry>;

struct ArchiveOptions {
  /// Of each entry's data, within its archive.
  std::size_t alignment = 64;
  Progress progress{};
  WarningHandler on_warning{};
  /// Allows replacing a file where the file system can't do that in one step.
  bool force = false;
  Remote remote{};
  /// If set, the file in the same folder whose permissions the new one takes.
  std::string like{};

  // For a save in the background.

  /// The most that its snapshot takes in all. The host's share is by default as in SaveOptions.
  std::optional<std::size_t> budget{};
  /// What the snapshot may take of each GPU, by its index.
  std::map<int, std::size_t> gpu_budgets{};
  /// Runs on the job's thread once it needs no lent entry any more. An exception fails the save.
  std::function<void()> on_copied{};
};

/// Returns each archive's size.
TONNAGE_API std::vector<std::size_t> save_archives(const std::filesystem::path& path,
                                                   std::span<const Archive> archives,
                                                   const ArchiveOptions& options);

/// As `save_async`.
TONNAGE_API SaveJob save_archives_async(const std::filesystem::path& path,
                                        std::span<const Archive> archives,
                                        const ArchiveOptions& options);

/// Throws ValueError for a path that those saves refuse, such as one in a Hugging Face cache.
TONNAGE_API void check_archive_path(const std::filesystem::path& path, const Remote& remote = {});

/// `save_archives` for one rank's data file in a folder of torch.distributed.checkpoint, under a
/// new name. The file takes the permissions of the old checkpoint's data.
TONNAGE_API std::vector<std::size_t> save_rank_file(const std::filesystem::path& path,
                                                    std::span<const Archive> archives,
                                                    const ArchiveOptions& options);

/// Writes such a folder's metadata to `path`, which puts the data files that it lists in the old
/// checkpoint's place. Then removes the old checkpoint, and what failed saves left an hour ago.
TONNAGE_API void commit_rank_files(const std::filesystem::path& path, std::string_view metadata,
                                   const Remote& remote = {});

}  // namespace tonnage::detail
