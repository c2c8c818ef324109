// A region is a pool whose calls to map and unmap pages pass through `RegionPages`. The pool never
// learns of a sleep: its units keep their addresses, and only lose the pages behind them.
#include <fmt/format.h>

#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/region.hpp>

#include "core/profiled.hpp"
#include "memory/defaults.hpp"
#include "memory/host_budget.hpp"
#include "memory/page_sources.hpp"
#include "memory/pool_facade.hpp"
#include "memory/sleep.hpp"
#include "os/pages.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace {

using detail::format_bytes;
using memory::Range;

/// Waking maps each unit again, and a unit costs the same to map whatever its size.
constexpr std::size_t region_unit_bytes = 64 * detail::mib;
/// A program may have many regions, so each takes addresses in modest steps.
constexpr std::size_t region_address_bytes = 16 * 1024 * detail::mib;

class RegionPages : public std::enable_shared_from_this<RegionPages> {
 public:
  explicit RegionPages(Device device) : device_(device), gpu_(memory::gpu_addresses(device)) {}

  memory::Sleeper& sleeper() const { return *sleeper_; }

  memory::AddressSpace space() {
    const auto self = shared_from_this();
    return {gpu_.capacity,
            region_address_bytes,
            [self](std::size_t bytes) { return self->reserve(bytes); },
            [self](Range range) {
              memory::Sleeper::remove_addresses(range);
              self->gpu_.unreserve(range);
            },
            [self](Range range) { return self->add_unit(range); },
            [self](Range range) { self->remove_unit(range); },
            region_unit_bytes};
  }

  /// The sleeper has fallen asleep, holding `bytes`. After a lack of memory, all is as it was.
  void save(std::size_t bytes) {
    const std::size_t spare = memory::free_host_bytes();
    const std::lock_guard lock(mutex_);
    bool fits = bytes <= spare;
    for (auto& [data, unit] : units_) {
      unit.copy = {fits ? os::reserve_pages(unit.size) : nullptr, {unit.size}};
      fits = unit.copy && os::commit_pages(unit.copy.get(), unit.size);
    }
    if (!fits) {
      throw OutOfMemoryError(fmt::format(
          "cpu: can't keep a region's {} while it sleeps: the host has {} to spare or won't give "
          "it; free some memory, or sleep without keeping the contents",
          format_bytes(bytes), format_bytes(spare)));
    }
    move_contents(detail::Role::src);
  }

  void restore() {
    const std::lock_guard lock(mutex_);
    move_contents(detail::Role::dst);
  }

  void drop_copies() noexcept {
    const std::lock_guard lock(mutex_);
    detail::attempt([&] {
      std::vector<Range> kept;
      for (auto& [data, unit] : units_) {
        if (unit.copy) {
          kept.push_back({unit.copy.get(), unit.size});
        }
      }
      // Unlike unmapping, this lets threads free their pages side by side.
      os::parallel_for(kept.size(), os::thread_count(),
                       [&](std::size_t at) { os::decommit_pages(kept[at].begin, kept[at].size); });
    });
    for (auto& [data, unit] : units_) {
      unit.copy.reset();
    }
  }

  /// False if the GPU is full.
  bool map_all() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(units_, [&](auto& entry) {
      auto& [data, unit] = entry;
      return unit.is_mapped = unit.is_mapped || gpu_.map({data, unit.size});
    });
  }

  void unmap_all() {
    const std::lock_guard lock(mutex_);
    for (auto& [data, unit] : units_) {
      if (std::exchange(unit.is_mapped, false)) {
        gpu_.unmap({data, unit.size});
      }
    }
  }

 private:
  struct Unit {
    std::size_t size;
    bool is_mapped = false;
    os::OwnedPages copy{};
  };

  std::byte* reserve(std::size_t bytes) {
    std::byte* const data = gpu_.reserve(bytes);
    if (data != nullptr && !detail::attempt([&] { sleeper_->add_addresses({data, bytes}); })) {
      gpu_.unreserve({data, bytes});
      return nullptr;
    }
    return data;
  }

  bool add_unit(Range range) {
    const std::lock_guard lock(mutex_);
    sleeper_->refuse_if_asleep();
    if (!gpu_.map(range)) {
      return false;
    }
    units_.emplace(range.begin, Unit{range.size, true});
    return true;
  }

  void remove_unit(Range range) {
    const std::lock_guard lock(mutex_);
    if (units_.extract(range.begin).mapped().is_mapped) {
      gpu_.unmap(range);
    }
  }

  /// `on_gpu` is the side that the region's pages are.
  void move_contents(detail::Role on_gpu) {
    transfer::Batch batch;
    for (const auto& [data, unit] : units_) {
      if (unit.copy) {
        const Span pages(data, unit.size, DType::uint8, device_);
        const Span copy(unit.copy.get(), unit.size, DType::uint8);
        on_gpu == detail::Role::dst ? batch.add(pages, copy) : batch.add(copy, pages);
      }
    }
    const auto moving = sleeper_->moving();
    transfer::run(transfer::plan_here(std::move(batch)), {{.is_detached = true}});
  }

  const Device device_;
  const memory::AddressSpace gpu_;
  const std::shared_ptr<memory::Sleeper> sleeper_ = std::make_shared<memory::Sleeper>();
  /// The pool calls in with its own lock held, so nothing under this one calls the pool.
  std::mutex mutex_;
  detail::SureMap<std::byte*, Unit> units_;
};

class PagedRegion final : public memory::PoolFacade<Region> {
 public:
  PagedRegion(Device device, const std::shared_ptr<RegionPages>& pages)
      : PoolFacade(memory::PagePool::create(device, {}, memory::mapped_pages(pages->space())),
                   pages->sleeper().shared_from_this()),
        pages_(pages) {}

  bool is_asleep() const override { return pages_->sleeper().is_asleep(); }

  void sleep(bool keep) override {
    detail::backend();  // Throws after a fork, when the locks may be held for good.
    const std::lock_guard lock(changing_);
    const detail::Profiled scope("sleep", *inner().reserved_bytes());
    if (!is_asleep()) {
      trim();
      pages_->sleeper().fall_asleep();
      try {
        detail::backend().synchronize_all(device().index());
        if (keep) {
          pages_->save(*inner().reserved_bytes());
        }
      } catch (...) {
        pages_->drop_copies();
        pages_->sleeper().wake();
        throw;
      }
    }
    if (!keep) {
      pages_->drop_copies();
    }
    pages_->unmap_all();
  }

  void wake() override {
    detail::backend();
    const std::lock_guard lock(changing_);
    if (!is_asleep()) {
      return;
    }
    trim();  // What was freed meanwhile needn't come back.
    const detail::Profiled scope("wake", *inner().reserved_bytes());
    try {
      map_or_throw();
      pages_->restore();
    } catch (...) {
      detail::attempt([&] { pages_->unmap_all(); });
      throw;
    }
    pages_->drop_copies();
    pages_->sleeper().wake();
  }

 private:
  void map_or_throw() {
    if (pages_->map_all()) {
      return;
    }
    detail::trim_pools(device());
    if (!pages_->map_all()) {
      pages_->unmap_all();
      throw OutOfMemoryError(
          fmt::format("{}: can't wake a region of {}: {} free; free some memory, and try again",
                      device().name(), format_bytes(*inner().reserved_bytes()),
                      format_bytes(detail::backend().free_bytes(device().index()))));
    }
  }

  std::shared_ptr<RegionPages> pages_;
  std::mutex changing_;
};

}  // namespace

std::shared_ptr<Region> Region::create(Device device) {
  if (!device.is_cuda()) {
    throw ValueError(fmt::format("a region lies on a GPU, not on {}", device.name()));
  }
  device = detail::resolve(device);
  if (!detail::backend().maps_pages(device.index())) {
    throw DeviceError(fmt::format(
        "{}: a region needs virtual memory management, which this GPU lacks", device.name()));
  }
  auto region = std::make_shared<PagedRegion>(device, std::make_shared<RegionPages>(device));
  memory::list_pool(region);
  return region;
}

void Region::enter() { memory::enter_allocator(shared_from_this()); }

void Region::leave() {
  if (!memory::leave_allocator(*this)) {
    throw StateError("this thread has not entered the region, so it can't leave it");
  }
}

Region::Scope::~Scope() { memory::leave_allocator(*region_); }

}  // namespace tonnage
