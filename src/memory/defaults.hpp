#pragma once

#include <tonnage/pool.hpp>

namespace tonnage::memory {

/// As `default_allocator`. The default pools live for ever, so a handle to one counts nothing,
/// and threads don't contend to copy it.
std::shared_ptr<Allocator> borrow_default_allocator(Device device);

/// For the library's own buffers: the default allocator, whatever the thread has entered.
std::shared_ptr<Allocator> scratch_allocator(Device device);

/// Until it is left, the allocator is its device's default in the calling thread. Entries nest.
void enter_allocator(std::shared_ptr<Allocator> allocator);
/// False if the thread hasn't entered it.
bool leave_allocator(const Allocator& allocator) noexcept;
/// Null if the thread has entered none for the device, which has its index.
std::shared_ptr<Allocator> entered_allocator(Device device);

/// Makes a GPU's pool known to `trim_pools`, for as long as it lives.
void list_pool(const std::shared_ptr<Pool>& pool);

/// The bytes in the default pinned pool's blocks. It starts no GPU to find out.
std::size_t live_pinned_bytes();

}  // namespace tonnage::memory
