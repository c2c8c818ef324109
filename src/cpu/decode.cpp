#include "cpu/decode.hpp"

#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "core/scratch.hpp"
#include "cpu/permute.hpp"
#include "encodings/codecs.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "cpu/stages-inl.hpp"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tonnage::cpu::HWY_NAMESPACE {
namespace {

using namespace detail::codecs;
using detail::Codec;
using detail::Quantised;

/// A vector holds a unit, or a part of one.
using Floats = hn::CappedTag<float, unit_size>;
using Integers = Tag<std::int32_t, Floats>;
using FloatVector = hn::Vec<Floats>;
constexpr unsigned lanes = hn::MaxLanes(Floats());

/// Turns the codes of a unit into the floats that they stand for.
template <Codec C, Code Kind>
class CodeReader {
 public:
  explicit CodeReader(const Quantised& weight) {
    for (unsigned code = 0; Kind == Code::table && code < table_.size(); ++code) {
      table_[code] = table_entry<C>(weight, code);
    }
    for (unsigned number = 0; number < unit_size; ++number) {
      shifts_[number] = shift_of<C>(number);
    }
  }

  HWY_INLINE FloatVector operator()(std::uint64_t bytes, unsigned first) const {
    const std::byte* const from = reinterpret_cast<const std::byte*>(&bytes) + first;
    if constexpr (Kind == Code::e4m3) {
      return widen<Float8E4M3FN>(Floats(), from);
    } else if constexpr (Kind == Code::e5m2) {
      return widen<Float8E5M2>(Floats(), from);
    } else {
      return values(widen<std::uint8_t>(Floats(), from));
    }
  }

  HWY_INLINE FloatVector operator()(std::uint32_t nibbles, unsigned first) const {
    const Tag<std::uint32_t, Floats> words;
    const auto shifted = hn::Shr(hn::Set(words, nibbles), hn::LoadU(words, &shifts_[first]));
    return values(hn::BitCast(Integers(), hn::And(shifted, hn::Set(words, 15))));
  }

 private:
  HWY_INLINE FloatVector values(hn::Vec<Integers> codes) const {
    const Floats d;
    if constexpr (Kind == Code::integer) {
      return hn::ConvertTo(d, codes);
    } else {
      const auto within = hn::IndicesFromVec(d, hn::And(codes, hn::Set(Integers(), lanes - 1)));
      FloatVector found = hn::TableLookupLanes(hn::LoadU(d, table_.data()), within);
      for (int part = lanes; part < 16; part += lanes) {
        found =
            hn::IfThenElse(hn::RebindMask(d, hn::Gt(codes, hn::Set(Integers(), part - 1))),
                           hn::TableLookupLanes(hn::LoadU(d, table_.data() + part), within), found);
      }
      return found;
    }
  }

  std::array<float, 16> table_{};
  std::array<std::uint32_t, unit_size> shifts_{};
};

template <Codec C>
void decode_blocks(const Quantised& weight, float* HWY_RESTRICT dst, Stores stores) {
  using Kind = Block<C>;
  constexpr unsigned units = Kind::group / unit_size;
  const Floats d;
  const CodeReader<C, Kind::code> read(weight);
  const std::size_t blocks = weight.columns / Kind::numbers;
  for (unsigned row = 0; row < weight.rows; ++row) {
    const Byte* block = row_of(weight.codes, row);
    for (std::size_t left = blocks; left != 0; --left, block += weight.codes.column_stride) {
#pragma GCC unroll 16
      for (unsigned group = 0; group < Kind::numbers / Kind::group; ++group) {
        const Factors factors = Kind::factors(block, group);
#pragma GCC unroll 4
        for (unsigned unit = 0; unit < units; ++unit) {
          const std::uint64_t codes = Kind::codes(block, group * units + unit);
          for (unsigned first = 0; first < unit_size; first += lanes, dst += lanes) {
            const FloatVector value = hn::Mul(hn::Sub(read(codes, first), hn::Set(d, Kind::zero)),
                                              hn::Set(d, factors.scale));
            const FloatVector sum =
                Kind::has_offset ? hn::Add(value, hn::Set(d, factors.offset)) : value;
            stores == Stores::streaming ? hn::Stream(sum, d, dst) : hn::StoreU(sum, d, dst);
          }
        }
      }
    }
  }
}

/// For a weight in which the numbers of a unit share their factors.
template <Codec C>
void decode_by_units(const Quantised& given, float* HWY_RESTRICT dst) {
  const Quantised weight = given;  // The compiler can see that no store changes this one.
  const Floats d;
  const CodeReader<C, code_of<C>> read(weight);
  const auto units = static_cast<unsigned>(detail::divide_up(weight.columns, unit_size));
  const unsigned group_units = group_columns(weight) / unit_size;
  const unsigned first_group = group_in_order(weight, 0);
  for (unsigned row = 0; row < weight.rows; ++row) {
    const RowFactors factors(weight, row);
    unsigned end = (first_group + 1) * group_units - weight.scales.first_column / unit_size;
    for (unsigned unit = 0, group = first_group; unit < units; ++group, end += group_units) {
      const FloatVector scale = hn::Set(d, factors.scale(group));
      const FloatVector zero = hn::Set(d, factors.zero<C>(group));
      for (const unsigned last = std::min(end, units); unit < last; ++unit) {
        const auto codes = codes_of<C>(weight, row, unit);
        for (unsigned first = 0; first < unit_size; first += lanes, dst += lanes) {
          hn::StoreU(hn::Mul(hn::Sub(read(codes, first), zero), scale), d, dst);
        }
      }
    }
  }
}

/// For AWQ, and for groups that are reordered: each number has its own factors.
template <Codec C>
void decode_by_numbers(const Quantised& weight, float* HWY_RESTRICT dst) {
  const Floats d;
  const CodeReader<C, code_of<C>> read(weight);
  const auto columns = static_cast<unsigned>(detail::round_up(weight.columns, unit_size));
  std::vector<std::int32_t> groups(C == Codec::awq ? 0 : columns);
  for (unsigned column = 0; column < std::min(groups.size(), weight.columns); ++column) {
    groups[column] = static_cast<std::int32_t>(group_of(weight, column));
  }
  std::vector<float> scales(weight.scales.columns_for(columns));
  std::vector<float> zeros(scales.size());
  const Byte* known = nullptr;
  for (unsigned row = 0; row < weight.rows; ++row) {
    const RowFactors factors(weight, row);
    if (std::exchange(known, factors.scales) != factors.scales) {
      for (unsigned group = 0; group < scales.size(); ++group) {
        scales[group] = factors.scale(group);
        zeros[group] = factors.zero<C>(group);
      }
    }
    for (unsigned column = 0; column < columns; column += lanes, dst += lanes) {
      const auto of_columns = [&](const std::vector<float>& all) HWY_ATTR {
        if constexpr (C == Codec::awq) {
          return hn::LoadU(d, &all[column]);
        } else {
          return hn::GatherIndex(d, all.data(), hn::LoadU(Integers(), &groups[column]));
        }
      };
      const FloatVector code =
          read(codes_of<C>(weight, row, column / unit_size), column % unit_size);
      hn::StoreU(hn::Mul(hn::Sub(code, of_columns(zeros)), of_columns(scales)), d, dst);
    }
  }
}

/// Writes the rows one after another, each filled up to whole units. Only GGUF's blocks heed
/// `stores`; the others' stores are always cached.
template <Codec C>
void decode_rows(const Quantised& weight, float* dst, [[maybe_unused]] Stores stores) {
  if constexpr (has_blocks<C>) {
    decode_blocks<C>(weight, dst, stores);
  } else if constexpr (C == Codec::awq) {
    decode_by_numbers<C>(weight, dst);
  } else if constexpr (may_be_reordered<C>) {
    (weight.groups.cell_bytes != 0 ? decode_by_numbers<C> : decode_by_units<C>)(weight, dst);
  } else {
    decode_by_units<C>(weight, dst);
  }
}

template <Codec C>
struct DecodeRows {
  static constexpr void (*value)(const Quantised&, float*, Stores) = &decode_rows<C>;
};

void decode_to_floats(const Quantised& weight, float* dst, Stores stores) {
  static constexpr auto table = codec_table<DecodeRows>();
  const float last = last_factor(weight);
  table.at(static_cast<std::size_t>(weight.codec))(weight, dst,
                                                   last == 1 ? stores : Stores::cached);
  if (last != 1) {
    const Floats d;
    const std::size_t count = weight.rows * detail::round_up(weight.columns, unit_size);
    for (std::size_t at = 0; at < count; at += lanes) {
      hn::StoreU(hn::Mul(hn::LoadU(d, dst + at), hn::Set(d, last)), d, dst + at);
    }
  }
}

}  // namespace
}  // namespace tonnage::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tonnage::cpu {

HWY_EXPORT(decode_to_floats);

namespace {

constexpr std::ptrdiff_t float_bytes = sizeof(float);

/// Whether the destination is what `decode_to_floats` writes: whole, aligned units with no gaps.
bool needs_no_buffer(const detail::Decoding& decoding) {
  constexpr std::size_t unit_bytes = detail::codecs::unit_size * sizeof(float);
  const auto row_bytes = static_cast<std::ptrdiff_t>(decoding.columns) * float_bytes;
  return decoding.dst.dtype == DType::float32 && decoding.columns == decoding.weight.columns &&
         decoding.column_stride == float_bytes &&
         (decoding.rows() == 1 || decoding.row_stride == row_bytes) &&
         (decoding.dst.start | row_bytes) % unit_bytes == 0;
}

}  // namespace

void decode(const detail::Decoding& decoding, Stores stores) {
  const DefaultFloatMode mode;
  if (needs_no_buffer(decoding)) {
    decoding.for_each_part(detail::mib, 1, [&](const detail::Decoding& part) {
      auto* const dst = reinterpret_cast<float*>(detail::pointer_to(part.dst.start));
      HWY_DYNAMIC_DISPATCH(decode_to_floats)(part.weight, dst, stores);
    });
    if (stores == Stores::streaming) {
      hwy::FlushStream();
    }
    return;
  }
  // A part that is turned needs many rows, so that the destination's runs are long.
  const std::size_t numbers = (decoding.turns() ? 64 : 4) * detail::kib;
  std::vector<float, detail::Uninitialised<float>> floats;
  decoding.for_each_part(numbers, decoding.turns() ? 256 : 1, [&](const detail::Decoding& part) {
    const std::size_t pitch = detail::round_up(part.weight.columns, detail::codecs::unit_size);
    floats.resize(std::max(floats.size(), part.rows() * pitch));
    HWY_DYNAMIC_DISPATCH(decode_to_floats)(part.weight, floats.data(), Stores::cached);
    detail::Move move{
        part.dst,
        detail::side_of(&floats[part.first_column], DType::float32, Device::cpu()),
        {{part.rows(), part.row_stride, static_cast<std::ptrdiff_t>(pitch) * float_bytes},
         {part.columns, part.column_stride, float_bytes}},
        part.losses};
    move.normalise();
    run(move, stores);
  });
}

}  // namespace tonnage::cpu
#endif
