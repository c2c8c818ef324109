// What a framework needs of packed weights and of a Residency, beyond what programs do.
#pragma once

#include <tonnage/residency.hpp>

namespace tonnage::detail {

/// Lists each quantised weight as the bytes of its packed form, with `TensorInfo::packing` set, so
/// that any load brings those. `dtype` and `keep` are that load's.
TONNAGE_API Checkpoint list_packed(const Checkpoint& checkpoint, std::optional<DType> dtype = {},
                                   const std::vector<std::string>& keep = {});

struct TONNAGE_API ResidencyAccess {
  /// `read` for a packed weight, with nothing to order: `dst` is contiguous memory on the device
  /// that belongs to `stream`. `rows`, if given, are contiguous int64 there too. The host doesn't
  /// wait to check those, so the caller must have.
  static void decode(Residency& residency, std::size_t weight, const Span& dst,
                     const std::optional<Span>& rows, const Stream& stream);

  /// A packed weight of a Residency in which all fit, to be the home of another's. If it `pins`, a
  /// weight on the host first moves to pinned memory, if there is room.
  static Packed packed(Residency& residency, std::size_t weight, bool pins);

  // A write to a weight's copy would be lost with the copy. These three find and undo such writes.

  /// Takes a checksum of a weight that is held, and another whenever its copy leaves.
  static void watch(Residency& residency, std::size_t weight, const Stream& stream);
  /// Says once whether the last copy that left had another checksum.
  static bool was_written(Residency& residency, std::size_t weight);
  /// Makes the weight's copy leave, even if it is in use.
  static void discard(Residency& residency, std::size_t weight);
};

}  // namespace tonnage::detail
