// Converts and fills runs of elements on the calling thread, with the best SIMD target that the
// processor has.
#pragma once

#include <cstddef>
#include <optional>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>

#include "core/move.hpp"
#include "cpu/default_float_mode.hpp"
#include "cpu/kernels.hpp"

namespace tonnage::cpu {

enum class Stores {
  cached,
  /// Past the caches. That saves reading each line before it is written, and suits a
  /// destination too large to stay cached anyway.
  streaming,
};

/// The better kind of stores for a job that writes `bytes` in all.
Stores stores_for(std::size_t bytes);

/// Converts any number of contiguous runs between a move's two dtypes. The stores have ended, and
/// the move's losses are noted, once this is destroyed.
class Converter {
 public:
  Converter(const detail::Move& move, Stores stores);
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter();

  /// The runs don't overlap.
  void operator()(std::byte* dst, const std::byte* src, std::size_t count);
  /// For one of many scattered runs. It asks for the run at `later` while it reads its own.
  void operator()(std::byte* dst, const std::byte* src, std::size_t count, const std::byte* later);

 private:
  void convert(std::byte* dst, const std::byte* src, std::size_t count);
  void copy(std::byte* dst, const std::byte* src, std::size_t bytes) const;
  void convert_cached(std::byte* dst, const std::byte* src, std::size_t count);
  void convert_streaming(std::byte* dst, const std::byte* src, std::size_t count);

  const Kernels& simd_ = kernels();
  Stores stores_;
  detail::ConversionLosses* losses_;
  /// Null for one dtype twice. Two complex dtypes convert as twice as many real `parts_`.
  ConvertKernel kernel_ = nullptr;
  std::size_t parts_ = 1;
  std::size_t dst_size_;
  std::size_t src_size_;
  std::size_t ahead_ = a_page_ahead;
  unsigned seen_ = 0;
  std::optional<DefaultFloatMode> mode_;
};

/// `value` has the dtype of `dst`.
void fill(const Span& dst, const Scalar& value, Stores stores = Stores::cached);

}  // namespace tonnage::cpu
