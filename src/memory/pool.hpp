#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/pool.hpp>

#include "memory/pages.hpp"
#include "memory/shelves.hpp"

namespace tonnage::memory {

struct GraphMemory;
using GraphToken = std::weak_ptr<const void>;

/// Best fit in a range of addresses. A free byte is in one of four places: on the shelf of the
/// stream that freed it, idle and so anyone's, behind fences in the deferred queue, or kept for
/// graphs.
class PagePool final : public Pool, public std::enable_shared_from_this<PagePool> {
 public:
  /// A GPU has its index. On the host, wholly unused pages beyond `max_unused_bytes` go back.
  /// Unlike `max_cached_bytes`, that doesn't count the gaps between live blocks, which can't.
  static std::shared_ptr<PagePool> create(Device device, const PoolOptions& options,
                                          const PageSource& source,
                                          std::size_t max_unused_bytes = SIZE_MAX);

  Device device() const override { return device_; }
  void* allocate(std::size_t bytes, const Stream& given) override;
  void deallocate(void* data, std::size_t bytes, const Stream& given) noexcept override;
  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& given) override;
  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& given) override;
  std::optional<std::size_t> reserved_bytes() const override { return ledger_.reserved_bytes; }
  void trim() override;

  PoolUsage usage() const override;
  void set_limit(std::optional<std::size_t> bytes) override;
  std::optional<std::size_t> limit() const override;
  void set_out_of_memory_callback(std::function<bool(std::size_t)> callback) override;
  std::shared_ptr<Pool> for_graphs() override;

  /// The quick halves of `allocate` and `deallocate` in a GPU's pool, which wait for no stream and
  /// call nothing of the user's. Null or false if the request needs the rest.
  std::byte* take_from_shelf(std::size_t bytes, const Stream& stream);
  bool put_on_shelf(std::byte* data, std::size_t bytes, const Stream& stream);

  /// Maps in few calls the pages that blocks of these sizes will lack, if they fit. The caller is
  /// about to allocate them on `stream`, in a GPU's pool, as a part of `whole` bytes.
  void map_ahead(std::span<const std::size_t> sizes, std::size_t whole, const Stream& given);

  /// For fork handlers.
  std::mutex& mutex() const { return mutex_; }

 private:
  friend class GraphPool;

  struct Arena {
    explicit Arena(std::unique_ptr<Pages> pages) : pages(std::move(pages)) {}

    const std::unique_ptr<Pages> pages;
    FreeRanges idle;
    Shelves shelves{idle};
    /// The requests that have gone without a search for touching ranges.
    std::size_t unsearched = 0;
  };

  /// Smaller blocks have an arena of their own, or each might hold a page between large ones.
  static constexpr std::size_t max_small_bytes = std::size_t{1} << 20;

  /// A block that can't go straight onto a shelf when it is freed.
  struct Special {
    detail::Fences graphs{};
    /// For one with addresses of its own: the part that is mapped, and the part to grow into.
    Range mapped{};
    Range room{};
    std::shared_ptr<GraphMemory> graph_memory{};
  };

  /// Returns 0 on success, or else the bytes to give back before another try.
  using Attempt = std::function<std::size_t(Lock&)>;

  PagePool(Device device, const PoolOptions& options, const PageSource& source,
           std::size_t max_unused_bytes);
  static void destroy(PagePool* pool) noexcept;

  std::size_t rounded(std::size_t bytes) const {
    return (std::max<std::size_t>(detail::checked_bytes(bytes), 1) + alignment_ - 1) &
           (0 - alignment_);
  }
  Arena& arena_for(std::size_t size) { return size > max_small_bytes ? large() : arenas_[0]; }
  Arena& large() { return arenas_[1]; }
  const Stream& order_on(const Stream& given) const;
  /// Whether the stream can have a shelf.
  bool takes_work(const detail::StreamState& stream) const;
  void check_stream(const Stream& stream) const;

  std::byte* refill(std::size_t size, const Stream& stream);
  std::size_t place(std::size_t size, Shelf* shelf, std::byte*& data);
  std::size_t extend(Special& block, std::size_t size);
  bool grow_among_neighbours(Range block, std::size_t size, const Stream& stream);
  void retire(Range range, const Stream& stream);
  void make_idle(Range range, const Special& special);

  // These are in graph_pool.cpp.
  std::shared_ptr<GraphMemory> memory_of_capture(const Stream& stream);
  std::byte* allocate_for(const std::shared_ptr<GraphMemory>& memory, std::size_t bytes,
                          const Stream& given);
  FreeRanges& freed_by(GraphMemory& memory, const Stream& stream, std::size_t size);
  /// If no capture could reuse the block, it sets the fences that the block must wait for instead.
  bool keep_for_graphs(GraphMemory& memory, Range range, const Stream& stream,
                       detail::Fences& fences);
  void reclaim_when_unused(const std::shared_ptr<GraphMemory>& memory);

  void reclaiming(std::size_t size, const Attempt& attempt);
  bool try_moving_pages(const Attempt& attempt, Lock& lock);
  void wait_for_streams();
  detail::Fences call_in_all() const;
  bool release(std::size_t goal, Lock& lock);
  bool trim_other_pools(std::size_t size);
  bool ask_callback(std::size_t size);
  [[noreturn]] void fail(std::size_t size) const;
  std::size_t idle_bytes() const { return arenas_[0].idle.bytes() + arenas_[1].idle.bytes(); }
  void release_segments_beyond_cap(Lock& lock);
  void release_host_pages_beyond_caps(Lock& lock);

  std::atomic<std::uint32_t>& special_count(const std::byte* data);
  Special& make_special(std::byte* data);

  const Device device_;
  const std::size_t alignment_;
  const std::size_t max_cached_bytes_;
  const std::size_t max_unused_bytes_;
  const Stream legacy_;  // None on the host.
  Ledger ledger_;
  /// By a hash of the address, so that most frees know without the lock that they are plain.
  std::array<std::atomic<std::uint32_t>, 1024> special_counts_{};

  mutable std::mutex mutex_;
  mutable std::array<Arena, 2> arenas_;
  detail::SureMap<std::byte*, Special> specials_;
  std::map<GraphToken, std::shared_ptr<GraphMemory>, std::owner_less<>> captures_;
  std::function<bool(std::size_t)> callback_;
};

}  // namespace tonnage::memory
