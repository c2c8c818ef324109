#pragma once

#include <memory>
#include <memory_resource>
#include <tonnage/allocator.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

/// Lets `std::pmr` containers use a host or pinned allocator. It throws `std::bad_alloc`.
/// Keep a container alive until the work queued on its memory is done.
class TONNAGE_API MemoryResource final : public std::pmr::memory_resource {
 public:
  /// Throws ValueError for null, and for a GPU's allocator, whose memory containers can't touch.
  explicit MemoryResource(std::shared_ptr<Allocator> allocator);

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override;
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override;

  std::shared_ptr<Allocator> allocator_;
};

}  // namespace tonnage
