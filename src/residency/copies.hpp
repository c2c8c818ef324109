// Holds the copies of the weights on the device, and fills them ahead of need.
//
// A copy is allocated on the stream that computes, so the pool gives its memory only to later work
// on that stream. Each fetch first waits for the work that the stream had queued at the allocation,
// which includes all that used the memory before. However far the host runs ahead of the GPU, the
// copies therefore take no more memory than the schedule counts. Where several streams compute, the
// one that needs a copy's room first waits, on the GPU, for the others that have used the copy.
#pragma once

#include <optional>
#include <tonnage/pool.hpp>

#include "residency/checksums.hpp"
#include "residency/homes.hpp"
#include "residency/lanes.hpp"
#include "residency/schedule.hpp"

namespace tonnage::residency {

/// One thread at a time may use it, apart from `wait_for`.
class Copies final : public Schedule::Memory {
 public:
  /// The homes and the watches must outlive the copies.
  Copies(std::span<const Home> homes, std::shared_ptr<Pool> pool, Watches& watches);
  /// Waits for the fetches, which read the homes.
  ~Copies() override;

  /// The stream that later fetches are for. It is empty if the device is the host.
  void follow(const Stream& stream) { stream_ = stream; }

  void fetch(std::size_t weight) override;
  void drop(std::size_t weight) override;
  bool is_in_use(std::size_t weight) const override;

  /// The fetch that a thread still has to do for a weight, or null.
  Lanes::Ticket pending(std::size_t weight) const {
    return copies_[weight] ? copies_[weight]->staged : nullptr;
  }
  void wait_for(const Lanes::Ticket& fetch) { lanes_.finish(fetch); }
  /// A view of the stored form, ready for `stream`. A pending fetch must have been waited for.
  Storage take(std::size_t weight, const Stream& stream);

  void watch(std::size_t weight, const Stream& stream);
  std::size_t fetched_bytes() const { return fetched_bytes_; }

 private:
  struct Copy {
    Storage memory;
    /// The stream that it was allocated on.
    Stream stream;
    Lanes::Ticket staged{};
    /// The end of a queued fetch.
    Event arrived{};
    /// The streams that have waited for its fetch. The last one used it last.
    std::vector<Stream> readers{};
    bool is_watched = false;
  };

  std::span<const Home> homes_;
  std::shared_ptr<Pool> pool_;
  Stream stream_;
  Stream uploads_;
  Lanes lanes_;
  std::vector<std::optional<Copy>> copies_;
  Watches& watches_;
  std::size_t fetched_bytes_ = 0;
};

}  // namespace tonnage::residency
