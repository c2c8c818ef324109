#include "checkpoint/locate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/text.hpp>

#include "checkpoint/side_files.hpp"
#include "formats/common.hpp"
#include "formats/distributed_index.hpp"
#include "formats/gguf.hpp"
#include "formats/model_config.hpp"
#include "formats/quantization_config.hpp"
#include "os/file.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;

using detail::quote;
using Entries = std::set<std::string>;

[[noreturn]] void refuse_folder(std::string_view cause) {
  throw FormatError(fmt::format("this folder has {}", cause));
}

std::string warning_of_choice(const std::string& opened, const std::string& other) {
  return fmt::format("opened {}, and not {} beside it, which may differ", quote(opened),
                     quote(other));
}

/// The checkpoint's single file and indexes that exist, the one that readers of a folder open
/// first.
std::vector<std::string> forms_of(const Name& name, const Entries& entries) {
  std::vector<std::string> forms = name.forms();
  if (name.index_wins()) {  // The single file goes last.
    std::rotate(forms.begin(), forms.begin() + 1, forms.end());
  }
  std::erase_if(forms, [&](const std::string& form) { return !entries.contains(form); });
  return forms;
}

/// The one checkpoint that has a `wanted` entry, or nothing if there is none.
std::optional<Name> sole_checkpoint(const Entries& entries,
                                    const std::function<bool(const std::string&)>& wanted) {
  std::map<Name, std::string> found;
  for (const std::string& entry : entries) {
    if (wanted(entry)) {
      found.emplace(Name::of(entry), entry);
    }
  }
  if (found.size() > 1) {
    refuse_folder(fmt::format("{} candidates, such as {} and {}; name the file or the variant",
                              found.size(), quote(found.begin()->second),
                              quote(found.rbegin()->second)));
  }
  return found.empty() ? std::nullopt : std::optional(found.begin()->first);
}

bool is_safetensors_index(const std::string& entry) {
  return is_index(entry) && Name::of(entry).base.ends_with(safetensors_suffix);
}

Name other_variant(const Entries& entries, const std::string& variant) {
  const std::string ending = fmt::format(".{}{}", variant, safetensors_suffix);
  const auto name = sole_checkpoint(entries, [&](const std::string& entry) {
    return !is_shard(entry) && (Name::of(entry).file().ends_with(ending));
  });
  if (!name) {
    refuse_folder(
        fmt::format("no variant {}, which would be {} or its index", quote(variant),
                    quote(Name{std::string(transformers_base)}.with_variant(variant).file())));
  }
  return name->with_variant(variant);
}

/// For a folder in which no index was found.
template <class IsShard>
void refuse_shards(const Entries& entries, IsShard matches) {
  if (const auto shard = std::ranges::find_if(entries, matches); shard != entries.end()) {
    refuse_folder(
        fmt::format("the shard {}, but no index; is the download complete?", quote(*shard)));
  }
}

/// Nothing if the folder has no safetensors.
std::optional<Name> other_checkpoint(const Entries& entries) {
  for (const bool of_variant : {false, true}) {
    if (const auto name = sole_checkpoint(entries, [&](const std::string& entry) {
          return is_safetensors_index(entry) && Name::of(entry).variant.empty() != of_variant;
        })) {
      return entries.contains(name->base) ? Name{name->base} : *name;
    }
  }
  refuse_shards(entries, is_shard);
  return sole_checkpoint(
      entries, [](const std::string& entry) { return entry.ends_with(safetensors_suffix); });
}

/// The names of a PyTorch file, and of the index of its shards.
std::array<std::string, 2> pickled_forms(std::string_view stem, const std::string& variant) {
  const std::string infix = variant.empty() ? "" : '.' + variant;
  return {fmt::format("{}{}.bin", stem, infix), fmt::format("{}.bin.index{}.json", stem, infix)};
}

/// The PyTorch file that transformers, diffusers or PEFT would open. The result is named as its
/// conversion to safetensors would be.
std::optional<Location> pickled_model(const Entries& entries, std::string_view stem,
                                      std::string_view base, const std::string& variant) {
  for (const std::string& form : pickled_forms(stem, variant)) {
    if (entries.contains(form)) {
      return Location{form, Name{std::string(base)}.with_variant(variant), true};
    }
  }
  return std::nullopt;
}

bool has_distributed_data(const Entries& entries) {
  return std::ranges::any_of(entries, [](const std::string& entry) {
    return entry.ends_with(formats::distributed_data_suffix);
  });
}

/// The index of torch.distributed.checkpoint, or nothing if there is none.
std::optional<std::string> distributed_index(const Entries& entries) {
  if (std::string whole(formats::distributed_index_entry); entries.contains(whole)) {
    return whole;
  }
  const auto is_of_rank = [](const std::string& entry) {
    return formats::has_form(entry, "__+([0-9]).metadata");
  };
  if (std::ranges::count_if(entries, is_of_rank) > 1) {
    refuse_folder(
        "an index for each rank, as a save with use_collectives=False writes, and their values "
        "may differ; name one rank's, such as __0.metadata");
  }
  const auto found = std::ranges::find_if(entries, is_of_rank);
  return found != entries.end() ? std::optional(*found) : std::nullopt;
}

/// For a folder that has no safetensors, and no file under a name that libraries look for.
Location file_of_other_format(const Entries& entries) {
  if (const auto adapter = pickled_model(entries, "adapter_model", adapter_base, {})) {
    return *adapter;
  }
  if (const auto clip = pickled_model(entries, "open_clip_pytorch_model", open_clip_base, {})) {
    return *clip;
  }
  if (entries.contains(std::string(formats::pipeline_entry))) {
    refuse_folder("a pipeline's index, but no component with weights; is the download complete?");
  }
  const auto is_shard_of_pickles = [](const std::string& entry) {
    return entry.find("-of-") != std::string::npos && entry.ends_with(".bin");
  };
  refuse_shards(entries, is_shard_of_pickles);
  for (const std::string& entry : entries) {
    if (entry.find("pytorch_model.") != std::string::npos &&
        entry.find(".bin") != std::string::npos) {
      refuse_folder(fmt::format("only a variant, {}; name the file or the variant", quote(entry)));
    }
  }
  // Lightning and Megatron put a small PyTorch file beside a distributed checkpoint.
  if (const std::optional<std::string> index = distributed_index(entries)) {
    return {*index, Name{std::string(transformers_base)}, true};
  }
  const auto name = sole_checkpoint(entries, [](const std::string& entry) {
    const std::string ending = fs::path(entry).extension();
    return (ending == ".gguf" && !formats::is_later_split(entry)) || ending == ".pt" ||
           ending == ".pth" || ending == ".ckpt" || ending == ".npz";
  });
  // Opening a later split says which one is missing.
  if (const auto split = std::ranges::find_if(entries, formats::is_later_split);
      name || split != entries.end()) {
    return {name ? name->base : *split, Name{std::string(transformers_base)}, true};
  }
  if (has_distributed_data(entries)) {
    refuse_folder(
        "the files of torch.distributed.checkpoint, but no .metadata; did the save finish, and "
        "was that hidden file copied?");
  }
  refuse_folder(
      "no checkpoint: no file of safetensors, PyTorch, GGUF or .npz, and no index of shards");
}

/// Of a model's folder in a Hugging Face cache.
fs::path current_snapshot(const io::Store& store, const fs::path& folder) {
  const fs::path snapshots = folder / "snapshots";
  const Entries commits = store.list(snapshots);
  if (store.has(folder / "refs/main")) {
    constexpr std::size_t longest = 256;
    const std::string text = formats::first_bytes(*store.open(folder / "refs/main"), longest);
    if (const std::string commit = text.substr(0, text.find_first_of(" \r\n"));
        commits.contains(commit)) {
      return snapshots / commit;
    }
  }
  if (commits.size() > 1) {
    throw FormatError(
        fmt::format("{}: this folder has {} candidates, such as {}; name the one to open",
                    os::checked_name(snapshots), commits.size(), quote(*commits.begin())));
  }
  return commits.empty() ? snapshots : snapshots / *commits.begin();
}

Location locate_file(const io::Store& store, const fs::path& path, const std::string& variant) {
  const std::string entry = path.filename();
  Location location{path, Name::of(entry).with_variant(variant)};
  std::vector<std::string> forms = location.name.forms();
  if (is_index(entry)) {  // It never stands for the single file.
    forms[0] = location.name == Name::of(entry) ? entry : location.name.index();
  }
  const auto found = std::find_if(forms.begin(), forms.end(), [&](const std::string& form) {
    return store.has(path.parent_path() / form);
  });
  location.found.replace_filename(found != forms.end() ? *found : forms.front());
  return location;
}

/// What a model's folder on a web server may hold, which can't be listed.
std::vector<std::string> usual_entries(const std::string& variant) {
  std::vector<std::string> entries;
  for (const std::string_view base :
       {transformers_base, diffusers_base, adapter_base, lora_base, mistral_base, open_clip_base}) {
    std::ranges::copy(Name{std::string(base)}.with_variant(variant).forms(),
                      std::back_inserter(entries));
  }
  for (const std::string_view stem :
       {"pytorch_model", "diffusion_pytorch_model", "adapter_model"}) {
    std::ranges::copy(pickled_forms(stem, variant), std::back_inserter(entries));
  }
  if (!variant.empty()) {  // A pipeline's component may have only the default.
    std::ranges::copy(usual_entries({}), std::back_inserter(entries));
    return entries;
  }
  entries.insert(entries.end(), formats::quantization_entries.begin(),
                 formats::quantization_entries.end());
  entries.insert(
      entries.end(),
      {"config.json", "adapter_config.json", "params.json", "model_index.json",
       "generation_config.json", "preprocessor_config.json", "processor_config.json",
       "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model",
       "sentencepiece.bpe.model", "special_tokens_map.json", "added_tokens.json", "vocab.json",
       "vocab.txt", "merges.txt", "chat_template.jinja", "scheduler_config.json"});
  entries.emplace_back(formats::distributed_index_entry);
  return entries;
}

bool is_hub_repository(const io::Store& store, const fs::path& path) {
  return store.is_folder(path / "snapshots") &&
         (store.is_folder(path / "blobs") || store.is_folder(path / "refs"));
}

/// Nothing for a missing folder, which a web server can tell only in this way.
Entries entries_if_any(const io::Store& store, const fs::path& folder) {
  try {
    return store.list(folder);
  } catch (const SystemError& error) {
    if (error.code() != std::errc::no_such_file_or_directory) {
      throw;
    }
    return {};
  }
}

bool is_weights(const std::string& entry) {
  return is_copy_of_weights(entry, {std::string(transformers_base)}) ||
         formats::has_form(entry, "*.@(safetensors|pt|pth|ckpt)");
}

/// diffusers keeps a pipeline's second ControlNet in "controlnet_1", which the index doesn't name.
Entries component_names(const io::Store& store, const fs::path& folder) {
  Entries names = formats::read_components(*store.open(folder / formats::pipeline_entry));
  constexpr int most = 100;  // A web server may answer for every name.
  for (const std::string first : {"controlnet", "adapter"}) {
    for (int number = 1; names.contains(first) && number < most; ++number) {
      const std::string next = fmt::format("{}_{}", first, number);
      if (entries_if_any(store, folder / next).empty()) {
        break;
      }
      names.insert(next);
    }
  }
  return names;
}

/// Nothing if no component has weights. Early pipelines keep their one model beside the index.
std::optional<Location> locate_pipeline(const io::Store& store, const fs::path& folder,
                                        const Entries& beside, const std::string& variant) {
  Location location{formats::pipeline_entry,
                    Name{std::string(transformers_base)}.with_variant(variant), true};
  for (const std::string& name : component_names(store, folder)) {
    const Entries entries = entries_if_any(store, folder / name);
    const auto is_of_variant = [&](const std::string& entry) {
      return is_weights(entry) && (entry.find('.' + variant + '.') != std::string::npos ||
                                   entry.find('.' + variant + '-') != std::string::npos);
    };
    const Component& component = location.components.emplace_back(
        Component{name, !entries.empty(), std::ranges::any_of(entries, is_weights),
                  std::ranges::any_of(entries, is_of_variant)});
    // A scheduler, a tokenizer and a processor each have a config of another name.
    const bool needs_weights = std::ranges::none_of(entries, [](const std::string& entry) {
      return formats::has_form(entry, "@(*_config.json|*token*)") &&
             entry != "generation_config.json";
    });
    if (!component.has_weights && needs_weights) {
      location.warnings.push_back(fmt::format("the component {} {}; is the download complete?",
                                              quote(name),
                                              component.exists ? "has no weights" : "is missing"));
    }
  }
  if (std::ranges::none_of(location.components, &Component::has_weights)) {
    return std::nullopt;
  }
  if (!variant.empty() && std::ranges::none_of(location.components, &Component::has_variant)) {
    throw FormatError(fmt::format("{}: no component of this pipeline has the variant {}",
                                  os::checked_name(folder), quote(variant)));
  }
  if (const auto stray = std::ranges::find_if(beside, is_weights); stray != beside.end()) {
    location.warnings.push_back(warning_of_choice(location.found, *stray));
  }
  return location;
}

std::optional<Location> unless_refused(const std::function<std::optional<Location>()>& find) {
  try {
    return find();
  } catch (const FormatError&) {
    return std::nullopt;
  }
}

/// One checkpoint beside a pipeline's index wins, so that a folder gives back what was saved to it.
std::optional<Location> locate_beside_index(const io::Store& store, const fs::path& folder,
                                            const Entries& entries, const std::string& variant) {
  std::optional<Location> own = unless_refused([&] { return choose_checkpoint(entries, variant); });
  if (own && unless_refused([&] { return locate_pipeline(store, folder, entries, {}); })) {
    own->warnings.push_back(
        fmt::format("opened {}, and not the pipeline beside it; for that, name {}",
                    quote(own->found.native()), formats::pipeline_entry));
  }
  return own;
}

Location locate_in_folder(const io::Store& store, const fs::path& path, const std::string& variant,
                          bool names_pipeline) {
  const bool is_cache = store.is_local() && is_hub_repository(store, path) &&
                        !store.has(locate_file(store, path / transformers_base, variant).found);
  const fs::path folder = is_cache ? current_snapshot(store, path) : path;
  const std::string name = os::checked_name(folder);
  Entries entries = store.list(folder);
  const std::string hidden_index(formats::distributed_index_entry);
  if ((entries.empty() || has_distributed_data(entries) || !store.is_local()) &&
      store.has(folder / hidden_index)) {
    entries.insert(hidden_index);
  }
  std::optional<Location> found;
  if (entries.contains(std::string(formats::pipeline_entry))) {
    found = names_pipeline ? std::nullopt : locate_beside_index(store, folder, entries, variant);
    found = found ? found : locate_pipeline(store, folder, entries, variant);
  }
  Location location =
      found ? *found : formats::naming(name, [&] { return choose_checkpoint(entries, variant); });
  if (entries.contains(hidden_index) && has_distributed_data(entries) &&
      location.found != hidden_index) {
    location.warnings.push_back(warning_of_choice(location.found, hidden_index));
  }
  location.found = folder / location.found;
  for (std::string& warning : location.warnings) {
    warning = fmt::format("{}: {}", name, warning);
  }
  return location;
}

}  // namespace

Location choose_checkpoint(const Entries& entries, const std::string& variant) {
  Name name = Name{std::string(transformers_base)}.with_variant(variant);
  if (forms_of(name, entries).empty()) {
    name.base = diffusers_base;
  }
  if (forms_of(name, entries).empty()) {
    for (const auto& [stem, base] : {std::pair{"pytorch_model", transformers_base},
                                     {"diffusion_pytorch_model", diffusers_base}}) {
      if (const auto pickled = pickled_model(entries, stem, base, variant)) {
        return *pickled;
      }
    }
    const std::optional<Name> other =
        variant.empty() ? other_checkpoint(entries) : other_variant(entries, variant);
    if (!other) {
      return file_of_other_format(entries);
    }
    name = *other;
  }
  const std::vector<std::string> forms = forms_of(name, entries);
  Location choice{forms.at(0), name, true};
  if (forms.size() > 1) {
    choice.warnings.push_back(warning_of_choice(forms[0], forms[1]));
  }
  return choice;
}

bool is_hub_cache(const fs::path& path) {
  const io::StorePtr owner = io::local_store();
  const io::Store& store = *owner;
  const auto marks_cache = [](std::string_view entry) {
    return entry.starts_with("models--") || entry.starts_with("datasets--");
  };
  return is_hub_repository(store, path) ||
         (store.is_folder(path / "blobs") && (store.has(path / "blobs/.huggingface-shared-blobs") ||
                                              std::ranges::any_of(store.list(path), marks_cache)));
}

io::StoredPath find_store(const fs::path& path, const std::string& variant, const Remote& remote) {
  return io::find_store(path, remote, [variant] { return usual_entries(variant); });
}

Location locate(const io::StoredPath& stored, const std::string& variant) {
  const auto& [owner, path] = stored;
  const io::Store& store = *owner;
  const bool names_pipeline = path.filename() == formats::pipeline_entry && store.is_file(path);
  const fs::path folder = names_pipeline ? store.absolute(path).parent_path() : path;
  Location location = names_pipeline || store.is_folder(path)
                          ? locate_in_folder(store, folder, variant, names_pipeline)
                          : locate_file(store, path, variant);
  location.store = owner;
  location.variant_was_asked = !variant.empty();
  return location;
}

}  // namespace tonnage::checkpoint

bool tonnage::detail::has_variant(const std::filesystem::path& path, const std::string& variant,
                                  const Remote& remote) {
  try {
    const checkpoint::Location location =
        checkpoint::locate(checkpoint::find_store(path, variant, remote), variant);
    return location.store->has(location.found);
  } catch (const ValueError&) {
    return false;
  }
}
