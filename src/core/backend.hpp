// All that the library asks of a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <tonnage/device.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/lent_stream.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <tonnage/stream.hpp>

#include "core/move.hpp"

namespace tonnage::detail {

struct Decoding;
struct Lookup;

namespace lossless {
struct Source;
struct Expansion;
}  // namespace lossless

struct StreamRef {
  int device;
  void* handle;
};

struct EventRef {
  int device;
  void* handle;
};

/// The most bytes on either side of a move that shares a launch with others.
inline constexpr std::size_t max_listed_bytes = std::size_t{4} << 20;

/// A range of bytes, and its CRC-32 as zip has it.
struct CrcTile {
  const std::byte* data = nullptr;
  std::uint32_t size = 0;
  std::uint32_t crc = 0;
};

/// cudaMalloc, cudaMallocAsync and cudaMallocManaged.
enum class Heap { plain, ordered, managed };

/// Whose kernel gets the next multiprocessor that has room.
enum class Priority { normal, high };

/// Calls are safe from any thread, leave its current device alone, and throw DeviceError.
class Backend : Immovable {
 public:
  virtual ~Backend() = default;

  /// At least 1.
  virtual int device_count() = 0;
  virtual int current_device() = 0;
  virtual GpuInfo info(int device) = 0;
  virtual std::size_t free_bytes(int device) = 0;
  /// `cpu` for any address that the driver doesn't know, and for host memory that doesn't lie
  /// within one pinned block. Makes no context.
  virtual Device locate(const void* data, std::size_t bytes) = 0;

  /// Memory for work on `stream`, aligned to 256 bytes. Null if the device is full.
  virtual void* allocate(Heap heap, std::size_t bytes, StreamRef stream) = 0;
  /// `Heap::ordered` frees after the work queued on `stream`. The others wait for the whole GPU.
  virtual void deallocate(Heap heap, void* data, StreamRef stream) = 0;

  // Addresses and sizes here are multiples of `page_bytes`. None of these calls waits for work.

  virtual bool maps_pages(int device) = 0;
  /// Addresses with no memory behind them. Null if there are too few.
  virtual void* reserve(std::size_t bytes, int device) = 0;
  /// Takes a whole reservation, with nothing mapped in it.
  virtual void unreserve(void* data, std::size_t bytes, int device) = 0;
  /// False if the device is full.
  virtual bool map(void* data, std::size_t bytes, int device) = 0;
  /// As `map`, and returns a file descriptor that stands for the pages, or -1 if the device is
  /// full. The caller closes it.
  virtual int map_shareable(void* data, std::size_t bytes, int device) = 0;
  /// Maps all the pages of such a descriptor, which may be another process's.
  virtual bool map_shared(void* data, std::size_t bytes, int descriptor, int device) = 0;
  /// Takes exactly what one of those calls was given, which no queued work may still use.
  virtual void unmap(void* data, std::size_t bytes, int device) = 0;

  /// Lets `peer` reach all of `device`'s memory from now on, if the hardware can.
  virtual void open_to_peer(int device, int peer) = 0;

  /// Lets every GPU reach host pages at their own address. False if the system refuses.
  /// `device` is one that the caller uses anyway, so that no other gets a context.
  virtual bool pin(void* data, std::size_t bytes, int device) = 0;
  /// The same for a read-only mapping of a file, and for one GPU. False if the driver or the file
  /// system refuses, or if the file has been cut. All other threads' calls to CUDA wait meanwhile.
  virtual bool pin_read_only(void* data, std::size_t bytes, int device) = 0;
  /// Waits for the whole GPU, and so do all other threads' calls to CUDA meanwhile.
  virtual void unpin(void* data, int device) = 0;

  /// Whether no kernel is running on the GPU. It takes a millisecond at most to find out.
  virtual bool is_unused(int device) = 0;

  /// Loads the kernels, once for each GPU. CUDA would load each at its first launch, and that
  /// waits for the GPU's earlier work.
  virtual void load_kernels(int device) = 0;

  /// The stream doesn't synchronise with the legacy one. Its work outlives its destruction.
  virtual StreamRef create_stream(int device, Priority priority) = 0;
  virtual void destroy(StreamRef stream) = 0;
  virtual bool idle(StreamRef stream) = 0;
  virtual void synchronize(StreamRef stream) = 0;
  /// Waits for every stream of the GPU and of those that it is open to, other libraries' too.
  virtual void synchronize_all(int device) = 0;
  /// Also true of the legacy stream while one that it synchronises with is being captured.
  virtual bool capturing(StreamRef stream) = 0;
  /// Expires once the graph that `stream` is being captured into can no longer run.
  virtual std::weak_ptr<const void> graph_token(StreamRef stream) = 0;

  virtual EventRef create_event(int device) = 0;
  virtual void destroy(EventRef event) = 0;
  virtual void record(EventRef event, StreamRef stream) = 0;
  virtual void wait(StreamRef stream, EventRef event) = 0;
  virtual bool done(EventRef event) = 0;
  virtual void synchronize(EventRef event) = 0;

  // Queued work. Sides don't overlap.

  /// Copies the bytes of a plain move. One side is on the stream's GPU, and the other is anywhere.
  /// Two GPUs get peer access if they can have it, and the driver goes through the host if not.
  virtual void copy(const Move& move, StreamRef stream) = 0;
  /// Launches a kernel. Each side, with its indices, is pinned or on the stream's GPU.
  virtual void run(const Move& move, StreamRef stream) = 0;
  /// The same in few launches, for moves that are flat and within `max_listed_bytes`.
  virtual void run_list(std::span<const Move> moves, StreamRef stream) = 0;
  /// Launches a kernel. The planes and the destination are on the stream's GPU, and the destination
  /// has a dtype that `gpu_decodes_to`.
  virtual void decode(const Decoding& decoding, StreamRef stream) = 0;
  /// The same for some rows of a whole weight, which go to the destination one after another. The
  /// indices are on the stream's GPU, and in range.
  virtual void look_up(const Decoding& weight, const Lookup& rows, StreamRef stream) = 0;
  /// Launches kernels that fill in the source's headers, and set `*escape_words`, which is pinned,
  /// to the length of all blocks' escapes. The source is on the stream's GPU, and not empty.
  virtual void measure_lossless(const lossless::Source& source, std::uint64_t* escape_words,
                                StreamRef stream) = 0;
  /// Launches a kernel that encodes a measured source to `dst`, which is aligned to 16 bytes, and
  /// pinned or on the stream's GPU.
  virtual void encode_lossless(const lossless::Source& source, std::span<std::uint8_t> dst,
                               StreamRef stream) = 0;
  /// Launches a kernel. All memory is on the stream's GPU, and there is a number to write.
  virtual void decode_lossless(const lossless::Expansion& expansion, StreamRef stream) = 0;
  /// Launches a kernel. `value` has the dtype of `dst`, which is pinned or on the stream's GPU.
  virtual void fill(const Span& dst, const Scalar& value, StreamRef stream) = 0;
  /// Launches a kernel that sets each tile's `crc`. The list is pinned and not empty, and the bytes
  /// are on the stream's GPU.
  virtual void compute_crcs(std::span<CrcTile> tiles, StreamRef stream) = 0;
};

/// The process's backend. Throws a DeviceError that says why, if no GPU can be used.
///
/// The linker chooses the definition: src/cuda has one with CUDA and one without, and the tests
/// have a simulated device.
Backend& backend();

/// As `resolve`. But in a forked child, which can't use the GPU, the pinned memory that it
/// inherited is plain host memory.
Device usable_as(Device device);

/// Whether `resolve` has been given a device that needs CUDA.
bool has_used_a_gpu();

}  // namespace tonnage::detail
