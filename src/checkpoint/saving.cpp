#include "checkpoint/saving.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/wait_hook.hpp>

#include "checkpoint/conversion.hpp"
#include "checkpoint/model_folder.hpp"
#include "core/profiled.hpp"
#include "formats/common.hpp"
#include "formats/model_config.hpp"
#include "os/paths.hpp"
#include "transfer/job.hpp"
#include "transfer/quantise.hpp"
#include "transfer/run.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;
using formats::naming;
using Way = io::FolderWriter::Way;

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

void refuse_quantising_in_order(const std::string& name, const SaveOptions& options) {
  if (!options.quantize.empty()) {
    throw ValueError(
        name + ": quantize needs a file that can be written in any order; save to a local path");
  }
}

Target loadable_target(const fs::path& path, const SaveRequest& request, const Contents* source) {
  Target target = choose_target(path, request, source);
  naming<ValueError>(os::checked_name(path), [&] { check_loadable(source, target, request); });
  return target;
}

}  // namespace

Saving::Saving(std::string name, Target target, std::vector<TensorInfo> tensors,
               const Contents* source, SaveRequest request)
    : name_(std::move(name)),
      tensors_(std::move(tensors)),
      source_(source),
      options_(std::move(request)),
      target_(std::move(target)),
      dtypes_(choose_saved_dtypes(tensors_, source_, options_, warnings_)),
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
              options_.protects_others,
              options_.is_drop_in,
              source != nullptr && source->whole != nullptr},
      loss_watch_(tensors_.size()) {
  if (source != nullptr && !source->metadata.empty() && !files_.front().layout.holds_metadata) {
    warnings_.push_back(
        fmt::format("a {} file can't hold metadata, so that is left out", target_.format->endings));
  }
}

Saving::Saving(const fs::path& path, std::vector<TensorInfo> tensors, const Contents* source,
               const SaveRequest& request, std::shared_ptr<ArchiveFile> archives)
    : Saving(os::checked_name(path), loadable_target(path, request, source), std::move(tensors),
             source, request) {
  archives_ = std::move(archives);
  const io::Store& store = *target_.store;
  identity_ = store.is_local() ? (os::real_path(target_.folder / "") / target_.name.file()).native()
                               : store.id_of(target_.folder / target_.name.file());
  if (!store.is_local()) {
    refuse_quantising_in_order(name_, options_);
  }
  first_plan_ = decide();
  const std::string quantization = quantisation_ ? quantisation_->config : "";
  side_files_.emplace(source, target_, first_plan_, options_,
                      SideFiles::Weights{tensors_, dtypes_, quantization});
  std::ranges::copy(first_plan_.warnings, std::back_inserter(warnings_));
  warn(options_.on_warning);
  destination_.emplace(target_, first_plan_);
  const Way way = destination_->folder().way();
  if (way == Way::writes_in_place) {
    prepare_to_write_in_place();
  }
  const bool have_own_names = way != Way::renames && !first_plan_.shards.empty();
  for (std::size_t at = 0; at < files_.size(); ++at) {
    begin_file(destination_->create(have_own_names ? first_plan_.shards[at] : target_.name.file(),
                                    files_[at].size()));
  }
}

Saving::Saving(const Sink& sink, std::vector<TensorInfo> tensors, const Contents* source,
               const SaveRequest& request)
    : Saving(name_of(sink), choose_target(sink, request, source), std::move(tensors), source,
             request) {
  refuse_quantising_in_order(name_, options_);
  warn(options_.on_warning);
  begin_file(*own_sinks_.emplace_back(io::callback_sink(sink)));
}

std::size_t Saving::source_bytes() const {
  std::size_t bytes = 0;
  for (const TensorInfo& tensor : tensors_) {
    bytes += tensor.nbytes;
  }
  return bytes;
}

std::vector<std::size_t> Saving::required_order() const {
  std::vector<std::size_t> order;
  if (!sinks_.front()->takes_any_order()) {
    for (const FilePlan& file : files_) {
      for (const TensorInfo* result : file.layout.tensors) {
        order.push_back(static_cast<const Result*>(result)->origin);
      }
    }
  }
  return order;
}

void Saving::write(std::span<const std::optional<detail::Elements>> tensors,
                   transfer::Context context) {
  std::vector<detail::Side> places(results_.size());
  std::vector<std::size_t> order;
  for (std::size_t file = 0; file < files_.size(); ++file) {
    std::uint64_t offset = files_[file].layout.header.size();
    for (const TensorInfo* result : files_[file].layout.tensors) {
      order.push_back(
          static_cast<std::size_t>(static_cast<const Result*>(result) - results_.data()));
      places[order.back()] =
          transfer::in_file(file, std::exchange(offset, offset + result->nbytes), result->dtype);
    }
  }
  context.destinations = sinks_;
  if (archives_) {
    context.sources.emplace(1, archives_->runs());
    context.max_threads = std::min(context.max_threads, archives_->useful_threads());
  }
  transfer::Batch batch;
  batch.writes_in_order = !sinks_.front()->takes_any_order();
  std::map<std::size_t, detail::Quantised> weights;  // By the number of their result.
  for (const std::size_t at : order) {
    const Result& result = results_[at];
    const std::optional<detail::Elements>& src = tensors[result.origin];
    if (src && !quantises(result.origin)) {
      batch.add(
          {places[at], result.encoding(), {{src->size, 1}}, true}, *src,
          loss_watch_.watch(result.origin, result.dtype, src->side, src->side.device.is_cuda()));
    } else if (src && result.name == tensors_[result.origin].name) {
      places[at].quantised =
          &(weights[at] = quantisation_->weight_at(result.shape, places[at], places[at + 1]));
      batch.add({places[at], result.encoding(), {{src->size, 1}}, true}, *src);
    }
  }
  transfer::Plan plan = transfer::plan_here(std::move(batch));
  const detail::Profiled scope("save", plan.bytes);
  try {
    transfer::run(std::move(plan), context);
  } catch (const transfer::NotQuantisable& error) {
    const auto weight =
        std::ranges::find(weights, error.weight, [](const auto& each) { return &each.second; });
    throw ValueError(fmt::format("tensor {} {}; exempt it with keep",
                                 detail::quote(results_[weight->first].name), error.what()));
  }
}

void Saving::finish(const transfer::Meter& meter) {
  if (std::exchange(is_finished_, true)) {
    return;
  }
  check_losses(name_, tensors_, dtypes_, loss_watch_.losses(), options_.on_overflow);
  if (archives_) {
    archives_->complete();
  }
  // Readers see a file that is written in order as soon as it is finished, so all that can fail or
  // cancel comes first.
  if (sinks_.front()->is_seen_at_once()) {
    meter.finish();
  }
  const detail::WaitHook hook([&] { meter.repeat(); });
  std::ranges::for_each(sinks_, &io::Sink::finish);
}

detail::SaveResult Saving::commit(const transfer::Meter& meter) {
  // This may run out of memory, so it comes before a caller's sink gets its last byte.
  detail::SaveResult result{.removed = removed_, .dtypes = dtypes_};
  finish(meter);
  const detail::WaitHook hook([&] { meter.finish(); });
  const auto replace = [&](const Replacement& plan) {
    result.files = new_files(target_, plan);
    std::ranges::move(removed_files(target_, plan), std::back_inserter(result.removed));
    plan.shards.empty() ? destination_->commit_file(plan)
                        : destination_->commit_shards(files_, plan);
    side_files_->write();
  };
  if (fixed_plan_) {
    replace(*fixed_plan_);
  } else if (destination_) {
    const auto waiting = [&] { meter.finish(); };
    meter.finish();
    transfer::wait_for_earlier_saves(identity_, waiting);
    // Another save may have had its turn meanwhile, so the plan is made again.
    const auto replace_anew = [&] {
      target_.store->refresh();
      replace(decide());
    };
    // One upload is committed by one request, and needs no turn.
    io::FolderWriter& folder = destination_->folder();
    if (folder.way() == Way::uploads && target_.form == Target::Form::file) {
      replace_anew();
    } else {
      folder.take_turn(waiting, replace_anew);
    }
  }
  return result;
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

Replacement Saving::decide() {
  const bool follows_another = transfer::has_earlier_save(identity_);
  const Survey folder = survey(target_, source_, options_.is_drop_in);
  return naming<ValueError>(name_, [&] {
    Replacement plan = plan_replacement(folder, target_, intent_);
    if (!target_.store->is_local()) {
      fit_to_bucket(plan, folder, target_, first_plan_.shards, follows_another);
    }
    return plan;
  });
}

void Saving::warn(const WarningHandler& on_warning) const {
  if (!on_warning) {
    return;
  }
  for (const std::string& warning : warnings_) {
    on_warning(fmt::format("{}: {}", name_, warning));
  }
  if (side_files_) {
    std::ranges::for_each(side_files_->warnings(), on_warning);
  }
}

void Saving::prepare_to_write_in_place() {
  refuse_quantising_in_order(name_, options_);
  const transfer::Meter meter(what(), options_.progress, source_bytes());
  transfer::wait_for_earlier_saves(identity_, [&] { meter.start(); });
  const Survey folder = survey(target_, source_, options_.is_drop_in);
  naming<ValueError>(name_, [&] {
    const Replacement plan = plan_replacement(folder, target_, intent_);
    refuse_replacing_in_place(folder, target_, plan, side_files_->replaced(), options_.force);
    removed_ = removed_files(target_, plan);
    fixed_plan_ = destination_->make_room(plan);
  });
}

void Saving::begin_file(io::Sink& file) {
  const FilePlan& plan = files_[sinks_.size()];
  io::Sink& sink = file.is_seen_at_once()
                       ? *own_sinks_.emplace_back(io::withholding_sink(file, plan.size()))
                       : file;
  sink.write(0, plan.layout.header);
  sinks_.push_back(archives_ ? &archives_->write_to(sink) : &sink);
}

}  // namespace tonnage::checkpoint
