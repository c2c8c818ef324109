#include "checkpoint/contents.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/text.hpp>

namespace tonnage::checkpoint {

void OpenedFiles::add(io::SourcePtr file, formats::Listing& listing) {
  for (formats::Place& place : listing.places) {
    place.file += sources.size();
  }
  if (listing.sources.empty()) {
    sources.push_back(file);
  }
  sources.insert(sources.end(), listing.sources.begin(), listing.sources.end());
  files.push_back(std::move(file));
}

void Contents::add(TensorInfo tensor, const formats::Place& place) {
  bytes += tensor.nbytes;
  tensors.push_back(std::move(tensor));
  places.push_back(place);
}

std::set<std::string> Contents::file_ids() const {
  std::set<std::string> ids;
  for (const io::SourcePtr& file : files()) {
    if (const os::File* const local = file->local_file()) {
      ids.insert(io::local_id(*local));
    } else if (location.store && !location.store->is_local()) {
      ids.insert(location.store->id_of(file->path()));
    }
  }
  return ids;
}

void Contents::number_tensors() {
  numbers.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    numbers.emplace(tensor.name, numbers.size());
  }
}

std::size_t Contents::number_of(std::string_view tensor) const {
  const auto found = numbers.find(tensor);
  if (found == numbers.end()) {
    if (const auto other = std::ranges::find(left_out, tensor, &formats::LeftOut::name);
        other != left_out.end()) {
      refuse(*other);
    }
    throw ValueError(fmt::format("{}: there is no tensor {}", name, detail::quote(tensor)));
  }
  return found->second;
}

void Contents::refuse(const formats::LeftOut& asked) const {
  throw ValueError(fmt::format("{}: {} can't be read as a tensor, as it is {}", name,
                               detail::quote(asked.name), asked.what));
}

std::shared_ptr<Contents> without_tensors(const Contents& contents) {
  auto other = std::make_shared<Contents>();
  other->metadata = contents.metadata;
  other->metadata_types = contents.metadata_types;
  other->has_metadata = contents.has_metadata;
  other->left_out = contents.left_out;
  other->name = contents.name;
  other->location = contents.location;
  other->is_sharded = contents.is_sharded;
  other->is_decoded = contents.is_decoded;
  other->opened = contents.opened;
  return other;
}

std::shared_ptr<const Contents> narrowed(const std::shared_ptr<const Contents>& contents,
                                         const std::vector<bool>& chosen) {
  if (std::find(chosen.begin(), chosen.end(), false) == chosen.end()) {
    return contents;
  }
  const std::shared_ptr<Contents> part = without_tensors(*contents);
  part->unread = "the tensors that are not selected";
  part->whole = contents->whole ? contents->whole : contents;
  for (std::size_t at = 0; at < chosen.size(); ++at) {
    if (chosen[at]) {
      part->add(contents->tensors[at], contents->places[at]);
    }
  }
  part->number_tensors();
  return part;
}

}  // namespace tonnage::checkpoint
