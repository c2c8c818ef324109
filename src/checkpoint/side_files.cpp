#include "checkpoint/side_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "checkpoint/conversion.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/read.hpp"
#include "formats/common.hpp"
#include "formats/model_config.hpp"
#include "formats/quantization_config.hpp"
#include "formats/table.hpp"
#include "os/file.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;

using formats::config_entry;
using formats::has_form;

/// Files of these formats may hold the model's weights, or something else, such as a small head.
bool may_hold_weights(const std::string& entry) {
  return has_form(entry, "*.@(safetensors|bin|pt|pth|ckpt|pkl|npz|npy|pb|pdparams)");
}

std::uint64_t bytes_of_files(const Contents& contents) {
  std::uint64_t bytes = 0;
  for (const io::SourcePtr& file : contents.files()) {
    bytes += file->size();
  }
  return bytes;
}

bool have_same_bytes(const io::Source& a, const io::Source& b) {
  bool same = a.size() == b.size();
  for (std::uint64_t at = 0; same && at < a.size(); at += detail::mib) {
    const std::size_t bytes = std::min<std::uint64_t>(detail::mib, a.size() - at);
    same = a.read_text(at, bytes) == b.read_text(at, bytes);
  }
  return same;
}

}  // namespace

bool is_copy_of_weights(const std::string& entry, const Name& name) {
  if ((is_index(entry) && has_form(entry, "*.*.index.*")) || is_shard(entry) ||
      has_form(entry,
               "*.@(onnx|onnx_data|onnx.data|gguf|tflite|mlmodel|h5|msgpack|ot|nemo|distcp)") ||
      has_form(entry, "@(openvino_model.*|__+([0-9]).metadata)")) {
    return true;
  }
  const std::string stem = fs::path(name.base).stem();
  return may_hold_weights(entry) &&
         (entry.starts_with(stem + '.') ||
          has_form(entry, "@(model|*pytorch_model|tf_model|flax_model|consolidated)[.-]*"));
}

SideFiles::SideFiles(const Contents* source, const Target& target, const Replacement& plan,
                     const SaveRequest& options, const Weights& weights)
    : to_{target.store, target.folder} {
  list_copies(source, target, plan, options, weights);
  if ((target.name.base == transformers_base || target.name.base == diffusers_base) &&
      !options.is_drop_in && to_.has_file(config_entry)) {
    check_config(source, target, options, weights);
  }
}

SideFiles::SideFiles(const Contents& pipeline, const std::string& subfolder, const Target& target,
                     bool may_replace)
    : from_{pipeline.location.store, pipeline.location.found.parent_path()},
      to_{target.store, target.folder} {
  if (!subfolder.empty()) {
    if (links_outside(from_, subfolder)) {
      leave_out(subfolder, "is a link that leads out of the model's files");
      return;
    }
    from_.path /= subfolder;
    to_.path /= subfolder;
  }
  list_folder(pipeline,
              subfolder.empty() ? pipeline.location.components : std::span<const Component>());
  if (from_.has_file(config_entry)) {
    add_copy(config_entry);
  }
  note_leftovers(target.name, {});
  const bool has_index = subfolder.empty() && copies(formats::pipeline_entry);
  settle_copies(target.name, may_replace);
  // The commit may remove the old index, even one that is the same.
  if (has_index && (target.name.variant.empty() || copies(formats::pipeline_entry))) {
    add_text(formats::pipeline_entry);
  }
}

bool SideFiles::copies(std::string_view entry) const {
  return std::ranges::count(copies_, entry, &Copy::entry) != 0;
}

// Readers go by the config, and would take codes for weights, or weights for codes.
void SideFiles::check_config(const Contents* source, const Target& target,
                             const SaveOptions& options, const Weights& weights) {
  const io::SourcePtr file = to_.open(config_entry);
  const std::string text = formats::first_bytes(*file, formats::max_header_bytes);
  const std::string_view declared = formats::quantization_in_config(text);
  const bool quantises = !weights.quantization.empty();
  if (quantises ? declared == weights.quantization
                : declared.empty() || find_quantised(weights.tensors) != nullptr) {
    return;
  }
  const bool is_rewritten = copies(config_entry);
  const bool source_stays = source != nullptr && !source->files().empty() &&
                            lies_in(*source, target) &&
                            formats::format_of(*source->files().front()).lay_out == nullptr;
  if (is_rewritten && !source_stays) {
    return;
  }
  const std::string message =
      fmt::format("{}: this would {}, and readers would run them wrongly", file->name(),
                  is_rewritten ? "no longer describe the source's own weights"
                  : quantises  ? "not say that the new weights are quantised"
                               : "say that the new weights are quantised");
  if (!options.force && (quantises || (source != nullptr && source->is_decoded))) {
    throw ValueError(message +
                     "; save to a folder of its own, or give force (--force in the command)");
  }
  warnings_.push_back(message);
}

void SideFiles::list_copies(const Contents* source, const Target& target, const Replacement& plan,
                            const SaveOptions& options, const Weights& weights) {
  const std::optional<io::StoredPath> taken = folder_taken_along(source, target);
  const bool from_folder = taken.has_value();
  if (target.form != Target::Form::folder || (!from_folder && weights.quantization.empty())) {
    return;
  }
  // Weights that come without a config are quantised for the one that the folder has.
  from_ = taken.value_or(to_);
  const bool is_in_place = !from_folder || lies_in(*source, target);
  const bool has_config = from_.has_file(config_entry);
  if (!is_in_place && (has_config || from_.has("adapter_config.json") ||
                       from_.has(formats::params_entry) || target.name.base == open_clip_base)) {
    list_folder(*source);
    note_leftovers(target.name, plan);
  }
  if (has_config) {
    add_config(from_folder ? source : nullptr, target.name, options, weights);
  }
  if (from_folder && source->is_decoded && target.name.base == mistral_base) {
    add_decoded_params();
  }
  for (const std::string_view entry : formats::quantization_entries) {
    if (from_folder && source->is_decoded) {
      std::erase_if(copies_, [&](const Copy& copy) { return copy.entry == entry; });
      if (to_.has(entry) && target.name.variant.empty()) {
        warnings_.push_back(os::checked_name(to_.path / entry) +
                            ": this describes the weights as they were quantised; remove it");
      }
    }
  }
  settle_copies(target.name, is_in_place || plan.replaces_any() || options.force);
}

void SideFiles::settle_copies(const Name& name, bool may_replace) {
  // A variant shares the files of the folder's default checkpoint, and changes none.
  const bool is_variant = !name.variant.empty();
  std::erase_if(copies_, [&](const Copy& copy) {
    return is_variant ? to_.has(copy.entry) : is_there_already(copy);
  });
  for (const Copy& copy : copies_) {
    from_.open(copy.entry);  // It must be readable.
    if (to_.has(copy.entry) && !may_replace) {
      throw ValueError(fmt::format(
          "{}: the model's own would replace this file; give force (--force in the command) to do "
          "it anyway",
          os::checked_name(to_.path / copy.entry)));
    }
  }
}

SideFiles::Copy* SideFiles::add_copy(const fs::path& entry) {
  if (links_outside(from_, entry)) {
    leave_out(entry, "is a link that leads out of the model's files");
    return nullptr;
  }
  return &copies_.emplace_back(Copy{entry});
}

std::string* SideFiles::add_text(std::string_view entry) {
  std::erase_if(copies_, [&](const Copy& copy) { return copy.entry == entry; });
  Copy* const copy = add_copy(entry);
  if (copy == nullptr) {
    return nullptr;
  }
  const io::SourcePtr file = from_.open(entry);
  return file->size() > formats::max_header_bytes
             ? nullptr
             : &copy->text.emplace(file->read_text(0, file->size()));
}

void SideFiles::leave_out(const fs::path& entry, std::string_view why) {
  warnings_.push_back(
      fmt::format("{}: left out, as it {}", os::checked_name(from_.path / entry), why));
}

void SideFiles::add_config(const Contents* source, const Name& name, const SaveOptions& options,
                           const Weights& weights) {
  std::string* const text = add_text(config_entry);
  if (text == nullptr) {
    return;
  }
  // This names the file that transformers opens instead of its usual ones.
  if (name.base == transformers_base) {
    *text = formats::config_without(*text, {formats::weights_key});
  }
  // A model can't be built in fp8, so its config goes on naming the dtype to compute in.
  if (source != nullptr && options.dtype && element_size(*options.dtype) > 1 &&
      kept_tensors_fit(*source, *options.dtype, weights.dtypes)) {
    *text = formats::config_with_dtype(*text, *options.dtype);
  }
  if (!weights.quantization.empty() || (source != nullptr && source->is_decoded)) {
    *text = formats::config_with_quantization(*text, weights.quantization);
  }
}

void SideFiles::add_decoded_params() {
  if (from_.has_file(formats::params_entry)) {
    if (std::string* const text = add_text(formats::params_entry)) {
      *text = formats::config_without(*text, {formats::quantization_key, "quantization"});
    }
  }
}

// `from_pretrained` casts every weight to the config's dtype, so that must hold those that were
// kept.
bool SideFiles::kept_tensors_fit(const Contents& source, DType dtype,
                                 std::span<const DType> saved) {
  const std::vector<DType> loaded = choose_dtypes(source.tensors, dtype, {}, source.all_tensors());
  for (std::size_t at = 0; at < saved.size(); ++at) {
    if (saved[at] != loaded[at] && would_overflow(source, at, loaded[at])) {
      warnings_.push_back(
          fmt::format("{}: its dtype stays, as the kept tensor {} would overflow {}",
                      os::checked_name(to_.path / config_entry),
                      detail::quote(source.tensors[at].name), name(loaded[at])));
      return false;
    }
  }
  return true;
}

// Such a file, as another model's tokenizer.json is, can win over those that are copied.
void SideFiles::note_leftovers(const Name& name, const Replacement& plan) {
  if (!name.variant.empty() || !to_.store->is_folder(to_.store->absolute(to_.path))) {
    return;
  }
  for (const std::string& entry : to_.store->list(to_.path)) {
    const bool is_replaced =
        entry == name.file() || std::ranges::count(plan.old_indexes, entry) != 0;
    const bool readers_open_it =
        has_form(entry, "@(*token*|vocab*|merges.txt|*.model|*config.json|chat_template*)") ||
        has_form(entry, "@(model|*pytorch_model).@(safetensors|bin)?(.index.json)");
    if (readers_open_it && !is_replaced && (is_copy_of_weights(entry, name) || !from_.has(entry))) {
      warnings_.push_back(
          fmt::format("{}: this is not from the source, and readers may still open it; remove it "
                      "if it is another model's",
                      os::checked_name(to_.path / entry)));
    }
  }
}

void SideFiles::list_folder(const Contents& source, std::span<const Component> components) {
  std::uint64_t weight_bytes = bytes_of_files(source);
  for (const Model& model : source.all().models) {
    weight_bytes = std::min(weight_bytes, bytes_of_files(*model.contents));
  }
  std::set<std::string> left_out = source.file_ids();
  left_out.insert(to_.store->id_of(to_.path));
  left_out.erase("");
  for (const std::string& entry : from_.store->list(from_.path)) {
    if (entry == config_entry || left_out.contains(from_.store->id_of(from_.path / entry)) ||
        is_copy_of_weights(entry, source.location.name) ||
        std::ranges::count(components, entry, &Component::name) != 0) {
      continue;
    }
    if (from_.store->is_folder(from_.path / entry)) {
      // sentence-transformers keeps its later stages in folders such as "1_Pooling".
      if (has_form(entry, "@(?(query_|document_)+([0-9])_*|additional_chat_templates)")) {
        list_subfolder(entry);
      } else if (!has_form(entry, "@(onnx|openvino|coreml|original|__pycache__)")) {
        leave_out(entry, "is a folder");
      }
    } else if (!from_.has_file(entry)) {
      leave_out(entry, "is no file, or a broken link");
    } else if (may_hold_weights(entry) && !entry.starts_with("adapter_model.") &&
               from_.open(entry)->size() > std::max(weight_bytes / 5, detail::mib)) {
      leave_out(entry, "is large enough to be another copy of the weights");
    } else {
      add_copy(entry);
    }
  }
}

void SideFiles::list_subfolder(const std::string& subfolder) {
  const std::set<std::string> entries = from_.store->list(from_.path / subfolder);
  const bool has_safetensors = entries.contains(std::string(transformers_base));
  for (const std::string& entry : entries) {
    if (from_.has_file(fs::path(subfolder) / entry) &&
        !(has_safetensors && entry == "pytorch_model.bin")) {
      add_copy(fs::path(subfolder) / entry);
    }
  }
}

bool SideFiles::is_there_already(const Copy& copy) const {
  if (!to_.has_file(copy.entry)) {
    return false;
  }
  const io::SourcePtr old = to_.open(copy.entry);
  return copy.text
             ? old->size() == copy.text->size() && old->read_text(0, old->size()) == *copy.text
             : have_same_bytes(*old, *from_.open(copy.entry));
}

std::vector<std::string> SideFiles::replaced() const {
  std::vector<std::string> entries;
  for (const Copy& copy : copies_) {
    if (to_.has(copy.entry)) {
      entries.push_back(copy.entry);
    }
  }
  return entries;
}

void SideFiles::write() const {
  for (const auto& [path, text] : copies_) {
    const auto folder = to_.store->write_to(to_.path / path.parent_path(), io::MissingFolder::make);
    const io::SourcePtr original = text ? nullptr : from_.open(path);
    const std::string entry = path.filename();
    const auto file =
        folder->create({.name = entry,
                        .size = text ? text->size() : original->size(),
                        .like = entry,
                        .original = from_.store->is_local() ? from_.path / path : fs::path(),
                        .overwrites = true});
    text ? file->write(0, *text) : file->write_all_of(*original);
    file->finish();
    folder->commit(*file, entry);
    folder->sync();
  }
}

}  // namespace tonnage::checkpoint
