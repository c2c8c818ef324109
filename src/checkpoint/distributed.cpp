#include "checkpoint/distributed.hpp"

#include <algorithm>
#include <tonnage/interop/checkpoint_access.hpp>

#include "checkpoint/open.hpp"
#include "checkpoint/patterns.hpp"
#include "formats/common.hpp"
#include "formats/distributed.hpp"
#include "io/source.hpp"
#include "os/workers.hpp"

namespace tonnage::checkpoint {
namespace {

using formats::SavedValue;

/// Whether the options may select each value, or a tensor within it.
std::vector<bool> choose_values(const std::vector<SavedValue>& values, const OpenOptions& options) {
  const std::string start = options.key.empty() ? "" : options.key + '.';
  std::vector<bool> chosen(values.size());
  std::vector<std::size_t> numbers;
  std::vector<TensorInfo> tensors;  // Those under the key, by the names that they get there.
  for (std::size_t at = 0; at < values.size(); ++at) {
    const std::string& name = values[at].name;
    chosen[at] = (name + '.').starts_with(start) ||
                 (!values[at].is_tensor() && start.starts_with(name + '.'));
    if (chosen[at] && values[at].is_tensor()) {
      numbers.push_back(at);
      tensors.push_back({name.substr(name.starts_with(start) ? start.size() : 0), {}, {}});
    }
  }
  if (options.only && !options.dequantize) {  // Decoding reads scales that aren't selected.
    const std::vector<bool> is_matched = match(tensors, *options.only).tensors;
    for (std::size_t at = 0; at < numbers.size(); ++at) {
      chosen[numbers[at]] = is_matched[at];
    }
  }
  return chosen;
}

/// The listing's sources are the files, in which a save checks the CRCs of what it reads.
formats::Listing merge_values(std::vector<formats::ValueListing> values,
                              const std::vector<SavedValue>& saved, formats::DataFiles files) {
  // transformers asks a safetensors file which library wrote it, so a conversion must say.
  formats::Listing all{.metadata = {{"format", "pt"}}};
  std::vector<io::StoredEntries> stored(files.size());
  for (std::size_t at = 0; at < values.size(); ++at) {
    std::ranges::move(values[at].tensors, std::back_inserter(all.tensors));
    std::ranges::move(values[at].places, std::back_inserter(all.places));
    std::ranges::move(values[at].left_out, std::back_inserter(all.left_out));
    for (auto& [file, entry] : std::exchange(values[at].entries, {})) {
      const bool is_storage = entry.name.find("/data/") != std::string::npos;
      entry.name = saved[at].name;
      (is_storage ? stored[file].with_tensors : stored[file].descriptions)
          .push_back(std::move(entry));
    }
  }
  for (std::size_t at = 0; at < files.size(); ++at) {
    all.sources.push_back(files[at] ? io::checked(*files[at], std::move(stored[at])) : nullptr);
  }
  return all;
}

}  // namespace

void add_distributed(Contents& contents, const io::SourcePtr& index_file,
                     const OpenOptions& options) {
  const formats::DistributedIndex index =
      formats::naming(contents.name, [&] { return formats::read_distributed_index(*index_file); });
  const std::vector<bool> is_chosen = choose_values(index.values, options);
  std::vector<const SavedValue*> chosen;
  std::vector<std::string> needed_files(index.files.size());
  std::size_t chunks = 0;
  for (std::size_t at = 0; at < index.values.size(); ++at) {
    if (is_chosen[at]) {
      chunks += chosen.emplace_back(&index.values[at])->chunks.size();
      for (const formats::Chunk& chunk : chosen.back()->chunks) {
        needed_files[chunk.file] = index.files[chunk.file];
      }
    }
  }
  const auto files = open_listed(contents, *index_file, needed_files, "file");
  check_chunks_apart(chosen, files);

  // Each header is a few small reads, which may wait for a disk or a server.
  const std::size_t chunks_per_thread = contents.location.store->is_local() ? 64 : 1;
  std::vector<formats::ValueListing> values(index.values.size());
  os::parallel_for_disk(values.size(), 1 + chunks / chunks_per_thread, [&](std::size_t at) {
    values[at] = is_chosen[at] ? list_value(index.values[at], files, contents.name)
                               : list_skipped_value(index.values[at]);
  });
  formats::Listing listing = merge_values(std::move(values), index.values, files);
  // A tensor with no bytes to read still names a source.
  std::ranges::replace(listing.sources, nullptr, index_file);
  add_file(contents, index_file, std::move(listing));
  std::ranges::copy_if(files, std::back_inserter(contents.opened->files),
                       [](const io::SourcePtr& file) { return file != nullptr; });
  for (const io::SourcePtr& file : contents.files()) {
    file->check_unchanged();
  }
}

}  // namespace tonnage::checkpoint

tonnage::Checkpoint tonnage::detail::CheckpointAccess::open_with_index(
    const std::filesystem::path& path, std::string index, const Remote& remote) {
  const auto [store, within] = io::find_store(path, remote);
  // A name that starts with '<' wouldn't count as a path.
  Source source{.name = store->is_local() ? "." / within : within,
                .size = index.size(),
                .is_thread_safe = true};
  source.read = [bytes = std::move(index)](std::uint64_t offset, std::span<std::byte> dst) {
    bytes.copy(reinterpret_cast<char*>(dst.data()), dst.size(), offset);
  };
  const io::SourcePtr file = io::open_callers(source);
  const auto contents = std::make_shared<checkpoint::Contents>();
  contents->name = file->name();
  contents->location.store = store;
  add_distributed(*contents, file, {});
  contents->number_tensors();
  return Checkpoint(contents);
}
