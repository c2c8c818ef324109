#include <tonnage/copy.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/exchange.hpp>

#include "core/profiled.hpp"
#include "storage/operands.hpp"
#include "transfer/job.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace {

using detail::Operands;

detail::OperandRef as_reference(const detail::OperandRef& operand) { return operand; }
detail::OperandRef as_reference(const Operand& operand) { return detail::refer_to(operand); }

template <class Pair>
transfer::Batch batch_of(std::span<const Pair> copies, Operands& operands) {
  transfer::Batch batch(copies.size());
  for (const auto& [dst, src] : copies) {
    operands.add_copy(batch, as_reference(dst), as_reference(src));
  }
  return batch;
}

void run_batch(const char* name, transfer::Batch batch, const Stream& stream) {
  transfer::Plan plan = transfer::plan_here(std::move(batch), stream);
  const detail::Profiled scope(name, plan.bytes);
  transfer::run(std::move(plan), {{stream}});
}

template <class Pair>
void copy_all(std::span<const Pair> copies, const Stream& stream) {
  Operands operands(stream);
  run_batch(copies.size() == 1 ? "copy" : "copy many", batch_of(copies, operands), stream);
}

void move_rows(const Operand& dst, const Operand& src, detail::Role indexed, const Operand& rows,
               const Stream& stream) {
  Operands operands(stream);
  transfer::Batch batch;
  batch.add_rows(operands.elements_of(detail::refer_to(dst)),
                 operands.elements_of(detail::refer_to(src)), indexed, operands.read_indices(rows));
  run_batch(indexed == detail::Role::src ? "gather" : "scatter", std::move(batch), stream);
}

}  // namespace

using detail::Lease;

void copy(const Storage& dst, const Storage& src, const Stream& stream) {
  copy(dst, Lease(src).ordered(stream), stream);
}

void copy(const Storage& dst, const Span& src, const Stream& stream) {
  copy(Lease(dst).ordered(stream), src, stream);
}

void copy(const Span& dst, const Storage& src, const Stream& stream) {
  copy(dst, Lease(src).ordered(stream), stream);
}

void copy(const Span& dst, const Span& src, const Stream& stream) {
  transfer::copy(dst, src, stream);
}

void fill(const Span& dst, const Scalar& value, const Stream& stream) {
  transfer::fill(dst, value, stream);
}

void fill(const View& dst, const Scalar& value, const Stream& stream) {
  if (detail::traits(value.dtype()).is_float()) {
    detail::check_encodings(dst.encoding(), Encoding::of(value.dtype()));
  }
  if (dst.layout().is_dense()) {
    const Span all = dst.extent();
    if (dst.storage()) {
      detail::order(*dst.storage(), stream);
    }
    fill(all, value, stream);
    return;
  }
  const Storage element(1, dst.dtype(), dst.device(), stream);
  element.fill(value, stream);
  copy(dst, View(element, {}).broadcast(dst.shape()), stream);
}

void copy_many(std::span<const Copy> copies, const Stream& stream) { copy_all(copies, stream); }

void detail::copy_many(std::span<const std::pair<OperandRef, OperandRef>> copies,
                       const Stream& stream) {
  copy_all(copies, stream);
}

Job copy_async(std::span<const Copy> copies, const Stream& stream) {
  const auto operands = std::make_shared<Operands>(stream, Operands::Use::background);
  const auto plan =
      std::make_shared<transfer::Plan>(transfer::plan_here(batch_of(copies, *operands)));
  return transfer::start_job({"a copy", std::move(operands->preparation), {0, plan->bytes}},
                             [operands, plan](const transfer::Report& report) {
                               const detail::Profiled scope("copy many", plan->bytes);
                               transfer::Meter meter("the copy", report, plan->bytes);
                               transfer::run(std::move(*plan), {{.is_detached = true}, &meter});
                               meter.finish();
                             });
}

void gather(const Operand& dst, const Operand& src, const Operand& rows, const Stream& stream) {
  move_rows(dst, src, detail::Role::src, rows, stream);
}

void scatter(const Operand& dst, const Operand& rows, const Operand& src, const Stream& stream) {
  move_rows(dst, src, detail::Role::dst, rows, stream);
}

}  // namespace tonnage
