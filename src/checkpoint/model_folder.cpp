#include "checkpoint/model_folder.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "formats/common.hpp"
#include "formats/model_config.hpp"
#include "os/paths.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;
using formats::config_entry;

bool lies_beneath(const fs::path& path, const fs::path& folder) {
  const fs::path within = path.lexically_relative(folder);
  return !within.empty() && *within.begin() != "..";
}

/// The folder whose config and tokenizer the result will have.
io::StoredPath folder_of_configs(const Contents* source, const Target& target) {
  return folder_taken_along(source, target).value_or(io::StoredPath{target.store, target.folder});
}

/// The library of a model that isn't transformers'. Empty for one that is, and for an unknown one.
std::string_view other_library(const Contents* source, const Target& target) {
  const std::optional<std::string> config = config_of_result(source, target);
  const auto has = [&](std::string_view key) {
    return config && formats::config_has(*config, key);
  };
  const std::string& base = target.name.base;
  if (base == adapter_base) {
    return "PEFT";
  }
  if (base == diffusers_base || base == lora_base || has("_diffusers_version")) {
    return "diffusers";
  }
  if (base == open_clip_base) {
    return "open_clip";
  }
  if (has("pretrained_cfg") && !has("model_type")) {
    return "timm";
  }
  const io::StoredPath folder = folder_of_configs(source, target);
  return base == mistral_base || (!config && folder.has(formats::params_entry))
             ? "a reader of params.json"
             : "";
}

void check_sharded(const Contents* source, const Target& target) {
  const std::string_view library = other_library(source, target);
  const std::optional<std::string> config = config_of_result(source, target);
  const bool config_names_file = config && target.name.base != transformers_base &&
                                 source != nullptr && !source->is_sharded &&
                                 formats::config_has(*config, formats::weights_key);
  if (target.name.is_adapter() || library == "timm" || library == "open_clip" ||
      config_names_file) {
    throw ValueError(fmt::format(
        "{} loads this model only from a single file; leave out shard_bytes (--shard-size in the "
        "command)",
        config_names_file ? "transformers" : library));
  }
}

void check_quantised(const Contents* source, const Target& target) {
  if (const std::string_view library = other_library(source, target); !library.empty()) {
    throw ValueError(
        fmt::format("{} couldn't load this model, as quantize writes transformers' schemes; for "
                    "another reader, save to a file",
                    library));
  }
  const io::StoredPath folder = folder_of_configs(source, target);
  const std::optional<std::string> config = config_of_result(source, target);
  if (config ? !formats::is_config(*config) : folder.has(config_entry)) {
    throw ValueError(fmt::format("{} can't declare the quantised weights, as it is {}",
                                 os::checked_name(folder.path / config_entry),
                                 !config           ? "no file within its folder"
                                 : config->empty() ? "empty"
                                                   : "no JSON object"));
  }
}

void refuse_link_outside(const io::StoredPath& folder, const fs::path& entry) {
  if (links_outside(folder, entry)) {
    throw ValueError(fmt::format(
        "{} is a link that leads out of the model's files, and the result wouldn't load without "
        "it; copy it into the folder, or give force (--force in the command)",
        os::checked_name(folder.path / entry)));
  }
}

[[noreturn]] void refuse_selection() {
  throw ValueError(
      "readers would load this model with random weights for the tensors that are not selected; "
      "save to a file, or give force (--force in the command)");
}

}  // namespace

std::optional<io::StoredPath> folder_taken_along(const Contents* source, const Target& target) {
  // A config beside a GGUF file is for other names of tensors.
  if (target.form != Target::Form::folder || source == nullptr || !source->metadata_types.empty()) {
    return std::nullopt;
  }
  const Location& from = source->location;
  const bool replaces_itself = lies_in(*source, target) && from.name.file() == target.name.file();
  if (!from.by_folder && !replaces_itself) {
    return std::nullopt;
  }
  return io::StoredPath{from.store, from.found.parent_path()};
}

bool links_outside(const io::StoredPath& folder, const fs::path& entry) {
  if (!folder.store->is_local()) {
    return false;
  }
  const fs::path home = os::real_path(folder.path / "");
  const fs::path file = os::real_path(folder.path / entry);
  if (lies_beneath(file, home)) {
    // A clone's own settings may hold a token.
    return lies_beneath(file, home / ".git") && !lies_beneath(file, home / ".git/annex");
  }
  // A snapshot's files are links to its repository's blobs, which may be links to shared ones.
  for (fs::path above = home; above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() == "snapshots" && is_hub_cache(above.parent_path())) {
      const fs::path repository = above.parent_path();
      return !lies_beneath(file, repository) &&
             !lies_beneath(file, repository.parent_path() / "blobs");
    }
  }
  return true;
}

std::optional<std::string> config_of_result(const Contents* source, const Target& target) {
  const io::StoredPath folder = folder_of_configs(source, target);
  if (target.form != Target::Form::folder || !folder.has_file(config_entry) ||
      links_outside(folder, config_entry)) {
    return std::nullopt;
  }
  return formats::first_bytes(*folder.open(config_entry), formats::max_header_bytes);
}

void check_loadable(const Contents* source, const Target& target, const SaveOptions& options) {
  if (target.has_shards()) {
    check_sharded(source, target);
  }
  if (target.form == Target::Form::folder && !options.quantize.empty()) {
    check_quantised(source, target);
  }
  const std::optional<io::StoredPath> from = folder_taken_along(source, target);
  if (!from) {
    return;
  }
  const Name& name = target.name;
  if (name.is_adapter() && !name.variant.empty() && !target.store->has(target.folder / name.base)) {
    throw ValueError(fmt::format("{} loads no variant of an adapter; leave out the variant",
                                 other_library(source, target)));
  }
  if (!options.force && !lies_in(*source, target) && from->has_file(config_entry)) {
    refuse_link_outside(*from, config_entry);
  }
  // In place, the loss of the other tensors is the reason to give.
  if (source->whole && !options.force && !lies_in(*source, target) &&
      (from->has(config_entry) || name.is_adapter())) {
    refuse_selection();
  }
}

void check_pipeline(const Contents& source, const Target& target, const SaveOptions& options) {
  for (const auto& [name, model] : source.all().models) {
    if (!formats::has_form(model->location.found.filename().native(),
                           "@(model|*pytorch_model).*@(safetensors|bin|json)")) {
      throw ValueError(fmt::format(
          "diffusers doesn't look for weights in {}, so it is unclear what to call the result; "
          "save each component alone, with key (--key in the command)",
          model->name));
    }
  }
  if (options.force) {
    return;
  }
  const io::StoredPath from{source.location.store, source.location.found.parent_path()};
  const bool is_in_place = lies_in(source, target);
  for (const Component& component : source.location.components) {
    // Pipelines often share a component through a link.
    const fs::path folder = target.folder / component.name;
    if (target.store->is_local() && (component.has_weights || !is_in_place) &&
        !os::link_target(folder).empty()) {
      throw ValueError(fmt::format(
          "{} is a link, so this would change another folder; remove it, or give force (--force in "
          "the command)",
          os::checked_name(folder)));
    }
    if (component.exists && !is_in_place) {
      refuse_link_outside(from, component.name);
    }
  }
  if (!is_in_place) {
    refuse_link_outside(from, formats::pipeline_entry);
    if (source.whole) {
      refuse_selection();
    }
  }
}

}  // namespace tonnage::checkpoint
