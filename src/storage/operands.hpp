#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <set>
#include <tonnage/copy.hpp>

#include "storage/body.hpp"
#include "transfer/batch.hpp"
#include "transfer/job.hpp"

namespace tonnage::detail {

/// Describes the operands of one call to the engine. While it lives, it holds their storages still.
class Operands {
 public:
  /// A blocking call orders each storage behind its stream. A job in the background must not wait
  /// here, so it notes their work in `preparation`, and keeps the storages alive.
  enum class Use { blocking, background };

  explicit Operands(Stream stream, Use use = Use::blocking);

  /// Each takes an operand that outlives the call.
  Elements elements_of(const OperandRef& operand);
  void add_copy(transfer::Batch& batch, const OperandRef& dst, const OperandRef& src);
  /// Waits for the integers, and brings them to the host. Throws TypeError for any other dtype.
  Indices read_indices(const Operand& operand);

  /// For the job that a background call starts.
  transfer::Preparation preparation;

 private:
  /// Nothing for an operand that has a shape.
  std::optional<Span> span_of(const OperandRef& operand);
  void hold(const Storage& storage);
  void follow(Device device, const void* data);
  void follow(const Stream& stream);

  Stream stream_;
  Use use_;
  memory::Call call_{stream_};
  /// The latest two, because a batch often copies between views of two large storages.
  std::array<const memory::Block*, 2> ordered_{};
  std::deque<Lease> leases_;
  std::set<std::uint64_t> followed_;
};

}  // namespace tonnage::detail
