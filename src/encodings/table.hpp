// The one table of encodings. Formats, kernels and the fronts all follow it.
//
// To add a type, add its row. To decode it as well, write its codec in blocks.hpp or
// low_bit_blocks.hpp and name that in the row: the host's and the GPU's kernels are generated for
// each row that has a codec.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tonnage/encoding.hpp>
#include <tuple>
#include <type_traits>

#include "encodings/blocks.hpp"
#include "encodings/low_bit_blocks.hpp"
#include "encodings/quantised.hpp"

namespace tonnage::detail {
namespace codecs {

/// `BlockCodec` is void for an encoding that needs no decoding, or that Tonnage only carries.
template <class BlockCodec = void>
struct Row {
  Encoding encoding;
};

constexpr Row<> plain(DType dtype, std::string_view safetensors_name,
                      std::optional<std::uint32_t> gguf_type = {}) {
  return {{name(dtype), dtype, true, 1, 1, false, safetensors_name, name(dtype), gguf_type}};
}

/// A float type of safetensors that has no dtype here.
constexpr Row<> small_float(std::string_view name, std::size_t numbers, std::size_t bytes,
                            std::string_view torch_name = {}) {
  return {{name, DType::uint8, false, numbers, bytes, false, name, torch_name}};
}

template <class BlockCodec = void>
constexpr Row<BlockCodec> gguf(std::string_view name, std::uint32_t type, std::size_t numbers,
                               std::size_t bytes) {
  return {{name, DType::uint8, false, numbers, bytes, true, {}, {}, type}};
}

/// No format has a name for it, and only a `Packed` holds it. Its blocks differ in size, so the row
/// counts plain bytes, and its kernels are its own: see lossless.hpp.
inline constexpr Row<> bf16_lossless{{"bf16_lossless", DType::uint8, false}};

/// What the kernels and the rest of the library take from the rows.
template <class... BlockCodecs>
struct Table {
  /// A tuple of the codecs that there are, in the order of their rows.
  using Blocks = decltype(std::tuple_cat(
      std::conditional_t<std::is_void_v<BlockCodecs>, std::tuple<>, std::tuple<BlockCodecs>>()...));
  static constexpr auto first_codec = static_cast<std::size_t>(Codec::first_block);

  constexpr explicit Table(const Row<BlockCodecs>&... rows) : encodings{rows.encoding...} {
    const std::array has_codec{!std::is_void_v<BlockCodecs>...};
    for (std::size_t at = 0, next = first_codec; at < encodings.size(); ++at) {
      if (has_codec[at]) {
        encodings[at].codec = std::optional(static_cast<Codec>(next++));
      }
    }
  }

  std::array<Encoding, sizeof...(BlockCodecs)> encodings;
};

inline constexpr Table table{
    // The dtype, safetensors' name, and GGUF's type.
    plain(DType::bool_, "BOOL"),
    plain(DType::uint8, "U8"),
    plain(DType::int8, "I8", 24),
    plain(DType::int16, "I16", 25),
    plain(DType::uint16, "U16"),
    plain(DType::int32, "I32", 26),
    plain(DType::uint32, "U32"),
    plain(DType::int64, "I64", 27),
    plain(DType::uint64, "U64"),
    plain(DType::float8_e4m3fn, "F8_E4M3"),
    plain(DType::float8_e5m2, "F8_E5M2"),
    plain(DType::float16, "F16", 1),
    plain(DType::bfloat16, "BF16", 30),
    plain(DType::float32, "F32", 0),
    plain(DType::float64, "F64", 28),
    plain(DType::complex64, "C64"),
    plain(DType::complex128, ""),
    // The name, a block's numbers and bytes, and PyTorch's name.
    small_float("F4", 2, 1, "float4_e2m1fn_x2"),
    small_float("F6_E2M3", 4, 3),
    small_float("F6_E3M2", 4, 3),
    small_float("F8_E8M0", 1, 1, "float8_e8m0fnu"),
    small_float("F8_E4M3FNUZ", 1, 1, "float8_e4m3fnuz"),
    small_float("F8_E5M2FNUZ", 1, 1, "float8_e5m2fnuz"),
    // The codec, the name, GGUF's type, and a block's numbers and bytes.
    gguf<Q4Type0>("q4_0", 2, 32, 18),
    gguf<Q4Type1>("q4_1", 3, 32, 20),
    gguf<Q5Type0>("q5_0", 6, 32, 22),
    gguf<Q5Type1>("q5_1", 7, 32, 24),
    gguf<Q8Type0>("q8_0", 8, 32, 34),
    gguf("q8_1", 9, 32, 36),
    gguf<Q2K>("q2_k", 10, 256, 84),
    gguf<Q3K>("q3_k", 11, 256, 110),
    gguf<Q4K>("q4_k", 12, 256, 144),
    gguf<Q5K>("q5_k", 13, 256, 176),
    gguf<Q6K>("q6_k", 14, 256, 210),
    gguf("q8_k", 15, 256, 292),
    gguf<Iq1S>("iq1_s", 19, 256, 50),
    gguf<Iq1M>("iq1_m", 29, 256, 56),
    gguf<Iq2Xxs>("iq2_xxs", 16, 256, 66),
    gguf<Iq2Xs>("iq2_xs", 17, 256, 74),
    gguf<Iq2S>("iq2_s", 22, 256, 82),
    gguf<Iq3Xxs>("iq3_xxs", 18, 256, 98),
    gguf<Iq3S>("iq3_s", 21, 256, 110),
    gguf<Iq4Nl>("iq4_nl", 20, 32, 18),
    gguf<Iq4Xs>("iq4_xs", 23, 256, 136),
    gguf<Tq1Type0>("tq1_0", 34, 256, 54),
    gguf<Tq2Type0>("tq2_0", 35, 256, 66),
    gguf<Mxfp4>("mxfp4", 39, 32, 17),
    gguf<Nvfp4>("nvfp4", 40, 64, 36),
    gguf<Q1Type0>("q1_0", 41, 128, 18),
    bf16_lossless,
};

using AllRows = decltype(table);

/// The struct that a `Codec` stands for.
template <Codec C>
using Block =
    std::tuple_element_t<static_cast<std::size_t>(C) - AllRows::first_codec, AllRows::Blocks>;

}  // namespace codecs

inline constexpr std::size_t codec_count =
    codecs::AllRows::first_codec + std::tuple_size_v<codecs::AllRows::Blocks>;

}  // namespace tonnage::detail
