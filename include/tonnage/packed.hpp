#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <tonnage/array.hpp>
#include <tonnage/copy.hpp>
#include <tonnage/export.hpp>
#include <tonnage/view.hpp>
#include <vector>

namespace tonnage {

namespace detail {
struct Packing;
}

/// A quantised weight in memory, as small as it was stored: its codes with their scales and zero
/// points. `Checkpoint::load_packed` gives these, and `dequantize` turns them into numbers. Copies
/// of a handle share the memory.
class TONNAGE_API Packed {
 public:
  /// Shares the bytes of an array that has one of GGUF's encodings. Throws TypeError for an
  /// encoding that Tonnage can't decode.
  explicit Packed(const Array& blocks);
  /// For the library: `bytes` are laid out as `packing` says.
  Packed(const Storage& bytes, std::shared_ptr<const detail::Packing> packing);
  // A move is a copy, so that no handle is ever null.
  Packed(const Packed&) = default;
  Packed& operator=(const Packed&) = default;
  ~Packed() = default;

  /// The shape of the numbers, as the unquantised model has it.
  const Shape& shape() const noexcept;
  /// The dtype that the option `dequantize` would have given it.
  DType dtype() const noexcept;
  /// One of GGUF's encodings, such as "q4_k", or "fp8", "int8", "int4", "mxfp4", "nvfp4", "nf4" or
  /// "fp4". It is "mixed" for a weight that was joined from several kinds, and "bf16_lossless" for
  /// one from `compress`. A NUL follows it.
  std::string_view encoding() const noexcept;
  /// The bytes of its codes, scales and zero points.
  std::size_t nbytes() const noexcept;
  Device device() const noexcept { return bytes_.device(); }
  /// The same weight on another device, or this one if it is there.
  Packed to(Device device, const Stream& stream = {}) const {
    return {bytes_.to(device, stream), packing_};
  }

  /// Its memory and the layout of that, which any release may change.
  const Storage& bytes() const noexcept { return bytes_; }
  const std::shared_ptr<const detail::Packing>& packing() const noexcept { return packing_; }

 private:
  Storage bytes_;
  std::shared_ptr<const detail::Packing> packing_;
};

/// Writes the numbers to `dst`, which has any float dtype, device and layout. They have the bits
/// that a load with `dequantize` gives in that dtype. Only the stored bytes cross a link. It is
/// ordered as `copy` is, so on one GPU it is only queued, and a CUDA graph can capture it.
///
/// With `rows`, it decodes only those indices on the first axis, which it takes as `gather` does.
TONNAGE_API void dequantize_into(const Operand& dst, const Packed& weight,
                                 const std::optional<Operand>& rows = {},
                                 const Stream& stream = {});

/// The same into new memory. Without a `dtype`, it has the weight's.
TONNAGE_API Array dequantize(const Packed& weight, Device device, std::optional<DType> dtype = {},
                             const Stream& stream = {});

/// Encodes bfloat16 tensors of any layout and device in about 11 bits for each number, from which
/// `dequantize` gives back the same bits. A GPU as `device` does the work, and leaves the results
/// in the default pinned pool; with `cpu`, the host does it and keeps them. The call takes at most
/// `scratch_bytes` of `device`, or room for the largest tensor, and is complete on return.
///
/// A tensor gives nullopt if it wouldn't shrink by a sixteenth, or if there is no memory for the
/// result. Throws TypeError for any other dtype.
TONNAGE_API std::vector<std::optional<Packed>> compress(std::span<const View> tensors,
                                                        Device device,
                                                        std::size_t scratch_bytes = std::size_t{256}
                                                                                    << 20);

}  // namespace tonnage
