#include "checkpoint/read.hpp"

#include <fmt/format.h>

#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "core/loss.hpp"
#include "core/profiled.hpp"
#include "encodings/packing.hpp"
#include "memory/sleep.hpp"
#include "os/pages.hpp"
#include "storage/operands.hpp"
#include "transfer/run.hpp"

namespace tonnage::checkpoint {

ReadBatch::ReadBatch(std::shared_ptr<const Contents> contents, std::size_t count, bool watches)
    : contents_(std::move(contents)),
      watches_(watches),
      batch_(count, "request"),
      loss_watch_(count),
      ranges_(*contents_) {}

void ReadBatch::add(std::size_t tensor, const detail::Elements& dst, const detail::Elements& src,
                    std::optional<detail::Indices> rows) {
  if (!rows && src.size != dst.size) {
    throw ValueError(
        fmt::format("the read of tensor {} has {} elements, but its destination has {}",
                    detail::quote(contents_->tensors[tensor].name), src.size, dst.size));
  }
  detail::ConversionLosses* const losses =
      watches_ ? loss_watch_.watch(added_, dst.side.dtype, src.side, dst.side.device.is_cuda())
               : nullptr;
  rows ? batch_.add_rows(dst, src, detail::Role::src, std::move(*rows), losses)
       : batch_.add(dst, src, losses);
  ranges_.add(src, dst.size);
  ++added_;
}

void ReadBatch::add_packed(const detail::Elements& dst, const detail::Packing& packing) {
  if (dst.size * element_size(dst.side.dtype) != packing.bytes) {
    detail::refuse_sizes(dst.size, packing.bytes);
  }
  for (detail::Move move : packing.reads) {
    move.dst.start += dst.side.start;
    move.dst.device = dst.side.device;
    move.number = added_;
    ranges_.add(source_of(move, Encoding::of(move.src.dtype)));
    batch_.moves.push_back(std::move(move));
  }
  ++added_;
}

void ReadBatch::plan() {
  if (!plan_) {
    plan_ = transfer::plan_here(std::move(batch_));
  }
}

void ReadBatch::run(const transfer::Ordering& ordering, transfer::Meter* meter, bool direct_io) {
  const detail::Profiled scope("read", bytes());
  plan();
  // A checkpoint larger than the memory would only push itself, and all else, out of the cache.
  const OpenSources sources(ranges_, direct_io || contents_->bytes > os::memory_bytes());
  transfer::run(std::move(plan_).value(), {ordering, meter, sources.all()});
  sources.finish();
}

bool read_without_plan(const Contents& contents, const ReadRequest& request) {
  const std::size_t tensor = contents.number_of(request.name);
  const formats::Place& place = contents.places[tensor];
  const auto device_of = [](const auto& dst) { return dst.device(); };
  if (request.rows || std::visit(device_of, request.dst) != Device::cpu() ||
      !place.is_as_in_memory() || place.quantised ||
      contents.source(place.file).local_file() == nullptr) {
    return false;
  }
  detail::Elements src = elements_in_file(contents, tensor, request.slice);
  narrow_to_box(src, request.box, contents.name);
  detail::Operands operands{Stream()};
  const detail::Elements dst = operands.elements_of(detail::refer_to(request.dst));
  const std::size_t bytes = src.size * element_size(src.side.dtype);
  const bool is_one_run = src.size == 1 || (src.is_contiguous() && dst.is_contiguous());
  if (bytes == 0 || bytes > transfer::lone_host_bytes || dst.size != src.size || !dst.is_writable ||
      dst.encoding != src.encoding || !is_one_run ||
      (dst.has_shape &&
       !std::ranges::equal(dst.layout, src.layout, {}, &Axis::length, &Axis::length))) {
    return false;
  }
  const std::uintptr_t start = dst.address_of(0);
  memory::Awake awake;
  awake.keep(start);
  const io::SourcePtr source =
      contents.source(place.file)
          .will_need({.bytes = bytes, .range = {src.side.start, src.side.start + bytes}}, {});
  source->read(detail::pointer_to(start), bytes, src.side.start);
  source->check_unchanged();  // A change is likelier than the damage that it would look like.
  source->finish();
  return true;
}

bool would_overflow(const Contents& contents, std::size_t tensor, DType dtype) {
  const detail::Elements all = elements_in_file(contents, tensor);
  if (!detail::loss_bounds(detail::traits(dtype).format, detail::traits(all.side.dtype).format)
           .can_overflow()) {
    return false;
  }
  ReadRanges ranges(contents);
  ranges.add(all);
  const OpenSources sources(ranges, false);
  const transfer::Context context({}, nullptr, sources.all());
  const Storage buffer(std::min(all.size, 4 * detail::mib), dtype);
  detail::ConversionLosses losses;
  for (std::size_t first = 0; first < all.size; first += buffer.size()) {
    const std::size_t count = std::min(buffer.size(), all.size - first);
    transfer::Batch batch;
    batch.add(detail::Elements(buffer.span().subspan(0, count)), all.range(first, count), &losses);
    transfer::run(transfer::plan_here(std::move(batch)), context);
  }
  return losses.overflowed != 0;
}

}  // namespace tonnage::checkpoint
