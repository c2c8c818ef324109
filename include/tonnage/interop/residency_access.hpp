// What a framework needs of packed weights and of a Residency, beyond what programs do.
#pragma once

#include <tonnage/residency.hpp>

namespace tonnage::detail {

/// Lists each quantised weight as the bytes of its packed form, with `TensorInfo::packing` set, so
/// that any load brings those. `dtype` and `keep` are that load's.
TONNAGE_API Checkpoint list_packed(const Checkpoint& checkpoint, std::optional<DType> dtype = {},
                                   const std::vector<std::string>& keep = {});

/// Each index on a stack's first axis as a weight of its own, in the same memory. Empty if the
/// stack can't be cut so.
TONNAGE_API std::vector<Packed> cut_stack(const Packed& stack);

/// Whether a streamed weight of that size gains by being kept compressed, and the budget has room.
TONNAGE_API bool is_worth_compressing(std::size_t bytes, std::size_t budget,
                                      std::size_t least_budget);

struct TONNAGE_API ResidencyAccess {
  /// `read` for a packed weight or a table, with nothing to order: `dst` is contiguous memory on
  /// the device that belongs to `stream`. `rows`, if given, are contiguous int64 there too. The
  /// host doesn't wait to check those, so the caller must have.
  static void decode(Residency& residency, std::size_t weight, const Span& dst,
                     const std::optional<Span>& rows, const Stream& stream);

  /// Writes the numbers of weights of one size one after another, to such memory.
  static void stack(Residency& residency, std::span<const std::size_t> weights, const Span& dst,
                    const Stream& stream);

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
