// The CUDA driver: finding it, checking its answers, and entering a GPU's context.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <tonnage/interop/cleanup.hpp>
#include <vector>

namespace tonnage::cuda {

/// Throws a DeviceError that names the GPU and the call, unless `status` is success.
void check(cudaError_t status, const char* call, int device);
void check(CUresult status, const char* call, int device);

/// The driver's functions are looked up at run time, so that one binary also runs without it.
struct Driver {
  /// Throws a DeviceError that says why, if there is no usable GPU.
  Driver();

  int device_count = 0;
  std::vector<std::atomic<CUcontext>> contexts;  // Primary ones, retained on first use.

  decltype(&cuGetErrorString) get_error_string = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context = nullptr;
  decltype(&cuCtxGetCurrent) get_context = nullptr;
  decltype(&cuCtxSetCurrent) set_context = nullptr;
  decltype(&cuDeviceGetAttribute) get_attribute = nullptr;
  decltype(&cuPointerGetAttributes) get_pointer_attributes = nullptr;
  decltype(&cuStreamIsCapturing) is_capturing = nullptr;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode = nullptr;
  decltype(&cuMemGetAllocationGranularity) get_granularity = nullptr;
  decltype(&cuMemAddressReserve) reserve = nullptr;
  decltype(&cuMemAddressFree) unreserve = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemExportToShareableHandle) export_handle = nullptr;
  decltype(&cuMemImportFromShareableHandle) import_handle = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;
};

/// Never destroyed. Throws DeviceError without a usable GPU, and in a child forked after first use.
Driver& driver();

/// Whether the GPU's primary context is the calling thread's. False until the library has used it.
bool is_current(int device);

/// Makes a GPU current for the calls in its scope. Restoring with `cudaSetDevice` instead would
/// create a context on GPU 0 from every thread that had none.
///
/// It also relaxes the thread's capture mode, or a query of any stream or event would ruin every
/// capture in the process. The library itself keeps away from the streams that are being captured.
class OnDevice : detail::Immovable {
 public:
  explicit OnDevice(int device);
  ~OnDevice();

 private:
  Driver& driver_ = driver();
  CUcontext previous_ = nullptr;
  bool switched_ = false;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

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

}  // namespace tonnage::cuda
