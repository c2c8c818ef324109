// The pools as the allocator of a tenant: another library, which deals in raw pointers, GPUs'
// indices and streams' handles.
#pragma once

#include <cstddef>
#include <tonnage/pool.hpp>

namespace tonnage::detail {

/// Lets this GPU and the others that tenants use reach each other's mapped pages. A tenant's own
/// cudaDeviceEnablePeerAccess covers only cudaMalloc's memory.
TONNAGE_API void open_to_tenants_gpus(Device device);

/// Of all of a GPU's pools and regions.
TONNAGE_API std::size_t reserved_by_pools(Device device);
TONNAGE_API void trim_pools(Device device);

namespace tenant {

/// Libraries keep a workspace for each stream for good, and those must not sleep. So only this
/// stream's blocks go to the region that the thread has entered. Without one, none do.
TONNAGE_API void choose_stream_for_regions(int device, std::optional<void*> stream);

/// Whether the address lies in a region that is asleep, so that no kernel may touch it.
TONNAGE_API bool is_asleep(const void* data);

/// From `graphs`, which a default pool's `for_graphs` gave. If that is null, from the thread's
/// region or the default pool.
TONNAGE_API void* allocate(std::size_t bytes, int device, void* stream, Pool* graphs = nullptr);
/// For a tenant that caches blocks itself: freeing this one gives its memory back to the system.
TONNAGE_API void* allocate_segment(std::size_t bytes, int device, void* stream);
/// Takes again a block that `graphs` has given before. Throws StateError if it isn't free.
TONNAGE_API void allocate_at(void* data, std::size_t bytes, Pool& graphs);
/// Takes what the block was allocated with.
TONNAGE_API void free(void* data, std::size_t bytes, int device, void* stream);

/// The block will be reused only after that stream's work. `device` is the stream's.
TONNAGE_API void record_stream(void* data, int device, void* stream);

/// Queues a copy between two GPUs, on a stream of the source's, with or without peer access.
TONNAGE_API void copy_between(void* dst, int dst_device, const void* src, int src_device,
                              std::size_t bytes, void* stream);

/// Trims the pools. After this, no stream without blocks is remembered, so it may be destroyed.
TONNAGE_API void empty_cache();

}  // namespace tenant
}  // namespace tonnage::detail
