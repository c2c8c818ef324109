#include "checkpoint/pipeline_saving.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

#include "checkpoint/model_folder.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/pipeline.hpp"
#include "formats/common.hpp"
#include "formats/model_config.hpp"
#include "os/file.hpp"
#include "os/paths.hpp"

namespace tonnage::checkpoint {
namespace {

/// The request in the names that one model has for its tensors.
SaveRequest request_for_model(const Model& model, const Contents& pipeline, SaveRequest request) {
  const std::string start = model.name + '.';
  const std::vector<bool> is_kept =
      match(pipeline.tensors, std::exchange(request.keep, {})).tensors;
  for (const TensorInfo& tensor : model.contents->tensors) {
    if (is_kept[pipeline.number_of(start + tensor.name)]) {
      request.keep.push_back(tensor.name);
    }
  }
  if (request.on_overflow) {
    request.on_overflow = [start, tell = request.on_overflow](const std::string& name) {
      tell(start + name);
    };
  }
  return request;
}

}  // namespace

PipelineSaving::PipelineSaving(const Target& target, const Contents& source,
                               const SaveRequest& request)
    : name_(os::checked_name(target.folder)),
      source_(source),
      index_(target.folder / formats::pipeline_entry),
      models_(models_of(source)) {
  formats::naming<ValueError>(name_, [&] { check_pipeline(source, target, request); });
  std::erase_if(models_, [](const Model& model) {
    return model.contents->whole && model.contents->tensors.empty();
  });
  folder_ = target.store->write_to(target.folder, io::MissingFolder::make);
  SaveRequest quiet = request;
  quiet.on_warning = {};  // The warnings wait until nothing can refuse the save.
  for (const Model& model : models_) {
    if (target.store->has(target.folder / model.name) &&
        !target.store->is_folder(target.folder / model.name)) {
      os::fail_at(target.folder / model.name, ENOTDIR);
    }
    savings_.emplace_back(target.folder / model.name, model.contents->tensors, model.contents.get(),
                          request_for_model(model, source, quiet));
  }
  if (!lies_in(source, target)) {
    const bool may_replace = request.force || std::ranges::any_of(savings_, &Saving::replaces_any);
    for (const Component& component : source.location.components) {
      if (component.exists && !component.has_weights) {
        side_files_.emplace_back(source, component.name, target, may_replace);
      }
    }
    side_files_.emplace_back(source, "", target, may_replace);
  }
  const WarningHandler on_warning = or_ignored(request.on_warning);
  for (const Saving& saving : savings_) {
    saving.warn(on_warning);
  }
  for (const SideFiles& files : side_files_) {
    std::ranges::for_each(files.warnings(), on_warning);
  }
}

void PipelineSaving::write(std::span<const std::optional<detail::Elements>> tensors,
                           const transfer::Context& context) {
  auto saving = savings_.begin();
  for (const Model& model : models_) {
    const std::size_t count = model.contents->tensors.size();
    saving++->write(tensors.first(count), context);
    tensors = tensors.subspan(count);
  }
}

detail::SaveResult PipelineSaving::commit(const transfer::Meter& meter) {
  for (Saving& saving : savings_) {
    saving.finish(meter);
  }
  meter.finish();
  const transfer::Report nobody;
  const transfer::Meter past_cancelling(what(), nobody, 0);
  detail::SaveResult all;
  const auto commit_all = [&] {
    if (!side_files_.empty() && side_files_.back().copies(formats::pipeline_entry) &&
        std::ranges::any_of(savings_, &Saving::replaces_any)) {
      folder_->remove(std::string(formats::pipeline_entry));
      folder_->sync();
    }
    for (Saving& saving : savings_) {
      const detail::SaveResult one = saving.commit(past_cancelling);
      std::ranges::copy(one.files, std::back_inserter(all.files));
      std::ranges::copy(one.removed, std::back_inserter(all.removed));
      std::ranges::copy(one.dtypes, std::back_inserter(all.dtypes));
    }
    std::ranges::for_each(side_files_, &SideFiles::write);
  };
  folder_->take_turn([&] { meter.finish(); }, commit_all);
  all.files.push_back(index_);
  return all;
}

}  // namespace tonnage::checkpoint
