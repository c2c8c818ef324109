// Cuts the decoding of a weight into parts whose stored bytes fit a buffer, and says how those
// bytes get there. These are pure functions, which touch no memory, file or GPU.
#pragma once

#include <span>
#include <vector>

#include "encodings/quantised.hpp"

namespace tonnage::transfer {

using detail::Decoding;

/// The bytes that the planes take in a buffer, which is a multiple of 256.
std::size_t staged_bytes(const Decoding& decoding);

/// How a buffer holds a plane whose columns lie together, as GPTQ's do.
enum class PlaneOrder { as_stored, by_rows };

std::vector<Decoding> cut_to_fit(const Decoding& decoding, std::size_t capacity, PlaneOrder order);

/// Returns the moves that bring the planes into `buffer`, and makes the decoding read them at
/// `address`, where that buffer or a copy of it lies.
std::vector<detail::Move> stage_planes(Decoding& decoding, std::byte* buffer,
                                       std::uintptr_t address, PlaneOrder order);

/// Parts that share one buffer.
struct DecodeChunk {
  std::vector<Decoding> parts{};
  std::size_t staged_bytes = 0;
  /// As their moves count them.
  std::size_t source_bytes = 0;
};

std::vector<DecodeChunk> plan_decoding(std::span<const detail::Move> moves, std::size_t capacity);

}  // namespace tonnage::transfer
