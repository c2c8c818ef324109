#include "memory/sleep.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/fork.hpp"

namespace tonnage::memory {
namespace {

struct RegionAddresses {
  struct Entry {
    std::uintptr_t begin;
    std::shared_ptr<Sleeper> sleeper;
  };

  std::mutex mutex;
  std::condition_variable changed;
  detail::SureMap<std::uintptr_t, Entry> by_end;
};

RegionAddresses& region_addresses() { return detail::of_this_process<RegionAddresses>(); }

}  // namespace

void Sleeper::add_addresses(Range range) {
  RegionAddresses& all = region_addresses();
  const std::lock_guard lock(all.mutex);
  all.by_end[detail::address(range.end())] = {detail::address(range.begin), shared_from_this()};
  Awake::has_regions_ = true;
}

void Sleeper::remove_addresses(Range range) {
  RegionAddresses& all = region_addresses();
  const std::lock_guard lock(all.mutex);
  all.by_end.erase(detail::address(range.end()));
  Awake::has_regions_ = !all.by_end.empty();
}

void Sleeper::refuse_if_asleep() const {
  if (is_asleep_ && mover_ != std::this_thread::get_id()) {
    throw StateError("this memory's region is asleep; wake it first");
  }
}

void Sleeper::fall_asleep() {
  RegionAddresses& all = region_addresses();
  std::unique_lock lock(all.mutex);
  if (std::ranges::count(users_, std::this_thread::get_id()) != 0) {
    throw StateError("a region can't sleep within a callback of a call that uses its memory");
  }
  is_falling_asleep_ = true;
  all.changed.wait(lock, [&] { return users_.empty(); });
  is_falling_asleep_ = false;
  is_asleep_ = true;
}

void Awake::look_up(std::uintptr_t address) {
  RegionAddresses& all = region_addresses();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_end.upper_bound(address);
  if (found == all.by_end.end() || address < found->second.begin ||
      std::ranges::count(kept_, found->second.sleeper) != 0) {
    return;
  }
  Sleeper& sleeper = *found->second.sleeper;
  sleeper.refuse_if_asleep();
  if (sleeper.is_falling_asleep_ && user_ != User::part_of_a_job &&
      std::ranges::count(sleeper.users_, std::this_thread::get_id()) == 0) {
    throw StateError("this memory's region is falling asleep; wake it first");
  }
  thread_ = user_ == User::job ? std::thread::id() : std::this_thread::get_id();
  kept_.reserve(kept_.size() + 1);
  sleeper.users_.push_back(thread_);
  kept_.push_back(found->second.sleeper);
}

void Awake::let_go() noexcept {
  detail::attempt([&] {
    RegionAddresses& all = region_addresses();
    const std::lock_guard lock(all.mutex);
    for (const auto& sleeper : kept_) {
      sleeper->users_.erase(std::ranges::find(sleeper->users_, thread_));
    }
    all.changed.notify_all();
  });
}

}  // namespace tonnage::memory
