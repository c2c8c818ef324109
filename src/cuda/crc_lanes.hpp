// The arithmetic of the kernel that computes zip's CRC-32, in a form that the host can test.
//
// A CRC is the remainder of a polynomial over GF(2), so it is the XOR of what each word
// contributes: the word times x^32 for itself and for each word after it. A block's threads are the
// lanes of one range. Each lane takes every `crc_lanes`th word, so that the reads are coalesced,
// and steps from one to the next with four look-ups in a table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tonnage/local_memory.hpp>

namespace tonnage::cuda {

inline constexpr std::uint32_t crc_lanes = 256;
/// 256 entries for each byte of a word.
inline constexpr std::uint32_t crc_table_size = 1024;

// In a polynomial, the highest bit stands for x^0.

TONNAGE_HOST_DEVICE constexpr std::uint32_t crc_times_x(std::uint32_t value) {
  return (value >> 1) ^ ((value & 1) != 0 ? 0xEDB88320 : 0);
}

TONNAGE_HOST_DEVICE constexpr std::uint32_t crc_multiply(std::uint32_t left, std::uint32_t right) {
  std::uint32_t product = 0;
  for (std::uint32_t bit = 0x80000000; bit != 0; bit >>= 1) {
    product ^= (left & bit) != 0 ? right : 0;
    right = crc_times_x(right);
  }
  return product;
}

/// Multiplies by x^32 for each of that many words.
TONNAGE_HOST_DEVICE constexpr std::uint32_t crc_skip(std::uint32_t value, std::uint32_t words) {
  for (std::uint32_t power = crc_times_x(1); words != 0; words >>= 1) {
    value = (words & 1) != 0 ? crc_multiply(value, power) : value;
    power = crc_multiply(power, power);
  }
  return value;
}

TONNAGE_HOST_DEVICE constexpr std::uint32_t crc_table_entry(std::uint32_t index) {
  constexpr std::uint32_t stride = crc_skip(0x80000000, crc_lanes);
  return crc_multiply((index % 256) << (index / 256 * 8), stride);
}

/// A range of bytes, cut into a head, aligned words and a tail.
class CrcRange {
 public:
  TONNAGE_HOST_DEVICE CrcRange(const std::byte* data, std::uint32_t size)
      : data_(data), size_(size) {
    const auto unaligned =
        static_cast<std::uint32_t>((0 - reinterpret_cast<std::uintptr_t>(data)) % 4);
    head_ = unaligned < size ? unaligned : size;
    words_ = (size - head_) / 4;
  }

  /// What one lane's words contribute. `table` holds each `crc_table_entry`.
  TONNAGE_HOST_DEVICE std::uint32_t of_lane(std::uint32_t lane, const std::uint32_t* table) const {
    const auto* const words = reinterpret_cast<const std::uint32_t*>(data_ + head_);
    std::uint32_t sum = lane == 0 ? add_bytes(0xFFFFFFFF, 0, head_) : 0;
    if (lane >= words_) {
      return sum;
    }
    const std::uint32_t steps = (words_ - 1 - lane) / crc_lanes;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (std::uint32_t step = 0; step < steps; ++step) {
      sum ^= words[lane + step * crc_lanes];
      sum = table[sum & 255] ^ table[256 + (sum >> 8 & 255)] ^ table[512 + (sum >> 16 & 255)] ^
            table[768 + (sum >> 24)];
    }
    const std::uint32_t last = lane + steps * crc_lanes;
    return crc_skip(sum ^ words[last], words_ - last);
  }

  /// The CRC, given the XOR of all the lanes' contributions.
  TONNAGE_HOST_DEVICE std::uint32_t finish(std::uint32_t lanes) const {
    return ~add_bytes(lanes, head_ + 4 * words_, size_);
  }

 private:
  TONNAGE_HOST_DEVICE std::uint32_t add_bytes(std::uint32_t sum, std::uint32_t begin,
                                              std::uint32_t end) const {
    for (std::uint32_t at = begin; at < end; ++at) {
      sum ^= static_cast<std::uint32_t>(data_[at]);
      for (int bit = 0; bit < 8; ++bit) {
        sum = crc_times_x(sum);
      }
    }
    return sum;
  }

  const std::byte* data_;
  std::uint32_t size_;
  std::uint32_t head_ = 0;
  std::uint32_t words_ = 0;
};

}  // namespace tonnage::cuda
