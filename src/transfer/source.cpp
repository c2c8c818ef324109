#include "transfer/source.hpp"

#include <algorithm>
#include <memory>

#include "core/sizes.hpp"

namespace tonnage::transfer {
namespace {

/// A file is converted through a buffer that stays in the core's own cache. A large destination is
/// filled that way too, as the kernel would fetch each of its lines before writing it.
constexpr std::size_t file_buffer_bytes = 128 * detail::kib;

}  // namespace

void Source::read(const Span& dst, std::size_t first, cpu::Stores stores) const {
  const std::size_t element = element_size(dtype_);
  if (memory_) {
    cpu::convert(dst, memory_->subspan(first, dst.size()), stores);
    return;
  }
  if (dst.dtype() == dtype_ && dst.is_contiguous() && stores == cpu::Stores::cached) {
    file_->read(dst.writable_data(), dst.nbytes(), offset_ + first * element);
    return;
  }
  const std::size_t step = std::min(dst.size(), file_buffer_bytes / element);
  const auto buffer =
      std::make_unique_for_overwrite<std::byte[]>(step * element);  // NOLINT(*-c-arrays)
  for (std::size_t done = 0; done < dst.size(); done += step) {
    const Span raw(buffer.get(), std::min(step, dst.size() - done), dtype_);
    file_->read(buffer.get(), raw.nbytes(), offset_ + (first + done) * element);
    cpu::convert(dst.subspan(done, raw.size()), raw, stores);
  }
}

}  // namespace tonnage::transfer
