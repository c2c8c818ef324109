// One save, from its plan to its commit.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/archive_file.hpp"
#include "checkpoint/destination.hpp"
#include "checkpoint/file_plan.hpp"
#include "checkpoint/losses.hpp"
#include "checkpoint/quantisation.hpp"
#include "checkpoint/side_files.hpp"
#include "transfer/context.hpp"

namespace tonnage::checkpoint {

/// Until `commit`, its files have no names, and it has changed nothing.
class Saving {
 public:
  /// Decides what to write and to replace, refuses what it must, and makes the files. `source` is
  /// the checkpoint that the tensors come from, which outlives this, or null. With `archives`, the
  /// tensors are its pieces.
  Saving(const std::filesystem::path& path, std::vector<TensorInfo> tensors, const Contents* source,
         SaveOptions options, std::shared_ptr<ArchiveFile> archives = nullptr);

  /// Starts the save's messages.
  std::string what() const { return name_ + ": the save"; }
  /// The same for all saves of one checkpoint.
  const std::string& identity() const { return identity_; }
  const SaveOptions& options() const { return options_; }
  /// Of all the tensors, in their own dtypes.
  std::size_t source_bytes() const;

  /// Writes the tensors that have elements here. Each is written once, in one call or another.
  void write(std::span<const std::optional<detail::Elements>> tensors, transfer::Context context);

  /// Puts the files in the old checkpoint's place, and returns their paths. `meter` hears that all
  /// is done, and can still cancel while the save waits for its turn.
  std::vector<std::filesystem::path> commit(const transfer::Meter& meter);

 private:
  std::vector<DType> choose_dtypes();
  /// Its config goes into the metadata.
  std::optional<Quantisation> choose_quantisation();
  bool quantises(std::size_t tensor) const {
    return quantisation_ && quantisation_->is_chosen[tensor];
  }
  std::vector<Result> describe_results() const;
  Replacement decide() const;
  void warn(const Replacement& plan) const;
  void create_files();

  std::string name_;
  std::vector<TensorInfo> tensors_;
  const Contents* source_;
  SaveOptions options_;
  std::shared_ptr<ArchiveFile> archives_;
  Target target_;
  std::string identity_;
  /// Those from the choices below, to be given once nothing can refuse the save.
  std::vector<std::string> warnings_;
  std::vector<DType> dtypes_;
  std::optional<Quantisation> quantisation_;
  std::vector<Result> results_;
  std::vector<FilePlan> files_;
  Intent intent_;
  std::optional<SideFiles> side_files_;
  std::optional<Destination> destination_;
  std::vector<Shard> shards_;
  LossWatch loss_watch_;
};

}  // namespace tonnage::checkpoint
