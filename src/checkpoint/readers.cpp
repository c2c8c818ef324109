#include "checkpoint/readers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <tonnage/interop/text.hpp>

namespace tonnage::checkpoint {

detail::Elements elements_in_file(const Contents& contents, std::size_t tensor,
                                  const std::optional<Slice>& slice) {
  const TensorInfo& info = contents.tensors[tensor];
  const formats::Place& place = contents.places[tensor];
  if (contents.is_decoded && info.encoding().has_scales) {
    throw TypeError(fmt::format("{}: tensor {} is {}, which Tonnage carries, but can't decode",
                                contents.name, detail::quote(info.name), info.encoding().name));
  }
  detail::Side side = place.quantised ? side_of(*place.quantised, info.dtype, Device::cpu())
                                      : transfer::in_file(place.file, place.offset, info.dtype);
  side.is_big_endian = place.big_endian;
  Layout layout = place.layout ? *place.layout : Layout::row_major(info.shape);
  if (slice) {
    const auto [axis, begin, end] = *slice;
    if (axis >= layout.rank() || begin > end || end > layout[axis].length) {
      throw IndexError(fmt::format("tensor {} has the shape {}, and no range {} to {} on axis {}",
                                   detail::quote(info.name), info.shape, begin, end, axis));
    }
    side.start = detail::stepped(side.start, begin * element_size(info.dtype), layout[axis].stride);
    layout[axis].length = end - begin;
  }
  return {side, info.encoding(), std::move(layout), false};
}

void check_tensors(const Contents& contents, std::span<const std::size_t> tensors) {
  std::map<std::size_t, std::vector<transfer::StoredEntry*>> by_file;
  for (const std::size_t tensor : tensors) {
    const formats::Place& place = contents.places.at(tensor);
    transfer::StoredEntries& stored = contents.opened->stored[place.file];
    if (const auto entries = stored.from(place.offset);
        stored.are_checked_by_loads && !entries.empty() &&
        entries.front().range.begin <= place.offset) {
      by_file[place.file].push_back(&entries.front());
    }
  }
  for (const auto& [file, entries] : by_file) {
    check_entries(contents.files()[file], entries);
  }
}

void Demands::add(const detail::Elements& elements, std::optional<std::size_t> count) {
  const std::size_t bytes = count.value_or(elements.size) * element_size(elements.side.dtype);
  bytes_ += bytes;
  const detail::Quantised* const weight = elements.side.quantised;
  if (weight == nullptr) {
    by_file_[elements.side.file - 1].add(elements, bytes);
    return;
  }
  for (const auto member : detail::Quantised::planes) {
    if (const detail::Plane& plane = weight->*member; plane.cell_bytes != 0 && bytes != 0) {
      const std::size_t all = plane.bytes_for(weight->rows, weight->columns);
      const std::size_t parts = weight->rows * weight->columns / count.value_or(elements.size);
      by_file_[plane.file - 1].add({transfer::in_file(plane.file - 1, plane.start, DType::uint8),
                                    Encoding::of(DType::uint8),
                                    {{all, 1}},
                                    false},
                                   detail::divide_up(all, std::max<std::size_t>(parts, 1)));
    }
  }
}

Readers::Readers(const Demands& demands, bool direct_if_cold, transfer::Checks checks) {
  for (const transfer::Demand& demand : demands.by_file_) {
    OpenedFiles& opened = *demands.contents_.opened;
    const std::size_t number = sources_.size();
    const os::File& file = opened.files[number];
    auto source =
        demand.range.end > transfer::first_inflated_offset
            ? transfer::inflating_source(file, opened.deflated[number])
            : transfer::ByteSource::choose(file, demand, direct_if_cold ? &buffers_ : nullptr);
    if (demand.bytes != 0) {
      source = checking_source(std::move(source), file, opened.stored[number], checks);
      used_.push_back(&file);
    }
    sources_.push_back(std::move(source));
  }
  check_unchanged();
}

std::vector<const transfer::ByteSource*> Readers::all() const {
  std::vector<const transfer::ByteSource*> all;
  for (const auto& source : sources_) {
    all.push_back(source.get());
  }
  return all;
}

void Readers::finish() const {
  for (const auto& source : sources_) {
    source->finish();
  }
  check_unchanged();
}

void Readers::check_unchanged() const {
  for (const os::File* file : used_) {
    file->check_unchanged();
  }
}

}  // namespace tonnage::checkpoint
