#pragma once

#include <memory>
#include <tonnage/export.hpp>
#include <tonnage/pool.hpp>
#include <utility>

namespace tonnage {

/// A GPU pool that can sleep: it gives its memory back for a while, and returns it at the same
/// addresses, so that pointers and captured graphs stay valid.
///
/// While it sleeps, allocating from it throws StateError, and so does each call that would read or
/// write its memory. Blocks may be freed. Your own kernels must not touch it.
class TONNAGE_API Region : public Pool, public std::enable_shared_from_this<Region> {
 public:
  /// Throws DeviceError for a GPU without virtual memory management.
  static std::shared_ptr<Region> create(Device device = Device::cuda());

  /// Waits for the calls and jobs that are using its memory and for all of the GPU's queued work,
  /// and releases its pages. With `keep`, their contents go to the host first. Without, they are
  /// arbitrary after `wake`. If it throws OutOfMemoryError, nothing has changed.
  virtual void sleep(bool keep = true) = 0;
  /// Gives the host's copy back too. If it throws OutOfMemoryError, nothing has changed.
  virtual void wake() = 0;
  virtual bool is_asleep() const = 0;

  /// Until the matching `leave`, it is its GPU's default allocator in the calling thread.
  void enter();
  /// Throws StateError unless the calling thread has entered it.
  void leave();

  /// Enters a region for as long as it lives.
  class TONNAGE_API Scope {
   public:
    explicit Scope(std::shared_ptr<Region> region) : region_(std::move(region)) {
      region_->enter();
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<Region> region_;
  };
};

}  // namespace tonnage
