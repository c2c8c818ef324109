#include "checkpoint/target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>

#include "checkpoint/open.hpp"
#include "formats/common.hpp"
#include "formats/distributed_index.hpp"
#include "formats/model_config.hpp"
#include "formats/table.hpp"
#include "os/paths.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;
using Form = Target::Form;

/// For an index that is named with no size of shard.
constexpr std::size_t default_shard_bytes = 5'000'000'000;

[[noreturn]] void refuse(const fs::path& path, std::string_view cause) {
  throw ValueError(fmt::format("{}: {}", os::checked_name(path), cause));
}

/// A new name with no format's ending is a folder's if the save has more than one file to write.
bool names_folder(const io::Store& store, const fs::path& path, bool writes_several) {
  const std::string entry = path.filename();
  if (entry.empty() || store.is_folder(path)) {
    return true;
  }
  return writes_several && formats::format_to_write(entry) == nullptr &&
         !entry.ends_with(".json") && !formats::is_foreign_name(path) &&
         !(store.is_local() ? exists(os::status_of(path)) : store.has(path));
}

bool holds(const Target& target, const Name& name) {
  return std::ranges::any_of(name.forms(), [&](const std::string& form) {
    return target.store->has(target.folder / form);
  });
}

/// The checkpoint that a folder stands for: the one that its readers will look for.
Name name_in_folder(const Target& target, const std::string& variant, const Contents* source) {
  Name name{std::string(transformers_base)};
  if (const Name for_diffusers{std::string(diffusers_base)};
      !holds(target, name) &&
      (holds(target, for_diffusers) || holds(target, for_diffusers.with_variant(variant)))) {
    name = for_diffusers;
  }
  if (source == nullptr) {
    return name.with_variant(variant);
  }
  const Location& from = source->location;
  const bool in_place = from.by_folder && lies_in(*source, target);
  const bool is_sought_by_name =
      from.name.is_adapter() || from.name.base == diffusers_base ||
      from.name.base == mistral_base ||
      (from.name.base == transformers_base && from.store &&
       from.store->has(from.found.parent_path() / formats::config_entry));
  if (in_place || (from.by_folder && is_sought_by_name)) {
    name.base = from.name.base;
  } else if (from.by_folder && from.name.base.starts_with("open_clip_")) {
    name.base = open_clip_base;
  }
  const bool keeps_variant = variant.empty() && (in_place || from.variant_was_asked);
  return name.with_variant(keeps_variant ? from.name.variant : variant);
}

/// The cache would go on serving the files as those of a published commit.
void refuse_hub_cache(const fs::path& path, const fs::path& folder) {
  fs::path below;
  for (fs::path above = os::real_path(folder); above.has_relative_path();
       below = above.filename(), above = above.parent_path()) {
    if ((below.empty() || below == "snapshots" || below == "blobs" ||
         above.filename().native().starts_with("models--")) &&
        is_hub_cache(above)) {
      refuse(path, "this is in a Hugging Face cache; save to another folder");
    }
  }
}

/// A rename would replace the device itself, or a link such as /dev/stdout.
void refuse_special(const io::Store& store, const fs::path& path) {
  if (!store.is_local()) {
    return;
  }
  if (store.is_folder(path)) {
    os::fail_at(path, EISDIR);
  }
  if (is_other(os::status_of(path)) || os::link_target(path).native().starts_with("/proc/")) {
    refuse(path, "is a pipe or a device; a save needs a file's name");
  }
}

/// Whether something lies there that neither its name nor its content shows to be a checkpoint
/// of a format that a save writes.
bool is_other_file(const io::Store& store, const fs::path& path, const Remote& remote) {
  if (formats::format_to_write(path.native()) != nullptr || !store.is_file(path) ||
      store.open(path)->size() == 0) {
    return false;
  }
  try {
    open_checkpoint(path, {.remote = remote});
    return formats::format_of(*store.open(path)).lay_out == nullptr;
  } catch (const FormatError&) {
    return true;
  }
}

}  // namespace

bool lies_in(const Contents& source, const Target& target) {
  const io::StorePtr& from = source.location.store;
  if (!from || !target.store) {
    return false;
  }
  const std::string id = target.store->id_of(target.store->absolute(target.folder));
  return !id.empty() && id == from->id_of(source.location.found.parent_path());
}

Target choose_target(const fs::path& path, const SaveRequest& request, const Contents* source) {
  if (os::checked_name(path).empty()) {
    throw ValueError("the path to save to is empty");
  }
  const bool from_folder = source != nullptr && source->location.by_folder;
  const bool names_index = is_index(path.filename().native());
  Target target{.store = io::find_store_to_save(path, request.remote).store,
                .shard_bytes = request.shard_bytes,
                .like = request.like};
  const io::Store& store = *target.store;
  if (!names_index && names_folder(store, path, request.shard_bytes || from_folder)) {
    target.folder = path;
    target.form = Form::folder;
    target.name = name_in_folder(target, request.variant, source);
  } else {
    target.folder = path.parent_path();
    target.form = names_index || request.shard_bytes ? Form::shards : Form::file;
    target.name = Name::of(path.filename().native()).with_variant(request.variant);
  }
  target.keeps_shards =
      !request.shard_bytes && source != nullptr && source->is_sharded &&
      !target.name.is_adapter() &&
      (names_index ? lies_in(*source, target) : from_folder && target.form == Form::folder);
  if (names_index && !target.has_shards()) {
    target.shard_bytes = default_shard_bytes;
  }

  const std::string file = target.name.file();
  if (const formats::Format* const format =
          request.format != nullptr ? request.format : formats::format_to_write(file)) {
    target.format = format;
  }
  if (store.is_local()) {
    refuse_hub_cache(path, target.folder);
  }
  // Readers of the source's folder would open the result instead.
  if (source != nullptr && !source->files().empty() &&
      formats::is_distributed_index(*source->files().front()) &&
      ((target.form == Form::folder && lies_in(*source, target)) ||
       file.ends_with(formats::distributed_data_suffix) ||
       file.ends_with(formats::distributed_index_entry))) {
    refuse(path, "this would hide or damage a distributed checkpoint; save to another folder");
  }
  if (request.is_drop_in &&
      !request.shard_bytes) {  // Its callers mean to replace one file at most.
    if (target.form == Form::folder) {
      os::fail_at(path, EISDIR);
    }
    if (names_index) {
      refuse(path, "that name stands for an index; to save shards, give shard_bytes");
    }
  }
  if (!request.is_drop_in &&
      ((formats::is_foreign_name(file) && !request.any_name) || file.ends_with(".json"))) {
    refuse(path, "that name stands for another format; end it in .safetensors or .npy");
  }
  refuse_special(store, target.folder / file);
  if (request.protects_others && !request.force &&
      is_other_file(store, target.folder / file, request.remote)) {
    refuse(path,
           "this would replace a file that is no checkpoint; give force (--force in the command) "
           "to do it anyway");
  }
  if (target.has_shards()) {
    if (request.shard_bytes == 0) {
      refuse(path, "a shard can't be 0 bytes");
    }
    if (target.format != &formats::default_format() || is_shard(file)) {
      refuse(path, "neither a .npy file nor a shard can have shards");
    }
    refuse_special(store, target.folder / target.name.index());
  }
  return target;
}

Target choose_target(const Sink& sink, const SaveRequest& request, const Contents* /*source*/) {
  if (!sink.write) {
    throw ValueError(name_of(sink) + ": there is no function to write with");
  }
  if (request.shard_bytes || !request.variant.empty()) {
    throw ValueError(fmt::format("{}: {} needs a folder, and this is one file; save to a path",
                                 name_of(sink), request.shard_bytes ? "shard_bytes" : "variant"));
  }
  return {};
}

std::string name_of(const Sink& sink) {
  return sink.name.empty() ? "the sink" : detail::printable(sink.name);
}

}  // namespace tonnage::checkpoint
