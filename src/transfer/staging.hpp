// The bounded set of pinned buffers that all staged copies share.
#pragma once

#include <cstddef>
#include <optional>

#include "core/backend.hpp"
#include "core/sizes.hpp"
#include "transfer/congestion.hpp"

namespace tonnage::transfer {

inline constexpr std::size_t slot_bytes = 2 * detail::mib;
inline constexpr std::size_t max_slots = 32;

/// What carries a slot over the link. A copy engine has one stream, as it is faster with its chunks
/// in order. Kernels have several, so that they overlap.
enum class Carrier { engine_down, engine_up, kernel };

struct SlotState;

/// The use of one pinned buffer, on one GPU. Buffers and streams are made on first need and kept.
/// The next user waits for the work that this one queued.
class Slot {
 public:
  /// Waits, in turn with other callers, for a slot that is free.
  static Slot acquire(int device);
  /// Nothing if all slots are taken, or if another caller is waiting for one.
  static std::optional<Slot> try_acquire(int device);

  Slot(Slot&& other) noexcept;
  Slot& operator=(Slot&&) = delete;
  ~Slot();

  std::byte* data() const;

  /// The stream for this use of the slot.
  detail::StreamRef choose_stream(Carrier carrier);
  /// Marks the end of the work queued on the slot.
  void submit();
  void wait();

 private:
  Slot(SlotState* state, int device) : state_(state), stream_{device, nullptr} {}
  static Slot ready(SlotState* state, int device);

  SlotState* state_;
  detail::StreamRef stream_;
  bool submitted_ = false;
};

/// What the waits for slots have shown of a GPU.
Congestion& congestion_of(int device);

/// Waits for all the work queued so far through slots on `device`.
void finish_staged_work(int device);

}  // namespace tonnage::transfer
