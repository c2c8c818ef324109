#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/backend.hpp"
#include "memory/page_sources.hpp"
#include "os/pages.hpp"

namespace tonnage::memory {
namespace {

using detail::backend;
using detail::Heap;

/// A segment's last bytes stay unused, so that no block runs on into a neighbouring segment.
constexpr std::size_t seam_bytes = 512;
constexpr std::size_t max_shared_bytes = 64 * detail::mib;

class Segments final : public Pages {
 public:
  Segments(Ledger& ledger, Device device)
      : Pages(ledger,
              device.is_cuda() ? backend().info(device.index()).memory_bytes : os::memory_bytes()),
        is_pinned_(!device.is_cuda()),
        legacy_{is_pinned_ ? backend().current_device() : device.index(), detail::legacy_handle} {}

  /// Segments grow with their total, so that their unusable ends stay a small part of it.
  std::size_t extend(std::size_t size, FreeRanges& own, FreeRanges& /*common*/) override {
    const std::size_t least = detail::round_up(size + seam_bytes, detail::page_bytes);
    const std::size_t shared = std::min(total_bytes_ / 8, max_shared_bytes) / size * size;
    const std::size_t wanted =
        std::max(least, detail::round_up(shared + seam_bytes, detail::page_bytes));
    if (add(wanted, own) || (wanted != least && add(least, own))) {
      return 0;
    }
    return excess(least) != 0 ? excess(least) : least;
  }

  /// One small block would keep a large segment from being given back, or used whole again.
  bool should_spare(Range range, std::size_t size) const override {
    return range.size > std::max(max_shared_bytes + detail::page_bytes, 2 * size) &&
           is_a_unit(range);
  }

 private:
  std::byte* allocate(std::size_t bytes) const {
    return is_pinned_ ? map_pinned(bytes, legacy_.device, InChildren::present)
                      : static_cast<std::byte*>(backend().allocate(Heap::plain, bytes, legacy_));
  }

  bool add(std::size_t bytes, FreeRanges& own) {
    std::byte* const data = excess(bytes) == 0 ? allocate(bytes) : nullptr;
    if (data != nullptr) {
      const Range usable{data, bytes - seam_bytes};
      add_unit({usable, bytes});
      own.add(usable);
      total_bytes_ += bytes;
    }
    return data != nullptr;
  }

  void give_back(const Units& units, Lock& lock) override {
    if (units.empty()) {
      return;
    }
    for (const Unit& unit : units) {
      total_bytes_ -= unit.reserved;
    }
    lock.unlock();  // Freeing waits for the GPU.
    for (const Unit& unit : units) {
      if (is_pinned_) {
        unmap_pinned(unit.usable.begin, unit.reserved, legacy_.device);
      } else {
        detail::attempt([&] { backend().deallocate(Heap::plain, unit.usable.begin, legacy_); });
      }
    }
    lock.lock();
  }

  const bool is_pinned_;
  const detail::StreamRef legacy_;
  std::size_t total_bytes_ = 0;
};

}  // namespace

PageSource segments(Device device) {
  return [=](Ledger& ledger) { return std::make_unique<Segments>(ledger, device); };
}

}  // namespace tonnage::memory
