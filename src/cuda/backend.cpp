#include "core/backend.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>
#include <cstring>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/scratch.hpp"
#include "cuda/driver.hpp"
#include "cuda/driver_backend.hpp"
#include "cuda/kernels.hpp"
#include "cuda/probe.hpp"
#include "encodings/lossless.hpp"

namespace tonnage::cuda {
namespace {

using detail::EventRef;
using detail::Heap;
using detail::StreamRef;

cudaStream_t handle(StreamRef stream) { return static_cast<cudaStream_t>(stream.handle); }
cudaEvent_t handle(EventRef event) { return static_cast<cudaEvent_t>(event.handle); }

/// With driver 580, a thread hangs as it exits if cudaFreeAsync is pending on its default stream.
/// The legacy stream is ordered with that one in both directions, and takes its place.
cudaStream_t for_ordered_heap(StreamRef stream) {
  return stream.handle == detail::per_thread_handle ? cudaStreamLegacy : handle(stream);
}

/// Calls a function whose last parameter is a stream.
template <class Function, class... Arguments>
void call_on(StreamRef stream, const char* name, Function function, const Arguments&... arguments) {
  call(stream.device, name, [&] { return function(arguments..., handle(stream)); });
}

class CudaBackend final : public DriverBackend {
 public:
  int device_count() override { return driver().device_count; }

  int current_device() override {
    int device = 0;
    if (device_count() == 1) {
      return device;
    }
    check(cudaGetDevice(&device), "cudaGetDevice", device);
    return device;
  }

  detail::GpuInfo info(int device) override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties", device);
    const auto uuid = std::bit_cast<std::array<std::uint8_t, 16>>(properties.uuid);
    return {properties.name, fmt::format("sm_{}{}", properties.major, properties.minor),
            properties.totalGlobalMem, fmt::format("{:02x}", fmt::join(uuid, ""))};
  }

  std::size_t free_bytes(int device) override {
    std::size_t free = 0;
    std::size_t total = 0;
    call(device, "cudaMemGetInfo", [&] { return cudaMemGetInfo(&free, &total); });
    return free;
  }

  Device locate(const void* data, std::size_t bytes) override {
    unsigned type = 0;
    int device = 0;
    unsigned managed = 0;
    CUdeviceptr start = 0;
    std::size_t size = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                          CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, 5> answers{&type, &device, &managed, &start, &size};
    check(driver().get_pointer_attributes(attributes.size(), attributes.data(), answers.data(),
                                          detail::address(data)),
          "cuPointerGetAttributes", device);
    if (type == CU_MEMORYTYPE_DEVICE || managed != 0) {
      return Device::cuda(device);
    }
    const bool is_within = bytes <= 1 || detail::address(data) + bytes <= start + size;
    return type == CU_MEMORYTYPE_HOST && is_within ? Device::pinned() : Device::cpu();
  }

  void* allocate(Heap heap, std::size_t bytes, StreamRef stream) override {
    void* data = nullptr;
    const auto allocate = [&] {
      if (heap == Heap::ordered) {
        return cudaMallocAsync(&data, bytes, for_ordered_heap(stream));
      }
      return heap == Heap::plain ? cudaMalloc(&data, bytes) : cudaMallocManaged(&data, bytes);
    };
    return call(stream.device, "cudaMalloc", allocate, cudaErrorMemoryAllocation) ? data : nullptr;
  }

  void deallocate(Heap heap, void* data, StreamRef stream) override {
    call(stream.device, "cudaFree", [&] {
      return heap == Heap::ordered ? cudaFreeAsync(data, for_ordered_heap(stream)) : cudaFree(data);
    });
  }

  bool pin(void* data, std::size_t bytes, int device) override {
    const auto pin = [&] {
      return cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    };
    if (!call(device, "cudaHostRegister", pin, cudaErrorMemoryAllocation)) {
      return false;
    }
    if (!keep_if_reachable(data, device)) {
      throw DeviceError(
          fmt::format("cuda:{}: can't reach pinned memory at its host address", device));
    }
    return true;
  }

  // Refusals come with many codes. A broken GPU fails the next call too, which reports it.
  bool pin_read_only(void* data, std::size_t bytes, int device) override {
    const OnDevice scope(device);
    if (cudaHostRegister(data, bytes, cudaHostRegisterReadOnly | cudaHostRegisterMapped) !=
        cudaSuccess) {
      static_cast<void>(cudaGetLastError());
      return false;
    }
    return keep_if_reachable(data, device);
  }

  bool is_unused(int device) override { return probe_is_unused(device); }

  void unpin(void* data, int device) override {
    call(device, "cudaHostUnregister", [&] { return cudaHostUnregister(data); });
  }

  void load_kernels(int device) override {
    std::atomic<bool>& loaded = kernels_loaded_.at(static_cast<std::size_t>(device));
    if (!loaded) {
      call(device, "loading the convert kernels", load_convert_kernels);
      call(device, "loading the CRC kernel", load_crc_kernel);
      call(device, "loading the decode kernels", load_decode_kernels);
      call(device, "loading the fill kernels", load_fill_kernels);
      call(device, "loading the lossless kernels", load_lossless_kernels);
      call(device, "loading the permute kernels", load_permute_kernels);
      call(device, "loading the probe kernel", load_probe_kernel);
      call(device, "loading the upload kernel", load_upload_kernel);
      loaded = true;
    }
  }

  StreamRef create_stream(int device, detail::Priority priority) override {
    const int level = priority == detail::Priority::high ? -100 : 0;  // CUDA clamps it.
    cudaStream_t stream = nullptr;
    call(device, "cudaStreamCreate",
         [&] { return cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, level); });
    return {device, stream};
  }

  void destroy(StreamRef stream) override {
    call_on(stream, "cudaStreamDestroy", cudaStreamDestroy);
  }

  bool idle(StreamRef stream) override {
    return call(
        stream.device, "cudaStreamQuery", [&] { return cudaStreamQuery(handle(stream)); },
        cudaErrorNotReady);
  }

  void synchronize(StreamRef stream) override {
    call_on(stream, "cudaStreamSynchronize", cudaStreamSynchronize);
  }

  EventRef create_event(int device) override {
    cudaEvent_t event = nullptr;
    call(device, "cudaEventCreate",
         [&] { return cudaEventCreateWithFlags(&event, cudaEventDisableTiming); });
    return {device, event};
  }

  void destroy(EventRef event) override {
    call(event.device, "cudaEventDestroy", [&] { return cudaEventDestroy(handle(event)); });
  }

  void record(EventRef event, StreamRef stream) override {
    call_on(stream, "cudaEventRecord", cudaEventRecord, handle(event));
  }

  void wait(StreamRef stream, EventRef event) override {
    call(stream.device, "cudaStreamWaitEvent",
         [&] { return cudaStreamWaitEvent(handle(stream), handle(event)); });
  }

  bool done(EventRef event) override {
    return call(
        event.device, "cudaEventQuery", [&] { return cudaEventQuery(handle(event)); },
        cudaErrorNotReady);
  }

  void synchronize(EventRef event) override {
    call(event.device, "cudaEventSynchronize", [&] { return cudaEventSynchronize(handle(event)); });
  }

  void copy(const detail::Move& move, StreamRef stream) override {
    const detail::Side& dst = move.dst;
    const detail::Side& src = move.src;
    void* const to = detail::pointer_to(dst.start);
    const void* const from = detail::pointer_to(src.start);
    const std::size_t bytes = move.dst_bytes();
    const bool up = dst.device.is_cuda();
    const bool down = src.device.is_cuda();
    if (up && down && dst.device != src.device) {
      open_to_peer(dst.device.index(), src.device.index());
      open_to_peer(src.device.index(), dst.device.index());
      call_on(stream, "cudaMemcpyPeerAsync", cudaMemcpyPeerAsync, to, dst.device.index(), from,
              src.device.index(), bytes);
      return;
    }
    const cudaMemcpyKind across = up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    const auto queue = [&] {
      return cudaMemcpyAsync(to, from, bytes, up && down ? cudaMemcpyDeviceToDevice : across,
                             handle(stream));
    };
    const detail::Side& other = up ? src : dst;
    if (other.device != Device::cpu()) {
      call(stream.device, "cudaMemcpyAsync", queue);
    } else if (!call(stream.device, "cudaMemcpyAsync", queue, cudaErrorInvalidValue)) {
      // CUDA refuses host memory that is only partly pinned. With pageable memory, it is done with
      // the buffer when it returns.
      const auto buffer = detail::scratch(bytes);
      if (up) {
        std::memcpy(buffer.get(), from, bytes);
      }
      call_on(stream, "cudaMemcpyAsync", cudaMemcpyAsync, up ? to : buffer.get(),
              up ? buffer.get() : from, bytes, across);
      if (!up) {
        std::memcpy(to, buffer.get(), bytes);
      }
    }
  }

  void run(const detail::Move& move, StreamRef stream) override {
    if (is_plain_upload({&move, 1})) {
      run_list({&move, 1}, stream);
      return;
    }
    const auto launch = move.is_flat() ? launch_convert : launch_permute;
    call_on(stream, "the convert kernel", launch, move);
  }

  void run_list(std::span<const detail::Move> moves, StreamRef stream) override {
    const auto launch = is_plain_upload(moves) ? launch_plain_upload : launch_list;
    call_on(stream, "the list kernel", launch, moves);
  }

  void decode(const detail::Decoding& decoding, StreamRef stream) override {
    call_on(stream, "the decode kernel", launch_decode, decoding);
  }

  void look_up(const detail::Decoding& weight, const detail::Lookup& rows,
               StreamRef stream) override {
    call_on(stream, "the decode kernel", launch_look_up, weight, rows);
  }

  void measure_lossless(const detail::lossless::Source& source, std::uint64_t* escape_words,
                        StreamRef stream) override {
    call_on(stream, "the lossless encoder", launch_measure_lossless, source, escape_words);
  }

  void encode_lossless(const detail::lossless::Source& source, std::span<std::uint8_t> dst,
                       StreamRef stream) override {
    call_on(stream, "the lossless encoder", launch_encode_lossless, source, dst.data());
  }

  void decode_lossless(const detail::lossless::Expansion& expansion, StreamRef stream) override {
    call_on(stream, "the lossless decoder", launch_decode_lossless, expansion);
  }

  void fill(const Span& dst, const Scalar& value, StreamRef stream) override {
    const auto launch = dst.is_contiguous() ? launch_fill : launch_pitched_fill;
    call_on(stream, "the fill kernel", launch, dst, value);
  }

  void compute_crcs(std::span<detail::CrcTile> tiles, StreamRef stream) override {
    call_on(stream, "the CRC kernel", launch_crc, tiles);
  }

 private:
  /// Unpins memory that the GPU can't reach at its host address.
  bool keep_if_reachable(void* data, int device) {
    void* on_gpu = nullptr;
    const OnDevice scope(device);
    const bool is_reachable =
        cudaHostGetDevicePointer(&on_gpu, data, 0) == cudaSuccess && on_gpu == data;
    if (!is_reachable) {
      unpin(data, device);
    }
    return is_reachable;
  }

  std::vector<std::atomic<bool>> kernels_loaded_ =
      std::vector<std::atomic<bool>>(driver().contexts.size());
};

}  // namespace
}  // namespace tonnage::cuda

tonnage::detail::Backend& tonnage::detail::backend() {
  cuda::driver();
  static auto* const instance = new cuda::CudaBackend;  // Outlives global storages.
  return *instance;
}
