#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <tonnage/dtype.hpp>
#include <tonnage/export.hpp>
#include <tonnage/layout.hpp>

namespace tonnage {

namespace detail {
enum class Codec : std::uint8_t;
}

/// How numbers are stored: in blocks of a fixed size along the last axis.
///
/// A dtype is a plain encoding, with blocks of one. Tonnage carries the others, such as F4 and
/// q4_k: it holds their bytes as `uint8`, moves them, and refuses to convert them. Only
/// `dequantize` turns them into numbers. All encodings are rows of one table, so they compare by
/// address.
struct TONNAGE_API Encoding {
  /// A dtype's name, or the one that safetensors gives it, or GGUF's in lower case. A NUL
  /// follows it.
  std::string_view name;
  /// The dtype of the elements in memory.
  DType dtype;
  bool is_plain = true;
  /// The numbers in a block, and the elements in memory that hold them.
  std::size_t block_numbers = 1;
  std::size_t block_elements = 1;
  /// Whether each block holds its own scales, as GGUF's do. No other format has these.
  bool has_scales = false;

  // What other formats call it. Each is empty where that format has no such type.
  std::string_view safetensors_name{};
  /// The name of PyTorch's dtype, whose element is one block.
  std::string_view torch_name{};
  std::optional<std::uint32_t> gguf_type{};

  /// Set if `dequantize` can decode it.
  std::optional<detail::Codec> codec{};

  /// The plain encodings in the order of DType, and then the others.
  static std::span<const Encoding> all();
  static const Encoding& of(DType dtype) { return all()[static_cast<std::size_t>(dtype)]; }
  /// Null if none has that name.
  static const Encoding* find(std::string_view name);
  /// Throws ValueError unless the name is that of a carried encoding.
  static const Encoding& carried(std::string_view name);

  /// The encoding that these numbers have once their elements are converted to `other`. Throws
  /// TypeError unless this is plain, or `other` is its dtype.
  const Encoding& converted_to(DType other) const;

  /// The shape of the elements that hold numbers of that shape. It is flat if their rows don't end
  /// with a block. Throws ValueError if the shape overflows, or ends within a block.
  Shape shape_in_memory(const Shape& numbers) const;
  /// The reverse, for rows of whole blocks. Throws ValueError for any others.
  Shape shape_of_numbers(Shape in_memory) const;
};

}  // namespace tonnage
