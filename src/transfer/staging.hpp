// The bounded set of pinned buffers that all staged copies share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tonnage/interop/sizes.hpp>

#include "core/backend.hpp"
#include "transfer/congestion.hpp"

namespace tonnage::transfer {

inline constexpr std::size_t slot_bytes = 2 * detail::mib;
inline constexpr std::size_t max_slots = 32;

/// What carries a slot over the link. A copy engine has one stream, as it is faster with its chunks
/// in order. Kernels have several, so that they overlap.
enum class Carrier { engine_down, engine_up, kernel };

struct SlotState;

/// The chunks that one call has queued on one GPU, so that it can wait for those and no others.
class StagedWork : detail::Immovable {
 public:
  explicit StagedWork(int device) : device_(device) {}
  /// Waits too, since the caller may be about to free the memory.
  ~StagedWork();

  int device() const { return device_; }
  /// Waits for all of it. No thread is still queueing any.
  void finish();

 private:
  friend class Slot;

  /// The call's last use of one slot.
  struct Use {
    const SlotState* slot = nullptr;
    std::uint64_t number = 0;
    detail::EventRef end{};
  };

  int device_;
  std::array<Use, max_slots> latest_{};
};

/// The use of one pinned buffer, on one GPU. Buffers and streams are made on first need and kept.
/// The next user waits for the work that this one queued.
class Slot {
 public:
  /// Waits, in turn with other callers, for a slot that is free.
  static Slot acquire(int device);
  /// Nothing if all slots are taken, or needed by callers that are waiting.
  static std::optional<Slot> try_acquire(int device);

  /// Makes that many slots exist, and the GPU's streams. Threads that make one each keep each other
  /// waiting in the driver, and take five times as long.
  static void make_ahead(std::size_t count, int device);

  Slot(Slot&& other) noexcept;
  Slot& operator=(Slot&&) = delete;
  ~Slot();

  std::byte* data() const;
  /// Below `max_slots`.
  std::size_t number() const;

  /// The stream for this use of the slot.
  detail::StreamRef choose_stream(Carrier carrier);
  /// Marks the end of the work queued on the slot.
  void submit(StagedWork& work);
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

}  // namespace tonnage::transfer
