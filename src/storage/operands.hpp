#pragma once

#include <deque>
#include <tonnage/copy.hpp>

#include "storage/body.hpp"

namespace tonnage::detail {

/// Holds the storages of one call still, and readies them for its stream.
class Operands {
 public:
  explicit Operands(const Stream& stream) : call_(stream) {}

  const Span& span_of(const Operand& operand) {
    if (const Span* const span = std::get_if<Span>(&operand)) {
      return *span;
    }
    const Lease& lease = leases_.emplace_back(std::get<Storage>(operand));
    lease.block().order(call_);
    return lease.span();
  }

 private:
  memory::Call call_;
  std::deque<Lease> leases_;
};

}  // namespace tonnage::detail
