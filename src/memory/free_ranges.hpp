#pragma once

#include <cstddef>
#include <set>
#include <tonnage/interop/cleanup.hpp>
#include <utility>

#include "core/sure_allocator.hpp"

namespace tonnage::memory {

struct Range {
  std::byte* begin = nullptr;
  std::size_t size = 0;

  std::byte* end() const { return begin + size; }
  bool contains(Range part) const { return begin <= part.begin && part.end() <= end(); }
  explicit operator bool() const { return size != 0; }
};

/// Disjoint ranges of addresses, joined where they touch. It never reads or writes them, and
/// knows nothing of the blocks in between. A search that finds nothing gives an empty range.
class FreeRanges : detail::Immovable {
 public:
  std::size_t bytes() const { return bytes_; }
  std::size_t count() const { return by_end_.size(); }

  /// Returns the range joined with its neighbours.
  Range add(Range range);
  /// `part` lies within one range.
  void remove(Range part);
  /// Leaves `other` empty.
  void add_all(FreeRanges& other);
  /// Takes those of `other`'s ranges that touch one of these.
  void add_touching(FreeRanges& other);

  /// The smallest range of at least `size`, and the lowest of those. The one that ends at
  /// `last_resort` is chosen only if no other will do.
  Range best_fit(std::size_t size, const std::byte* last_resort = nullptr) const;
  Range containing(const std::byte* address) const;
  Range starting_at(const std::byte* address) const;
  Range ending_at(const std::byte* address) const;

  /// Calls `visit` on the ranges of at least `size`, smallest first, until it returns false.
  template <class Visit>
  void for_each(std::size_t size, const Visit& visit) const {
    for (auto at = by_size_.lower_bound({size, nullptr});
         at != by_size_.end() && visit(range_of(*at)); ++at) {
    }
  }

  template <class Visit>
  void for_each_largest_first(const Visit& visit) const {
    for (auto at = by_size_.rbegin(); at != by_size_.rend() && visit(range_of(*at)); ++at) {
    }
  }

 private:
  using Key = std::pair<std::size_t, std::byte*>;  // A size and an end.
  using BySize = std::set<Key, std::less<>, detail::SureAllocator<Key>>;
  /// By the end, which stays put as blocks are cut from the front.
  using ByEnd = detail::SureMap<const std::byte*, BySize::iterator>;

  static Range range_of(const Key& key) { return {key.second - key.first, key.first}; }
  void insert(ByEnd::iterator before, Range range);
  void erase(ByEnd::iterator entry);
  void change(ByEnd::iterator entry, Range range);

  BySize by_size_;
  ByEnd by_end_;
  std::size_t bytes_ = 0;
  // A split follows most joins, and reuses their nodes.
  BySize::node_type spare_size_node_;
  ByEnd::node_type spare_end_node_;
};

}  // namespace tonnage::memory
