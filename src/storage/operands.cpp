#include "storage/operands.hpp"

#include <fmt/format.h>

#include <tonnage/interop/dtype_traits.hpp>

#include "core/stream_state.hpp"
#include "transfer/run.hpp"

namespace tonnage::detail {

Operands::Operands(Stream stream, Use use) : stream_(std::move(stream)), use_(use) {
  if (use == Use::background && stream_) {
    refuse_capture(stream_, "a job");
    follow(stream_);
  }
}

Elements Operands::elements_of(const OperandRef& operand) {
  if (const std::optional<Span> span = span_of(operand)) {
    return Elements(*span);
  }
  if (const Array* const* const given = std::get_if<const Array*>(&operand)) {
    const Array& array = **given;
    hold(array.storage());
    return {side_of(array.data(), array.dtype(), usable_as(array.device())), array.encoding(),
            Layout::row_major(array.shape()), !array.storage().is_read_only()};
  }
  const View& view = *std::get<const View*>(operand);
  view.storage() ? hold(*view.storage()) : follow(view.device(), view.data());
  return {side_of(view.data(), view.dtype(), usable_as(view.device())), view.encoding(),
          view.layout(), !view.is_read_only()};
}

void Operands::add_copy(transfer::Batch& batch, const OperandRef& dst, const OperandRef& src) {
  const std::optional<Span> to = span_of(dst);
  const std::optional<Span> from = span_of(src);
  if (to && from) {
    batch.add(*to, *from);
  } else {
    batch.add(to ? Elements(*to) : elements_of(dst), from ? Elements(*from) : elements_of(src));
  }
}

Indices Operands::read_indices(const Operand& operand) {
  const Elements given = elements_of(refer_to(operand));
  if (traits(given.side.dtype).is_float() || given.side.dtype == DType::bool_ ||
      !given.encoding->is_plain) {
    throw TypeError(fmt::format("indices are integers, and these are {}", given.encoding->name));
  }
  if (given.has_shape && given.layout.rank() > 1) {
    throw ValueError(fmt::format("indices have one axis, and these have {}", given.layout.rank()));
  }
  Indices indices(given.size);
  transfer::Batch batch;
  batch.add(Elements(Span(indices.data(), indices.size())), given);
  const bool is_on_other_gpu =
      stream_ && given.side.device.is_cuda() && given.side.device != stream_.device();
  transfer::wait_for(is_on_other_gpu ? stream_ : Stream());
  const Stream stream = is_on_other_gpu ? Stream() : stream_;
  transfer::run(transfer::plan_here(std::move(batch), stream), {{stream}});
  return indices;
}

std::optional<Span> Operands::span_of(const OperandRef& operand) {
  if (const Span* const span = std::get_if<Span>(&operand)) {
    follow(span->device(), span->data());
    return *span;
  }
  if (const Storage* const* const storage = std::get_if<const Storage*>(&operand)) {
    hold(**storage);
    return Lease::span_of(**storage);
  }
  return std::nullopt;
}

void Operands::hold(const Storage& storage) {
  const Lease* lease = Lease::of_view(storage);
  if (lease == nullptr || (use_ == Use::background && &lease->block() != ordered_[0])) {
    lease = &leases_.emplace_back(storage);
  }
  memory::Block* const block = &lease->block();
  if (block == ordered_[0] || block == ordered_[1]) {
    return;
  }
  ordered_ = {block, ordered_[0]};
  if (use_ == Use::blocking) {
    block->order(call_);
    return;
  }
  follow(storage.device(), block->data());
  for (const Stream& stream : block->streams()) {
    follow(stream);
  }
}

void Operands::follow(Device device, const void* data) {
  if (use_ == Use::background) {
    preparation.keep_awake(address(data));
  }
  if (use_ == Use::background && !stream_ && device != Device::cpu()) {
    follow(Stream::legacy(device.is_cuda() ? device : Device::cuda()));
  }
}

void Operands::follow(const Stream& stream) {
  if (followed_.insert(state_of(stream).id).second) {
    preparation.earlier_work.emplace_back(stream);
  }
}

}  // namespace tonnage::detail
