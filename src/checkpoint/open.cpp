#include "checkpoint/open.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <memory_resource>
#include <tonnage/interop/text.hpp>
#include <unordered_map>

#include "checkpoint/distributed.hpp"
#include "checkpoint/left_out.hpp"
#include "checkpoint/locate.hpp"
#include "checkpoint/pipeline.hpp"
#include "formats/common.hpp"
#include "formats/distributed_index.hpp"
#include "formats/gguf.hpp"
#include "formats/shard_index.hpp"
#include "formats/table.hpp"
#include "os/file.hpp"
#include "os/workers.hpp"

namespace tonnage::checkpoint {
namespace {

namespace fs = std::filesystem;
using detail::quote;

/// Takes all of a file's listing but its tensors. Where files' metadata differs, the first wins.
void add_description(Contents& contents, formats::Listing& listing) {
  contents.metadata.empty() ? contents.metadata.swap(listing.metadata)
                            : contents.metadata.merge(listing.metadata);
  contents.metadata_types.merge(listing.metadata_types);
  contents.left_out.insert(contents.left_out.end(), listing.left_out.begin(),
                           listing.left_out.end());
}

/// For the formats in which names come together from several paths or files.
void check_names(const Contents& contents) {
  formats::UniqueNames names;
  for (const TensorInfo& tensor : contents.tensors) {
    formats::naming(contents.name, [&] { names.add(tensor.name); });
  }
}

/// Throws for a caller's source, which `is` something that names other files.
void require_store(const Contents& contents, std::string_view is) {
  if (!contents.location.store) {
    throw FormatError(fmt::format("{}: this is {}, so give its path", contents.name, is));
  }
}

/// Any file of a split GGUF model stands for all of them.
void add_splits(Contents& contents, const fs::path& opened, const formats::Split& own) {
  require_store(contents, "one split of a model");
  const io::Store& store = *contents.location.store;
  for (const std::string& name : own.names(opened.filename())) {
    const fs::path path = opened.parent_path() / name;
    if (!store.has(path)) {
      throw FormatError(
          fmt::format("its split {} is missing; is the download complete?", quote(name)));
    }
    io::SourcePtr file = store.open(path);
    formats::Listing listing = formats::read_listing(*file);
    if (const formats::Split split(listing);
        split.number != contents.files().size() || split.count != own.count) {
      throw FormatError(fmt::format("{} is not split {} of this model", quote(name),
                                    contents.files().size() + 1));
    }
    add_file(contents, std::move(file), std::move(listing));
  }
  check_names(contents);
  if (own.tensors && *own.tensors != contents.tensors.size()) {
    throw FormatError(fmt::format("the splits hold {} tensors, but declare {}",
                                  contents.tensors.size(), *own.tensors));
  }
}

void add_single(Contents& contents, const io::SourcePtr& file) {
  formats::Listing listing = formats::read_listing(*file);
  formats::naming(contents.name, [&] {
    const formats::Split split(listing);
    split.count > 1 ? add_splits(contents, file->path(), split)
                    : add_file(contents, file, std::move(listing));
  });
}

/// One kind of disagreement between an index and its shards, told by its first case.
struct Oddity {
  std::size_t count = 0;
  std::string first;

  void add(const std::string& tensor, std::string_view what, const std::string& shard) {
    if (count++ == 0) {
      first = fmt::format("tensor {} {} {}", quote(tensor), what, quote(shard));
    }
  }
};

/// The checkpoint is all that its shards hold, as in transformers. Of two tensors with one name,
/// it has the one that the index names, or else the last.
void add_tensors(Contents& contents, const formats::Shards& shards,
                 std::vector<formats::Listing>& listings) {
  constexpr std::size_t none = SIZE_MAX;
  struct Holders {
    std::size_t listed_in = none;
    std::size_t taken_from = none;
  };
  std::vector<const std::string*> shard_names;
  std::pmr::monotonic_buffer_resource nodes;
  std::pmr::unordered_map<std::string_view, Holders> by_name(&nodes);
  std::size_t total = 0;
  for (const formats::Listing& listing : listings) {
    total += listing.tensors.size();
  }
  by_name.reserve(total);
  std::vector<const Holders*> of_listed;
  for (const auto& [shard, names] : shards) {
    for (const std::string& name : names) {
      of_listed.push_back(&(by_name[name] = {shard_names.size()}));
    }
    shard_names.push_back(&shard);
  }
  std::vector<const Holders*> of_found;
  for (std::size_t file = 0; file < listings.size(); ++file) {
    for (const TensorInfo& tensor : listings[file].tensors) {
      Holders& each = by_name[tensor.name];
      each.taken_from =
          each.taken_from != none && each.taken_from == each.listed_in ? each.taken_from : file;
      of_found.push_back(&each);
    }
  }

  Oddity ignored;
  Oddity unlisted;
  Oddity missing;
  contents.tensors.reserve(of_found.size());
  contents.places.reserve(of_found.size());
  auto found = of_found.begin();
  for (std::size_t file = 0; file < listings.size(); ++file) {
    for (std::size_t tensor = 0; tensor < listings[file].tensors.size(); ++tensor) {
      const std::string& name = listings[file].tensors[tensor].name;
      const auto [listed_in, taken_from] = **found++;
      if (taken_from != file) {
        ignored.add(name, "has a second copy, which is ignored, in", *shard_names[file]);
        continue;
      }
      if (listed_in != file) {
        unlisted.add(name, "is taken, though the index doesn't list it there, from",
                     *shard_names[file]);
      }
      contents.add(std::move(listings[file].tensors[tensor]), listings[file].places[tensor]);
    }
    add_description(contents, listings[file]);
  }
  auto listed = of_listed.begin();
  for (const auto& [shard, names] : shards) {
    for (const std::string& name : names) {
      if ((*listed++)->taken_from == none) {
        missing.add(name, "is in no shard, though the index lists it in", shard);
      }
    }
  }
  for (const auto& [count, first] : {ignored, unlisted, missing}) {
    if (count != 0) {
      contents.location.warnings.push_back(
          fmt::format("{}: {}{}", contents.name, first,
                      count == 1 ? "" : ", and likewise " + detail::count_of(count - 1, "other")));
    }
  }
  contents.unread = ignored.count == 0 ? "" : "the second copies of its tensors";
}

void add_shards(Contents& contents, const io::Source& index_file) {
  formats::ShardIndex index = formats::read_index(index_file);
  const io::Store& store = *contents.location.store;
  std::vector<std::string> shards;
  for (const auto& [shard, names] : index.shards) {
    shards.push_back(shard);
  }
  const std::vector<io::SourcePtr> files = open_listed(contents, index_file, shards, "shard");
  // A long index means long headers, which are worth the threads.
  constexpr std::size_t long_index_bytes = 100'000;
  std::vector<formats::Listing> listings(files.size());
  const auto read = [&](std::size_t file) { listings[file] = formats::read_listing(*files[file]); };
  store.is_local()
      ? os::parallel_for(files.size(), index_file.size() >= long_index_bytes ? 8 : 1, read)
      : os::parallel_for_disk(files.size(), SIZE_MAX, read);
  for (std::size_t file = 0; file < files.size(); ++file) {
    contents.opened->add(files[file], listings[file]);
  }
  add_tensors(contents, index.shards, listings);
  contents.metadata.merge(index.metadata);
}

/// Nothing if a save has replaced the index meanwhile. A save changes no shard that the current
/// index lists, so shards that were opened under one index belong together.
std::optional<Contents> read_contents(Location location, const io::SourcePtr& source,
                                      const OpenOptions& options) {
  const io::Source& file = *source;
  const io::StorePtr store = location.store;
  Contents contents;
  contents.name = file.name();
  contents.location = std::move(location);
  contents.location.found = store ? store->absolute(file.path()) : fs::path();
  if (file.path().extension() == formats::distributed_data_suffix) {
    throw FormatError(
        fmt::format("{}: this is one rank's part of a distributed checkpoint; open its folder, {}",
                    contents.name,
                    quote((store ? contents.location.found : file.path()).parent_path().native())));
  }
  contents.is_sharded = file.path().extension() == ".json" &&
                        !formats::starts_as_safetensors(formats::first_bytes(file));
  if (!contents.is_sharded && !formats::is_distributed_index(file)) {
    add_single(contents, source);
    return contents;
  }
  require_store(contents, "an index of other files");
  const auto is_replaced = [&] { return store->has_replaced(file); };
  try {
    contents.is_sharded ? add_shards(contents, file) : add_distributed(contents, source, options);
  } catch (const Error&) {
    if (!is_replaced()) {
      throw;
    }
    return std::nullopt;
  }
  return is_replaced() ? std::nullopt : std::optional(std::move(contents));
}

/// Empty unless a missing local path looks like a name on the hub.
std::string hint_at_url(const fs::path& path) {
  const std::string& text = path.native();
  const bool names_model =
      formats::has_form(text, "[[:alnum:]]*([[:alnum:]._-])/[[:alnum:]]*([[:alnum:]._-])") &&
      !formats::has_form(text, "*.@(safetensors|json|bin|pt|pth|ckpt|gguf|npy|npz)");
  return names_model ? "for that model on the hub, write hf://" + text : "";
}

/// A save that turns one file into shards, or back, may remove the name that was just found.
std::pair<Location, io::SourcePtr> open_first_file(const io::StoredPath& stored,
                                                   const std::string& variant) {
  const auto& [store, path] = stored;
  for (int tries_left = store->is_local() ? 8 : 1;; --tries_left) {
    try {
      const Location location = locate(stored, variant);
      return {location, store->open(location.found)};
    } catch (const SystemError& error) {
      if (error.code() != std::errc::no_such_file_or_directory) {
        throw;
      }
      if (tries_left == 0) {
        if (const std::string hint = store->is_local() ? hint_at_url(path) : "";
            !hint.empty() && !store->has(path)) {
          throw SystemError(fmt::format("{} ({})", os::checked_name(path), hint), ENOENT, path);
        }
        throw;
      }
      store->refresh();
    }
  }
}

/// `find` gives the first file, and is asked again if a save has replaced that meanwhile.
template <class Find>
Contents open_found(const std::string& name, const OpenOptions& options, const Find& find) {
  try {
    for (int tries = 0; tries < 1000; ++tries) {
      auto [location, file] = find();
      if (!location.components.empty()) {
        return open_pipeline(std::move(location), *file, options);
      }
      if (std::optional<Contents> contents = read_contents(std::move(location), file, options)) {
        keep_subtree(*contents, options.key);
        if (formats::is_distributed_index(*file) ||
            std::ranges::any_of(contents->places,
                                [](const auto& place) { return place.storage.has_value(); })) {
          leave_out_bad_names(*contents, options);
          check_names(*contents);
        }
        judge_left_out(*contents, options);
        contents->number_tensors();
        return std::move(*contents);
      }
    }
  } catch (const std::bad_alloc&) {
    throw OutOfMemoryError(name + ": the host has too little memory for its header");
  }
  throw StateError(name + ": other saves keep replacing this checkpoint while it is being opened");
}

}  // namespace

void add_file(Contents& contents, io::SourcePtr file, formats::Listing listing) {
  contents.opened->add(std::move(file), listing);
  if (contents.tensors.empty()) {  // It then takes the lists as they are.
    contents.tensors.swap(listing.tensors);
    contents.places.swap(listing.places);
    for (const TensorInfo& tensor : contents.tensors) {
      contents.bytes += tensor.nbytes;
    }
  }
  for (std::size_t tensor = 0; tensor < listing.tensors.size(); ++tensor) {
    contents.add(std::move(listing.tensors[tensor]), listing.places[tensor]);
  }
  contents.has_metadata = listing.has_metadata;
  contents.unread = std::move(listing.unread);
  add_description(contents, listing);
}

std::vector<io::SourcePtr> open_listed(const Contents& contents, const io::Source& index,
                                       std::span<const std::string> names, std::string_view kind) {
  const io::Store& store = *contents.location.store;
  std::vector<io::SourcePtr> files(names.size());
  os::parallel_for_disk(names.size(), store.is_local() ? 1 : SIZE_MAX, [&](std::size_t at) {
    try {
      files[at] = names[at].empty() ? nullptr : store.open(index.path().parent_path() / names[at]);
    } catch (const SystemError& error) {
      if (!store.is_local()) {  // Its message has the server's word.
        throw;
      }
      const std::string cause =
          error.code().value() == EMFILE
              ? fmt::format("can't keep its {} {}s open; raise the limit with `ulimit -n`",
                            std::ssize(names) - std::ranges::count(names, ""), kind)
              : fmt::format("can't open its {} {}", kind, quote(names[at]));
      throw SystemError(contents.name + ": " + cause, error.code().value(), error.path());
    }
  });
  return files;
}

Contents open_checkpoint(const fs::path& path, const OpenOptions& options) {
  const io::StoredPath stored = find_store(path, options.variant, options.remote);
  return open_found(os::checked_name(path), options,
                    [&] { return open_first_file(stored, options.variant); });
}

Contents open_component(const io::StoredPath& folder, const OpenOptions& options) {
  const std::string name = os::checked_name(folder.path);
  return open_found(name, options, [&] {
    auto first = open_first_file(folder, options.variant);
    if (!first.first.components.empty()) {  // Links could make that endless.
      throw FormatError(name + ": this is a pipeline within a pipeline; open it alone");
    }
    return first;
  });
}

Contents open_checkpoint(const io::SourcePtr& file, const OpenOptions& options) {
  if (!options.variant.empty()) {
    throw ValueError(file->name() + ": a source that has no path has no variants");
  }
  try {
    return open_found(file->name(), options, [&] { return std::pair(Location(), file); });
  } catch (const FormatError&) {
    file->check_unchanged();  // A change is the likelier cause.
    throw;
  }
}

}  // namespace tonnage::checkpoint
