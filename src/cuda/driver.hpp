// The CUDA driver: finding it, checking its answers, and entering a GPU's context.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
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
};

/// Never destroyed. Throws DeviceError without a usable GPU, and in a child forked after first use.
Driver& driver();

/// Makes a GPU current for the calls in its scope. Restoring with `cudaSetDevice` instead would
/// create a context on GPU 0 from every thread that had none.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  Driver& driver_ = driver();
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace tonnage::cuda
