#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <tonnage/encoding.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "core/elements.hpp"
#include "core/quantised.hpp"

namespace tonnage {
namespace {

constexpr Encoding of_gguf(std::string_view name, std::size_t numbers, std::size_t bytes) {
  return {name, DType::uint8, false, numbers, bytes, true};
}

constexpr std::array<Encoding, 32> carried_encodings{{
    {"F4", DType::uint8, false, 2, 1},
    {"F6_E2M3", DType::uint8, false, 4, 3},
    {"F6_E3M2", DType::uint8, false, 4, 3},
    {"F8_E8M0", DType::uint8, false},
    {"F8_E4M3FNUZ", DType::uint8, false},
    {"F8_E5M2FNUZ", DType::uint8, false},
    of_gguf("q4_0", 32, 18),
    of_gguf("q4_1", 32, 20),
    of_gguf("q5_0", 32, 22),
    of_gguf("q5_1", 32, 24),
    of_gguf("q8_0", 32, 34),
    of_gguf("q8_1", 32, 36),
    of_gguf("q2_k", 256, 84),
    of_gguf("q3_k", 256, 110),
    of_gguf("q4_k", 256, 144),
    of_gguf("q5_k", 256, 176),
    of_gguf("q6_k", 256, 210),
    of_gguf("q8_k", 256, 292),
    of_gguf("iq1_s", 256, 50),
    of_gguf("iq1_m", 256, 56),
    of_gguf("iq2_xxs", 256, 66),
    of_gguf("iq2_xs", 256, 74),
    of_gguf("iq2_s", 256, 82),
    of_gguf("iq3_xxs", 256, 98),
    of_gguf("iq3_s", 256, 110),
    of_gguf("iq4_nl", 32, 18),
    of_gguf("iq4_xs", 256, 136),
    of_gguf("tq1_0", 256, 54),
    of_gguf("tq2_0", 256, 66),
    of_gguf("mxfp4", 32, 17),
    of_gguf("nvfp4", 64, 36),
    of_gguf("q1_0", 128, 18),
}};

constexpr auto encodings = [] {
  std::array<Encoding, all_dtypes.size() + carried_encodings.size()> table{};
  const auto plain = [](DType dtype) { return Encoding{name(dtype), dtype}; };
  std::copy(carried_encodings.begin(), carried_encodings.end(),
            std::transform(all_dtypes.begin(), all_dtypes.end(), table.begin(), plain));
  return table;
}();

}  // namespace

void detail::check_encodings(const Encoding& to, const Encoding& from) {
  const Encoding* const bytes = &Encoding::of(DType::uint8);
  if (&to == &from || (to.is_plain && from.is_plain) || &to == bytes || &from == bytes) {
    return;
  }
  throw TypeError(fmt::format(
      "{} holds {}, which is carried as uint8 and can't {} {}{}",
      from.is_plain ? "the destination" : "the source", from.is_plain ? to.name : from.name,
      from.is_plain ? "be made from" : "become", from.is_plain ? from.name : to.name,
      codec_of(from) ? "; only dequantize gives its numbers" : ""));
}

std::span<const Encoding> Encoding::all() { return encodings; }

const Encoding* Encoding::find(std::string_view name) {
  const auto* const found = std::ranges::find(encodings, name, &Encoding::name);
  return found != encodings.end() ? found : nullptr;
}

const Encoding& Encoding::carried(std::string_view name) {
  if (const Encoding* const encoding = find(name); encoding != nullptr && !encoding->is_plain) {
    return *encoding;
  }
  throw ValueError(fmt::format("{} is not a dtype that is carried as bytes", detail::quote(name)));
}

Shape Encoding::shape_in_memory(const Shape& numbers) const {
  const auto count = detail::element_count(numbers, dtype);
  if (!count || *count / block_numbers > detail::max_bytes / block_elements) {
    throw ValueError(
        fmt::format("shape {} of {} overflows the limit of 2^63 - 1 bytes", numbers, name));
  }
  if (*count % block_numbers != 0 || (has_scales && numbers.back() % block_numbers != 0)) {
    throw ValueError(fmt::format("shape {} of {} ends within a {}", numbers, name,
                                 has_scales ? "block" : "byte"));
  }
  Shape shape = numbers;
  if (!shape.empty()) {
    if (shape.back() % block_numbers != 0) {
      shape = {*count};
    }
    shape.back() = shape.back() / block_numbers * block_elements;
  }
  return shape;
}

Shape Encoding::shape_of_numbers(Shape in_memory) const {
  if (in_memory.empty() ? block_numbers != 1 : in_memory.back() % block_elements != 0) {
    throw ValueError(fmt::format("bytes of shape {} aren't whole blocks of {}, which have {} each",
                                 in_memory, name, block_elements));
  }
  if (!in_memory.empty()) {
    in_memory.back() = in_memory.back() / block_elements * block_numbers;
  }
  return in_memory;
}

}  // namespace tonnage
