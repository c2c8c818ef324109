#include "checkpoint/saving.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/conversion.hpp"
#include "checkpoint/model_folder.hpp"
#include "core/profiled.hpp"
#include "formats/common.hpp"
#include "formats/model_config.hpp"
#include "os/folder_lock.hpp"
#include "os/paths.hpp"
#include "transfer/job.hpp"
#include "transfer/quantise.hpp"
#include "transfer/run.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;
using formats::naming;

template <class Tensor>
std::size_t bytes_of(const std::vector<Tensor>& tensors) {
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    bytes += tensor.nbytes;
  }
  return bytes;
}

/// What a checkpoint would lose for good if the result replaced it.
std::string loss_of(const Contents* source, std::span<const DType> dtypes) {
  if (source == nullptr) {
    return {};
  }
  for (std::size_t at = 0; at < dtypes.size(); ++at) {
    if (dtypes[at] != source->tensors[at].dtype && element_size(dtypes[at]) == 1) {
      return "narrow it to fp8";
    }
  }
  return source->unread.empty() ? "" : "drop " + source->unread;
}

std::vector<fs::path> new_files(const Target& target, const Replacement& plan) {
  std::vector<fs::path> paths;
  for (const std::string& shard : plan.shards) {
    paths.push_back(target.folder / shard);
  }
  paths.push_back(target.folder / (paths.empty() ? target.name.file() : target.name.index()));
  return paths;
}

/// The old files whose names the new checkpoint doesn't use.
std::vector<fs::path> removed_files(const Target& target, const Replacement& plan) {
  std::set<std::string> entries(plan.old_shards.begin(), plan.old_shards.end());
  entries.insert(plan.old_indexes.begin(), plan.old_indexes.end());
  if (plan.has_old_file) {
    entries.insert(target.name.file());
  }
  for (const fs::path& file : new_files(target, plan)) {
    entries.erase(file.filename());
  }
  std::vector<fs::path> paths;
  for (const std::string& entry : entries) {
    paths.push_back(target.folder / entry);
  }
  return paths;
}

}  // namespace

Saving::Saving(const fs::path& path, std::vector<TensorInfo> tensors, const Contents* source,
               SaveOptions options, std::shared_ptr<ArchiveFile> archives)
    : name_(os::checked_name(path)),
      tensors_(std::move(tensors)),
      source_(source),
      options_(std::move(options)),
      archives_(std::move(archives)),
      target_([&] {
        Target target = choose_target(path, options_, source);
        target.is_raw = archives_ != nullptr;
        naming<ValueError>(name_, [&] { check_loadable(source, target, options_); });
        return target;
      }()),
      identity_(os::real_path(target_.folder / "") / target_.name.file()),
      dtypes_(choose_dtypes()),
      quantisation_(choose_quantisation()),
      results_(describe_results()),
      files_(naming<TypeError>(name_,
                               [&] {
                                 return naming<ValueError>(name_, [&] {
                                   return plan_files(results_, target_, source, options_);
                                 });
                               })),
      // An index can't name a shard that has no tensor, and so would lose the metadata.
      intent_{target_.has_shards() && !results_.empty() ? files_.size() : 0,
              quantisation_ ? "quantise it" : loss_of(source, dtypes_),
              options_.force,
              options_.protect_others,
              options_.drop_in,
              source != nullptr && source->whole != nullptr},
      loss_watch_(tensors_) {
  const Replacement plan = decide();
  const std::string quantization = quantisation_ ? quantisation_->config : "";
  side_files_.emplace(source, target_, plan, options_,
                      SideFiles::Weights{tensors_, dtypes_, quantization});
  warn(plan);
  destination_.emplace(target_, plan);
  create_files();
}

std::size_t Saving::source_bytes() const { return bytes_of(tensors_); }

void Saving::write(std::span<const std::optional<detail::Elements>> tensors,
                   transfer::Context context) {
  std::vector<detail::Side> places(results_.size());
  std::vector<std::size_t> order;
  for (std::size_t file = 0; file < files_.size(); ++file) {
    context.destinations.push_back(shards_[file].file);
    std::uint64_t offset = files_[file].header.size();
    for (const TensorInfo* result : files_[file].tensors) {
      order.push_back(
          static_cast<std::size_t>(static_cast<const Result*>(result) - results_.data()));
      places[order.back()] =
          transfer::in_file(file, std::exchange(offset, offset + result->nbytes), result->dtype);
    }
  }
  if (archives_) {
    context.on_written = std::bind_front(&ArchiveFile::note_written, archives_.get());
  }
  transfer::Batch batch;
  std::vector<transfer::Quantising> weights;
  for (const std::size_t at : order) {
    const Result& result = results_[at];
    const std::optional<detail::Elements>& src = tensors[result.origin];
    if (src && !quantises(result.origin)) {
      batch.add(
          {places[at], result.encoding(), {{src->size, 1}}, true}, *src,
          loss_watch_.watch(result.origin, result.dtype, src->side, src->side.device.is_cuda()));
    } else if (src && result.name == tensors_[result.origin].name) {
      // A snapshot is flat.
      weights.push_back({result.name,
                         src->has_shape ? *src
                                        : detail::Elements(src->side, *src->encoding,
                                                           Layout::row_major(result.shape), false),
                         quantisation_->block, places[at], places[at + 1]});
    }
  }
  transfer::Plan plan = transfer::plan_here(std::move(batch));
  const detail::Profiled scope("save", plan.bytes);
  transfer::run(std::move(plan), context);
  transfer::quantise(weights, context);
}

std::vector<fs::path> Saving::commit(const transfer::Meter& meter) {
  check_losses(name_, tensors_, dtypes_, loss_watch_.losses(), options_.on_overflow);
  if (archives_) {
    archives_->finish(*shards_.front().file);
  }
  for (const Shard& shard : shards_) {
    shard.file->sync();
  }
  const auto waiting = [&] { meter.finish(); };
  meter.finish();
  transfer::wait_for_earlier_saves(identity_, waiting);
  std::vector<fs::path> written;
  std::vector<fs::path> removed;
  {
    const os::FolderLock turn(destination_->folder(), waiting);
    const Replacement plan = decide();  // Another save may have had its turn meanwhile.
    written = new_files(target_, plan);
    removed = removed_files(target_, plan);
    intent_.shard_count != 0 ? destination_->commit(shards_, bytes_of(results_), plan)
                             : destination_->commit(*shards_.front().file, plan);
    side_files_->write();
  }
  if (options_.on_remove) {
    std::for_each(removed.begin(), removed.end(), options_.on_remove);
  }
  return written;
}

std::vector<DType> Saving::choose_dtypes() {
  SavedDtypes saved = choose_saved_dtypes(tensors_, source_, options_);
  if (!saved.warning.empty()) {
    warnings_.push_back(std::move(saved.warning));
  }
  return std::move(saved.dtypes);
}

std::optional<Quantisation> Saving::choose_quantisation() {
  if (options_.quantize.empty()) {
    return std::nullopt;
  }
  const std::string config = config_of_result(source_, target_).value_or("");
  Quantisation chosen = naming<ValueError>(name_, [&] {
    return Quantisation(tensors_, formats::model_types_in_config(config), options_);
  });
  if (!chosen.warning.empty()) {
    warnings_.push_back(chosen.warning);
  }
  options_.metadata[std::string(formats::quantization_key)] = chosen.config;
  return chosen;
}

std::vector<Result> Saving::describe_results() const {
  std::vector<Result> results;
  results.reserve(tensors_.size());
  for (std::size_t at = 0; at < tensors_.size(); ++at) {
    Result& result = results.emplace_back(Result{tensors_[at], at});
    result.dtype = quantises(at) ? DType::float8_e4m3fn : dtypes_[at];
    result.nbytes = result.nbytes / element_size(tensors_[at].dtype) * element_size(result.dtype);
    if (quantises(at)) {
      results.push_back({quantisation_->scales_of(tensors_[at], dtypes_[at]), at});
    }
  }
  return results;
}

Replacement Saving::decide() const {
  const Survey folder = survey(target_, source_, options_.drop_in);
  return naming<ValueError>(name_, [&] { return plan_replacement(folder, target_, intent_); });
}

void Saving::warn(const Replacement& plan) const {
  if (!options_.on_warning) {
    return;
  }
  for (const std::vector<std::string>* const warnings : {&warnings_, &plan.warnings}) {
    for (const std::string& warning : *warnings) {
      options_.on_warning(fmt::format("{}: {}", name_, warning));
    }
  }
  std::for_each(side_files_->warnings().begin(), side_files_->warnings().end(),
                options_.on_warning);
  if (target_.is_npy && source_ != nullptr && !source_->metadata.empty()) {
    options_.on_warning(name_ + ": a .npy file can't hold metadata, so that is left out");
  }
}

void Saving::create_files() {
  for (const FilePlan& plan : files_) {
    Shard& shard = shards_.emplace_back(
        Shard{&destination_->create(plan.header.size() + plan.data_bytes), {}});
    shard.file->write(0, plan.header);
    for (const TensorInfo* tensor : plan.tensors) {
      shard.tensors.push_back(tensor->name);
    }
  }
}

}  // namespace tonnage::checkpoint
