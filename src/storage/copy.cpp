#include <tonnage/copy.hpp>

#include "storage/body.hpp"
#include "transfer/transfer.hpp"

namespace tonnage {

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

}  // namespace tonnage
