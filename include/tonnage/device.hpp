#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tonnage/export.hpp>

namespace tonnage {

/// Where memory lies: pageable host memory, pinned host memory, or a GPU.
class TONNAGE_API Device {
 public:
  enum class Kind : std::uint8_t { cpu, pinned, cuda };

  static constexpr Device cpu() noexcept { return {Kind::cpu, -1}; }
  static constexpr Device pinned() noexcept { return {Kind::pinned, -1}; }
  /// Whichever GPU is current in the thread that makes a call with it.
  static constexpr Device cuda() noexcept { return {Kind::cuda, -1}; }
  /// Throws ValueError for a negative index. Whether the GPU exists is checked on use.
  static Device cuda(int index);
  /// Takes "cpu", "pinned", "cuda" or "cuda:N". Throws ValueError otherwise.
  static Device parse(std::string_view text);

  constexpr Kind kind() const noexcept { return kind_; }
  constexpr bool is_cuda() const noexcept { return kind_ == Kind::cuda; }
  /// The GPU's number, or -1 where none is named.
  constexpr int index() const noexcept { return index_; }
  std::string name() const;

  friend constexpr bool operator==(Device, Device) = default;

 private:
  constexpr Device(Kind kind, int index) noexcept : kind_(kind), index_(index) {}

  Kind kind_;
  int index_;
};

/// The number of usable GPUs: 0 without a driver, or in a build without CUDA. Makes no context.
TONNAGE_API int cuda_device_count() noexcept;

/// Where the memory at `data` lies. Managed memory counts as its GPU's, and all that CUDA doesn't
/// know as `cpu`.
TONNAGE_API Device device_of(const void* data);

}  // namespace tonnage
