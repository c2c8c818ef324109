#pragma once

#include <array>
#include <deque>
#include <tonnage/copy.hpp>

#include "storage/body.hpp"

namespace tonnage::detail {

/// Holds the storages of one call still, and readies them for its stream.
class Operands {
 public:
  explicit Operands(const Stream& stream) : call_(stream) {}

  Span span_of(const Operand& operand) {
    const Span* const span = std::get_if<Span>(&operand);
    return span != nullptr ? *span : span_of(std::get<Storage>(operand));
  }

  Span span_of(const OperandRef& operand) {
    const Span* const span = std::get_if<Span>(&operand);
    return span != nullptr ? *span : span_of(*std::get<const Storage*>(operand));
  }

  /// The handle must outlive the call.
  Span span_of(const Storage& storage) {
    const Lease* const lease = Lease::of_view(storage);
    memory::Block* const block =
        &(lease != nullptr ? *lease : leases_.emplace_back(storage)).block();
    if (block != ordered_[0] && block != ordered_[1]) {
      block->order(call_);
      ordered_ = {block, ordered_[0]};
    }
    return Lease::span_of(storage);
  }

 private:
  memory::Call call_;
  /// The latest two, because a batch often copies between views of two large storages.
  std::array<const memory::Block*, 2> ordered_{};
  std::deque<Lease> leases_;
};

}  // namespace tonnage::detail
