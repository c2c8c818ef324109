#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/profiled.hpp"
#include "memory/pages.hpp"

namespace tonnage::memory {
namespace {

using detail::page_bytes;
using detail::round_up;

/// For a model of several GiB, whose tensors are about that large.
constexpr std::size_t max_bulk_unit_bytes = 32 * page_bytes;
/// A search for the best place to map pages looks at this many gaps, so that it costs the same
/// however many there are.
constexpr std::size_t gaps_searched = 64;

class MappedPages final : public Pages {
 public:
  MappedPages(Ledger& ledger, AddressSpace space)
      : Pages(ledger, space.capacity), space_(std::move(space)) {}

  ~MappedPages() override { return_vacant_regions(0); }

  std::size_t extend(std::size_t size, FreeRanges& own, FreeRanges& common) override {
    return extend_in(ledger().limit == SIZE_MAX ? space_.unit_bytes : page_bytes, size, own,
                     common);
  }

  // Under a limit the pool moves single pages.
  void extend_in_bulk(std::size_t size, std::size_t whole, FreeRanges& own,
                      FreeRanges& common) override {
    if (ledger().limit == SIZE_MAX) {
      extend_in(
          std::clamp(whole / 96 / page_bytes * page_bytes, space_.unit_bytes, max_bulk_unit_bytes),
          size, own, common);
    }
  }

  Range claim(std::size_t size) override {
    size = round_up(size, page_bytes);
    if (!vacant_.best_fit(size) && !add_region(size)) {
      return {};
    }
    // From the far end, which leaves the shared blocks their room to extend.
    const Range claimed{vacant_.best_fit(size).end() - size, size};
    vacant_.remove(claimed);
    return claimed;
  }

  Range claim_at(const std::byte* address, std::size_t size) override {
    Range claimed = vacant_.starting_at(address);
    claimed.size = std::min(claimed.size, round_up(size, page_bytes));
    vacant_.remove(claimed);
    return claimed;
  }

  void unclaim(Range range) override { vacant_.add(range); }

  std::size_t map_claimed(Range range) override {
    if (const std::size_t over = excess(range.size)) {
      return over;
    }
    return map(range, range.size) ? 0 : range.size;
  }

 private:
  /// Vacant addresses, with the free memory on either side.
  struct Site {
    Range before;
    Range gap;
    Range after;

    std::size_t size() const { return before.size + gap.size + after.size; }
  };

  std::size_t extend_in(std::size_t unit, std::size_t size, FreeRanges& own, FreeRanges& common) {
    Site site = best_site(size, own, common);
    if (!site.gap) {
      if (!add_region(size)) {
        return size;
      }
      site = best_site(size, own, common);
    }
    const Range fresh{
        site.gap.begin,
        std::min(site.gap.size, round_up(size - std::min(size - 1, site.before.size), page_bytes))};
    if (const std::size_t over = excess(fresh.size)) {
      return over;
    }
    if (!map(fresh, unit)) {
      return fresh.size;
    }
    vacant_.remove(fresh);
    for (const Range neighbour :
         {site.before, fresh.size == site.gap.size ? site.after : Range{}}) {
      if (common.containing(neighbour.begin)) {
        common.remove(neighbour);
        own.add(neighbour);
      }
    }
    own.add(fresh);
    set_frontier(fresh.end());
    return 0;
  }

  Site best_site(std::size_t size, const FreeRanges& own, const FreeRanges& common) const {
    const auto either = [](Range a, Range b) { return a ? a : b; };
    Site best;
    std::size_t left = gaps_searched;
    const auto consider = [&](Range gap) {
      const Site site{either(own.ending_at(gap.begin), common.ending_at(gap.begin)), gap,
                      either(own.starting_at(gap.end()), common.starting_at(gap.end()))};
      if (gap && site.size() >= size && (!best.gap || site.size() < best.size())) {
        best = site;
      }
      return --left != 0 && (!best.gap || gap.size < best.size());
    };
    vacant_.for_each(0, consider);
    if (left == 0) {
      left = gaps_searched;
      consider(vacant_.starting_at(frontier()));
      vacant_.for_each(size, consider);
    }
    return best;
  }

  /// A region's last page stays unused, so that no block runs on into a neighbouring region.
  bool add_region(std::size_t size) {
    const std::size_t least = round_up(size, page_bytes) + page_bytes;
    regions_.reserve(regions_.size() + 1);
    for (const std::size_t bytes : {std::max(least, space_.region_bytes), least}) {
      if (std::byte* const data = space_.reserve(bytes)) {
        regions_.push_back({data, bytes});
        vacant_.add({data, bytes - page_bytes});
        return true;
      }
    }
    return false;
  }

  /// All of the range or, after any failure, none of it.
  bool map(Range range, std::size_t unit) {
    const detail::Profiled scope("map pages", range.size);
    std::vector<Range> mapped;
    mapped.reserve(detail::divide_up(range.size, unit));
    const detail::OnExit undo([&] { std::ranges::for_each(mapped, std::cref(space_.unmap)); });
    for (std::size_t done = 0; done < range.size; done += unit) {
      const Range next{range.begin + done, std::min(unit, range.size - done)};
      if (!space_.map(next)) {
        return false;
      }
      mapped.push_back(next);
    }
    for (const Range each : std::exchange(mapped, {})) {
      add_unit({each, each.size});
    }
    return true;
  }

  void give_back(const Units& units, Lock& /*lock*/) override {
    for (const Unit& unit : units) {
      if (detail::attempt([&] { space_.unmap(unit.usable); })) {
        vacant_.add(unit.usable);
      }
    }
    return_vacant_regions(space_.region_bytes);
  }

  /// Keeps one region of `kept_bytes`, if that is the first.
  void return_vacant_regions(std::size_t kept_bytes) noexcept {
    const Range first = regions_.empty() ? Range{} : regions_.front();
    std::erase_if(regions_, [&](Range region) {
      const Range usable{region.begin, region.size - page_bytes};
      return (region.begin != first.begin || region.size != kept_bytes) &&
             vacant_.starting_at(region.begin).size == usable.size && detail::attempt([&] {
               vacant_.remove(usable);
               space_.unreserve(region);
             });
    });
  }

  AddressSpace space_;
  std::vector<Range> regions_;
  FreeRanges vacant_;
};

}  // namespace

PageSource mapped_pages(const AddressSpace& space) {
  return [=](Ledger& ledger) { return std::make_unique<MappedPages>(ledger, space); };
}

}  // namespace tonnage::memory
