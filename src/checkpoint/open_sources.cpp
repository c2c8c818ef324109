#include "checkpoint/open_sources.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tonnage/interop/text.hpp>

#include "core/joined.hpp"
#include "os/file.hpp"

namespace tonnage::checkpoint {

detail::Elements elements_in_file(const Contents& contents, std::size_t tensor,
                                  const std::optional<Slice>& slice) {
  const TensorInfo& info = contents.tensors[tensor];
  const formats::Place& place = contents.places[tensor];
  if (contents.is_decoded && info.encoding().has_scales) {
    throw TypeError(fmt::format("{}: tensor {} is {}, which Tonnage carries, but can't decode",
                                contents.name, detail::quote(info.name), info.encoding().name));
  }
  if (info.packing) {
    throw TypeError(fmt::format("{}: tensor {} is packed, and can only be loaded whole",
                                contents.name, detail::quote(info.name)));
  }
  if (place.is_skipped) {
    throw StateError(fmt::format("{}: tensor {} wasn't selected when the checkpoint was opened",
                                 contents.name, detail::quote(info.name)));
  }
  detail::Side side = place.quantised ? side_of(*place.quantised, info.dtype, Device::cpu())
                      : place.joined  ? place.joined->side()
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

void narrow_to_box(detail::Elements& src, std::span<const Steps> box, const std::string& file) {
  for (std::size_t at = 0; at < box.size(); ++at) {
    const auto [begin, count, step] = box[at];
    const std::size_t length = at < src.layout.rank() ? src.layout[at].length : 0;
    if (at >= src.layout.rank() || step == 0 ||
        (count != 0 && (begin >= length || count - 1 > (length - 1 - begin) / step))) {
      throw IndexError(fmt::format("{}: a read goes outside axis {} of its tensor", file, at));
    }
    Axis& axis = src.layout[at];
    src.side.start = detail::stepped(src.side.start, begin, axis.stride);
    axis = {count, count > 1 ? axis.stride * static_cast<std::ptrdiff_t>(step) : axis.stride};
    src.size = src.layout.size();
  }
}

void check_tensors(const Contents& contents, std::span<const std::size_t> tensors) {
  std::map<std::size_t, std::vector<std::uint64_t>> by_source;
  for (const std::size_t tensor : tensors) {
    const formats::Place& place = contents.places.at(tensor);
    by_source[place.file].push_back(place.offset);
  }
  for (const auto& [number, offsets] : by_source) {
    contents.source(number).check_tensors_at(offsets);
  }
}

void ReadRanges::add(const detail::Elements& elements, std::optional<std::size_t> count) {
  bytes_ += count.value_or(elements.size) * element_size(elements.side.dtype);
  demand(elements, count.value_or(elements.size));
}

void ReadRanges::demand(const detail::Elements& elements, std::size_t count) {
  const std::size_t bytes = count * element_size(elements.side.dtype);
  if (elements.side.joined != nullptr) {
    elements.side.joined->for_each_part(elements, [&](const detail::Elements& part) {
      const double share = static_cast<double>(part.size) / static_cast<double>(elements.size);
      demand(part, static_cast<std::size_t>(std::ceil(share * static_cast<double>(count))));
    });
    return;
  }
  const detail::Quantised* const weight = elements.side.quantised;
  if (weight == nullptr) {
    by_file_[elements.side.file].add(elements, bytes);
    return;
  }
  for (const auto member : detail::Quantised::planes) {
    if (const detail::Plane& plane = weight->*member; plane.cell_bytes != 0 && bytes != 0) {
      const std::size_t all = plane.bytes_for(weight->rows, weight->columns);
      const std::size_t parts = weight->rows * weight->columns / count;
      by_file_[plane.file].add({transfer::in_file(plane.file - 1, plane.start, DType::uint8),
                                Encoding::of(DType::uint8),
                                {{all, 1}},
                                false},
                               detail::divide_up(all, std::max<std::size_t>(parts, 1)));
    }
  }
}

void ReadRanges::refuse_removed_files() const {
  for (const auto& [number, demand] : by_file_) {
    for (const io::SourcePtr& file : contents_.files()) {
      if (file->local_file() != nullptr &&
          file->path().native() == contents_.source(number - 1).path().native()) {
        file->local_file()->check_not_removed();
      }
    }
  }
}

OpenSources::OpenSources(const ReadRanges& ranges, bool direct_if_cold, io::Checks checks) {
  const io::ReadMode mode{direct_if_cold ? &buffers_ : nullptr, checks};
  for (const auto& [file, demand] : ranges.by_file_) {
    if (demand.bytes != 0) {
      sources_.emplace(file, ranges.contents_.source(file - 1).will_need(demand, mode));
    }
  }
  check_unchanged();
}

OpenSources::~OpenSources() {
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    detail::attempt([&] { check_unchanged(); });
  }
}

void OpenSources::finish() const {
  for (const auto& [file, source] : sources_) {
    source->finish();
  }
  check_unchanged();
}

void OpenSources::check_unchanged() const {
  for (const auto& [file, source] : sources_) {
    source->check_unchanged();
  }
}

}  // namespace tonnage::checkpoint
