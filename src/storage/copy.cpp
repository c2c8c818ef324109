#include <tonnage/copy.hpp>

#include "storage/operands.hpp"
#include "transfer/batch.hpp"
#include "transfer/transfer.hpp"

namespace tonnage {
namespace {

template <class Pair>
void run_batch(std::span<const Pair> copies, const Stream& stream) {
  detail::Operands operands(stream);
  std::vector<detail::SpanPair> pairs;
  pairs.reserve(copies.size());
  for (const auto& [dst, src] : copies) {
    pairs.push_back({operands.span_of(dst), operands.span_of(src)});
  }
  transfer::copy_many(pairs, stream);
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

void copy_many(std::span<const Copy> copies, const Stream& stream) { run_batch(copies, stream); }

void detail::copy_many(std::span<const std::pair<OperandRef, OperandRef>> copies,
                       const Stream& stream) {
  run_batch(copies, stream);
}

}  // namespace tonnage
