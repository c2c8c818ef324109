// What a language binding needs in order to exchange memory with other libraries.
#pragma once

#include <memory>
#include <optional>
#include <tonnage/storage.hpp>

namespace tonnage::detail {

/// `pinned` if the range lies within one pinned block, or else `cpu`. It doesn't start CUDA: until
/// the library has used a GPU, all is `cpu`.
TONNAGE_API Device host_device_of(const void* data, std::size_t bytes);

/// A new storage, if the default pool has a block ready. It waits for no stream and runs no
/// deleter, so that a binding can keep its lock.
TONNAGE_API std::optional<Storage> allocate_at_once(std::size_t size, DType dtype, Device device,
                                                    const Stream& stream);

/// A storage over memory that `owner` keeps alive. The memory is ready for work on `stream`, or
/// without one on the legacy stream, and the first work on any other stream follows that.
TONNAGE_API Storage hold(const Span& memory, std::shared_ptr<const void> owner,
                         const Stream& stream);

/// Keeps `owner` until the work queued on `stream` so far, or the graph that it joined, is gone.
TONNAGE_API void keep_until_done(std::shared_ptr<const void> owner, const Stream& stream);

/// Runs the releases whose work has ended. The second stops early, so it costs little.
TONNAGE_API void release_finished();
TONNAGE_API void release_some_finished();

/// Readies the storage for a call on its span with `stream`, or for one without.
TONNAGE_API void order(const Storage& storage, const Stream& stream);

/// Throws StateError if it lies in a region that sleeps.
TONNAGE_API void refuse_if_asleep(const Storage& storage);

/// Makes `consumer` wait for all the storage's work, and remembers it. Without one, the caller
/// waits.
TONNAGE_API void hand_over(const Storage& storage, const Stream& consumer);

/// From now on, nothing moves the elements.
TONNAGE_API void fix_address(const Storage& storage);

}  // namespace tonnage::detail
