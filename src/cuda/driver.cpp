#include "cuda/driver.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <tonnage/error.hpp>

#include "core/fork.hpp"

namespace tonnage::cuda {
namespace {

std::atomic<bool> forked = false;

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    throw DeviceError(fmt::format("cuda: the NVIDIA driver lacks {}; install a newer one", name));
  }
}

[[noreturn]] void fail(bool out_of_memory, const char* reason, const char* call, int device) {
  const std::string message = fmt::format("cuda:{}: {} failed: {}", device, call, reason);
  if (out_of_memory) {
    throw OutOfMemoryError(message);
  }
  throw DeviceError(message);
}

}  // namespace

void check(cudaError_t status, const char* call, int device) {
  if (status != cudaSuccess) {
    fail(status == cudaErrorMemoryAllocation, cudaGetErrorString(status), call, device);
  }
}

void check(CUresult status, const char* call, int device) {
  if (status != CUDA_SUCCESS) {
    const char* reason = nullptr;
    const bool known = driver().get_error_string(status, &reason) == CUDA_SUCCESS;
    fail(status == CUDA_ERROR_OUT_OF_MEMORY, known ? reason : "unknown error", call, device);
  }
}

Driver::Driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw DeviceError("cuda: no usable GPU: the NVIDIA driver (libcuda.so.1) is not installed");
  }
  if (const cudaError_t status = cudaGetDeviceCount(&device_count); status != cudaSuccess) {
    // Our own fork handler isn't there if only another library had used CUDA in the parent.
    const char* const hint = status == cudaErrorInitializationError
                                 ? "; if this is a child made by fork after the parent used CUDA, "
                                   "start it with spawn or exec"
                                 : "";
    throw DeviceError(fmt::format("cuda: no usable GPU: {}{}", cudaGetErrorString(status), hint));
  }
  contexts = std::vector<std::atomic<CUcontext>>(static_cast<std::size_t>(device_count));
  look_up(library, "cuGetErrorString", get_error_string);
  look_up(library, "cuDevicePrimaryCtxRetain", retain_primary_context);
  look_up(library, "cuCtxGetCurrent", get_context);
  look_up(library, "cuCtxSetCurrent", set_context);
  look_up(library, "cuDeviceGetAttribute", get_attribute);
  look_up(library, "cuPointerGetAttributes", get_pointer_attributes);
  look_up(library, "cuStreamIsCapturing", is_capturing);
  look_up(library, "cuThreadExchangeStreamCaptureMode", exchange_capture_mode);
  look_up(library, "cuMemGetAllocationGranularity", get_granularity);
  look_up(library, "cuMemAddressReserve", reserve);
  look_up(library, "cuMemAddressFree", unreserve);
  look_up(library, "cuMemCreate", create);
  look_up(library, "cuMemRelease", release);
  look_up(library, "cuMemExportToShareableHandle", export_handle);
  look_up(library, "cuMemImportFromShareableHandle", import_handle);
  look_up(library, "cuMemMap", map);
  look_up(library, "cuMemUnmap", unmap);
  look_up(library, "cuMemSetAccess", set_access);
  static const detail::ForkHandlers handlers(nullptr, nullptr, [] { forked = true; });
}

Driver& driver() {
  if (forked) {
    throw DeviceError(
        "cuda: the GPU can't be used in a child made by fork after the parent used it; start the "
        "child with spawn or exec");
  }
  static auto* const instance = new Driver;
  return *instance;
}

bool is_current(int device) {
  CUcontext current = nullptr;
  check(driver().get_context(&current), "cuCtxGetCurrent", device);
  return current != nullptr && current == driver().contexts.at(static_cast<std::size_t>(device));
}

OnDevice::OnDevice(int device) {
  std::atomic<CUcontext>& primary = driver_.contexts.at(static_cast<std::size_t>(device));
  CUcontext context = primary;
  if (context == nullptr) {
    check(driver_.retain_primary_context(&context, device), "cuDevicePrimaryCtxRetain", device);
    primary = context;
  }
  check(driver_.get_context(&previous_), "cuCtxGetCurrent", device);
  if (previous_ != context) {
    check(driver_.set_context(context), "cuCtxSetCurrent", device);
    switched_ = true;
  }
  if (const CUresult status = driver_.exchange_capture_mode(&mode_); status != CUDA_SUCCESS) {
    static_cast<void>(driver_.set_context(previous_));
    check(status, "cuThreadExchangeStreamCaptureMode", device);
  }
}

// These calls fail only once the driver has shut down.
OnDevice::~OnDevice() {
  static_cast<void>(driver_.exchange_capture_mode(&mode_));
  if (switched_) {
    static_cast<void>(driver_.set_context(previous_));
  }
}

}  // namespace tonnage::cuda
