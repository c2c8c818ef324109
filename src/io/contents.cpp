#include "io/contents.hpp"

#include <fmt/format.h>

#include "core/text.hpp"

namespace tonnage::io {

void Contents::add(Listing listing) {
  for (std::size_t at = 0; at < listing.tensors.size(); ++at) {
    const auto [entry, is_new] = numbers.emplace(listing.tensors[at].name, tensors.size());
    if (!is_new) {
      throw FormatError(fmt::format("{}: tensor {} is in both {} and {}", name,
                                    detail::quote(entry->first),
                                    files[places[entry->second].file].name(), files.back().name()));
    }
    tensors.push_back(std::move(listing.tensors[at]));
    places.emplace_back(listing.places[at]).file = files.size() - 1;
  }
  metadata.merge(listing.metadata);
}

std::size_t Contents::number_of(std::string_view tensor) const {
  const auto found = numbers.find(tensor);
  if (found == numbers.end()) {
    throw ValueError(fmt::format("{}: there is no tensor {}", name, detail::quote(tensor)));
  }
  return found->second;
}

}  // namespace tonnage::io
