// One save, from its plan to its commit.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <tonnage/interop/saves.hpp>
#include <vector>

#include "checkpoint/archive_file.hpp"
#include "checkpoint/destination.hpp"
#include "checkpoint/file_plan.hpp"
#include "checkpoint/losses.hpp"
#include "checkpoint/quantisation.hpp"
#include "checkpoint/side_files.hpp"
#include "transfer/context.hpp"

namespace tonnage::checkpoint {

/// Until `commit`, a save has changed nothing, except in a folder that writes in place.
class Saving {
 public:
  /// Decides what to write and to replace, refuses what it must, and makes the files. `source` is
  /// the checkpoint that the tensors come from, which must outlive the save, or null. With
  /// `archives`, the tensors are its pieces.
  Saving(const std::filesystem::path& path, std::vector<TensorInfo> tensors, const Contents* source,
         const SaveRequest& request, std::shared_ptr<ArchiveFile> archives = nullptr);
  Saving(const Sink& sink, std::vector<TensorInfo> tensors, const Contents* source,
         const SaveRequest& request);

  /// Starts the save's messages.
  std::string what() const { return name_ + ": the save"; }
  /// The same for all saves of one checkpoint.
  const std::string& identity() const { return identity_; }
  const SaveOptions& options() const { return options_; }
  /// The size of all the tensors, in their own dtypes.
  std::size_t source_bytes() const;

  /// The tensors in the only order in which the files take them. Empty if any order will do.
  std::vector<std::size_t> required_order() const;
  bool writes_as_fast_as_memory() const { return sinks_.front()->is_as_fast_as_memory(); }
  /// Writes the tensors that have elements here. Each is written once, in one call or another.
  void write(std::span<const std::optional<detail::Elements>> tensors, transfer::Context context);

  /// Whether the target held a checkpoint of this name when the save began.
  bool replaces_any() const { return first_plan_.replaces_any(); }
  /// Repeats the warnings that the constructor gave to the request's handler.
  void warn(const WarningHandler& on_warning) const;
  /// Checks the conversions and completes the files, which is all that is likely to fail.
  void finish(const transfer::Meter& meter);
  /// Finishes the files if need be, and puts them in the old checkpoint's place. `meter` hears that
  /// all is done, and can still cancel while the save waits for its turn.
  detail::SaveResult commit(const transfer::Meter& meter);

 private:
  /// Lays the files out, and touches none.
  Saving(std::string name, Target target, std::vector<TensorInfo> tensors, const Contents* source,
         SaveRequest request);

  /// Its config goes into the metadata.
  std::optional<Quantisation> choose_quantisation();
  bool quantises(std::size_t tensor) const {
    return quantisation_ && quantisation_->is_chosen[tensor];
  }
  std::vector<Result> describe_results() const;
  Replacement decide();
  void prepare_to_write_in_place();
  /// Takes the sink of the next file, and writes its header.
  void begin_file(io::Sink& file);

  std::string name_;
  std::vector<TensorInfo> tensors_;
  const Contents* source_;
  SaveRequest options_;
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
  /// In a folder that writes in place, the plan is made once, before the files.
  std::optional<Replacement> fixed_plan_;
  /// The plan from when the save began. In a bucket, it fixes the shards' names.
  Replacement first_plan_;
  std::vector<std::unique_ptr<io::Sink>> own_sinks_;
  /// Where each file's bytes go, which may wrap the file's own sink.
  std::vector<io::Sink*> sinks_;
  std::vector<std::filesystem::path> removed_;
  LossWatch loss_watch_;
  bool is_finished_ = false;
};

}  // namespace tonnage::checkpoint
