#include "cuda/pages.hpp"

#include "core/backend.hpp"
#include "core/sizes.hpp"
#include "cuda/driver.hpp"

namespace tonnage::cuda {
namespace {

using detail::address;

bool has(CUdevice_attribute attribute, int device) {
  int value = 0;
  check(driver().get_attribute(&value, attribute, device), "cuDeviceGetAttribute", device);
  return value != 0;
}

CUmemAllocationProp properties(int device) {
  CUmemAllocationProp result{};
  result.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  result.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  // As cudaMalloc's memory is, so that NCCL can hand it to a network card.
  result.allocFlags.gpuDirectRDMACapable =
      has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device) ? 1 : 0;
  return result;
}

/// False if the status is a lack of memory.
bool fits(CUresult status, const char* call, int device) {
  if (status != CUDA_ERROR_OUT_OF_MEMORY) {
    check(status, call, device);
  }
  return status == CUDA_SUCCESS;
}

}  // namespace

bool maps_pages(int device) {
  if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device)) {
    return false;
  }
  const OnDevice scope(device);
  const CUmemAllocationProp wanted = properties(device);
  std::size_t granularity = 0;
  check(driver().get_granularity(&granularity, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "cuMemGetAllocationGranularity", device);
  return detail::page_bytes % granularity == 0;
}

void* reserve(std::size_t bytes, int device) {
  const OnDevice scope(device);
  CUdeviceptr data = 0;
  const CUresult status = driver().reserve(&data, bytes, detail::page_bytes, 0, 0);
  // A size beyond the address space counts as an invalid value.
  const bool reserved =
      status != CUDA_ERROR_INVALID_VALUE && fits(status, "cuMemAddressReserve", device);
  return reserved ? reinterpret_cast<void*>(data) : nullptr;  // NOLINT(*-int-to-ptr)
}

void unreserve(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  check(driver().unreserve(address(data), bytes), "cuMemAddressFree", device);
}

bool map(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  const CUmemAllocationProp wanted = properties(device);
  CUmemGenericAllocationHandle handle = 0;
  if (!fits(driver().create(&handle, bytes, &wanted, 0), "cuMemCreate", device)) {
    return false;
  }
  // The mapping holds the memory from here on, so no handle has to be kept.
  const CUresult mapped = driver().map(address(data), bytes, 0, handle, 0);
  CUresult status = driver().release(handle);
  if (!fits(mapped, "cuMemMap", device)) {
    return false;
  }
  const char* last_call = "cuMemRelease";
  if (status == CUDA_SUCCESS) {
    const CUmemAccessDesc access{wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status = driver().set_access(address(data), bytes, &access, 1);
    last_call = "cuMemSetAccess";
  }
  if (status != CUDA_SUCCESS) {
    unmap(data, bytes, device);
  }
  return fits(status, last_call, device);
}

void unmap(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  check(driver().unmap(address(data), bytes), "cuMemUnmap", device);
}

}  // namespace tonnage::cuda
