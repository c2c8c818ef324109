#include "core/backend.hpp"

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <tonnage/error.hpp>

#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"

namespace tonnage::cuda {
namespace {

using detail::EventRef;
using detail::StreamRef;

cudaStream_t handle(StreamRef stream) { return static_cast<cudaStream_t>(stream.handle); }
cudaEvent_t handle(EventRef event) { return static_cast<cudaEvent_t>(event.handle); }

/// Calls `function` with the GPU current. Returns false if it gives `tolerated`, and throws for
/// any other failure.
template <class Function>
bool call(int device, const char* name, const Function& function,
          cudaError_t tolerated = cudaSuccess) {
  const OnDevice scope(device);
  const cudaError_t status = function();
  if (status != cudaSuccess && status != cudaErrorNotReady) {
    static_cast<void>(cudaGetLastError());  // Or the program's own next check would find it.
  }
  if (status != tolerated) {
    check(status, name, device);
  }
  return status == cudaSuccess;
}

class CudaBackend final : public detail::Backend {
 public:
  int device_count() override { return driver().device_count; }

  int current_device() override {
    int device = 0;
    check(cudaGetDevice(&device), "cudaGetDevice", device);
    return device;
  }

  detail::GpuInfo info(int device) override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties", device);
    return {properties.name, fmt::format("sm_{}{}", properties.major, properties.minor),
            properties.totalGlobalMem};
  }

  std::size_t free_bytes(int device) override {
    std::size_t free = 0;
    std::size_t total = 0;
    call(device, "cudaMemGetInfo", [&] { return cudaMemGetInfo(&free, &total); });
    return free;
  }

  void* allocate(std::size_t bytes, StreamRef stream) override {
    cudaMemPool_t memory = pool(stream.device);
    void* data = nullptr;
    const auto allocate = [&] {
      return cudaMallocFromPoolAsync(&data, bytes, memory, handle(stream));
    };
    return call(stream.device, "cudaMallocFromPoolAsync", allocate, cudaErrorMemoryAllocation)
               ? data
               : nullptr;
  }

  void deallocate(void* data, StreamRef stream) override {
    call(stream.device, "cudaFreeAsync", [&] { return cudaFreeAsync(data, handle(stream)); });
  }

  bool pin(void* data, std::size_t bytes, int device) override {
    const auto pin = [&] {
      return cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    };
    if (!call(device, "cudaHostRegister", pin, cudaErrorMemoryAllocation)) {
      return false;
    }
    void* on_gpu = nullptr;
    const OnDevice scope(device);
    if (cudaHostGetDevicePointer(&on_gpu, data, 0) != cudaSuccess || on_gpu != data) {
      unpin(data, device);
      throw DeviceError(
          fmt::format("cuda:{}: can't reach pinned memory at its host address", device));
    }
    return true;
  }

  void unpin(void* data, int device) override {
    call(device, "cudaHostUnregister", [&] { return cudaHostUnregister(data); });
  }

  void load_kernels(int device) override {
    std::atomic<bool>& loaded = kernels_loaded_.at(static_cast<std::size_t>(device));
    if (!loaded) {
      call(device, "loading the convert kernels", load_convert_kernels);
      call(device, "loading the fill kernel", load_fill_kernel);
      loaded = true;
    }
  }

  StreamRef create_stream(int device) override {
    cudaStream_t stream = nullptr;
    call(device, "cudaStreamCreate",
         [&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
    return {device, stream};
  }

  void destroy(StreamRef stream) override {
    call(stream.device, "cudaStreamDestroy", [&] { return cudaStreamDestroy(handle(stream)); });
  }

  bool idle(StreamRef stream) override {
    return call(
        stream.device, "cudaStreamQuery", [&] { return cudaStreamQuery(handle(stream)); },
        cudaErrorNotReady);
  }

  void synchronize(StreamRef stream) override {
    call(stream.device, "cudaStreamSynchronize",
         [&] { return cudaStreamSynchronize(handle(stream)); });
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
    call(stream.device, "cudaEventRecord",
         [&] { return cudaEventRecord(handle(event), handle(stream)); });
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

  void copy(const Span& dst, const Span& src, StreamRef stream) override {
    void* const to = dst.writable_data();
    const bool up = dst.device().is_cuda();
    const bool down = src.device().is_cuda();
    if (up && down && dst.device() != src.device()) {
      call(stream.device, "cudaMemcpyPeerAsync", [&] {
        return cudaMemcpyPeerAsync(to, dst.device().index(), src.data(), src.device().index(),
                                   dst.nbytes(), handle(stream));
      });
      return;
    }
    const cudaMemcpyKind across = up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    call(stream.device, "cudaMemcpyAsync", [&] {
      return cudaMemcpyAsync(to, src.data(), dst.nbytes(),
                             up && down ? cudaMemcpyDeviceToDevice : across, handle(stream));
    });
  }

  void convert(const Span& dst, const Span& src, StreamRef stream) override {
    call(stream.device, "the convert kernel",
         [&] { return launch_convert(dst, src, handle(stream)); });
  }

  void fill(const Span& dst, const Scalar& value, StreamRef stream) override {
    call(stream.device, "the fill kernel", [&] { return launch_fill(dst, value, handle(stream)); });
  }

 private:
  /// A pool of our own, which keeps freed memory. The device's default one is the program's.
  cudaMemPool_t pool(int device) {
    const std::lock_guard lock(mutex_);
    cudaMemPool_t& pool = pools_[device];
    if (pool == nullptr) {
      cudaMemPoolProps properties{};
      properties.allocType = cudaMemAllocationTypePinned;
      properties.location = {cudaMemLocationTypeDevice, device};
      call(device, "cudaMemPoolCreate", [&] { return cudaMemPoolCreate(&pool, &properties); });
      std::uint64_t keep = UINT64_MAX;
      call(device, "cudaMemPoolSetAttribute",
           [&] { return cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep); });
    }
    return pool;
  }

  std::vector<std::atomic<bool>> kernels_loaded_ =
      std::vector<std::atomic<bool>>(driver().contexts.size());
  std::mutex mutex_;
  std::map<int, cudaMemPool_t> pools_;
};

}  // namespace
}  // namespace tonnage::cuda

tonnage::detail::Backend& tonnage::detail::backend() {
  cuda::driver();
  static auto* const instance = new cuda::CudaBackend;  // Outlives global storages.
  return *instance;
}
