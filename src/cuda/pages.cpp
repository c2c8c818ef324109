#include <fmt/format.h>

#include <map>
#include <mutex>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "cuda/driver.hpp"
#include "cuda/driver_backend.hpp"
#include "os/descriptor.hpp"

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

CUmemAccessDesc access_for(int device) {
  return {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

/// One GPU's mappings, and who may reach them.
struct Mappings {
  std::mutex mutex;
  std::map<void*, std::size_t> ranges;
  std::map<int, bool> peers;  // False for one that the hardware keeps out.
};

Mappings& mappings(int device) {
  static auto* const all = new std::vector<Mappings>(driver().contexts.size());
  return all->at(static_cast<std::size_t>(device));
}

CUresult grant_access(void* data, std::size_t bytes, int device) {
  Mappings& known = mappings(device);
  const std::lock_guard lock(known.mutex);
  std::vector access{access_for(device)};
  for (const auto& [peer, admitted] : known.peers) {
    if (admitted) {
      access.push_back(access_for(peer));
    }
  }
  known.ranges[data] = bytes;
  return driver().set_access(address(data), bytes, access.data(), access.size());
}

/// Releases the handle, as the mapping holds the memory from here on.
bool map_handle(void* data, std::size_t bytes, CUmemGenericAllocationHandle handle, int device) {
  const CUresult mapped = driver().map(address(data), bytes, 0, handle, 0);
  CUresult status = driver().release(handle);
  if (!fits(mapped, "cuMemMap", device)) {
    return false;
  }
  const char* last_call = "cuMemRelease";
  if (status == CUDA_SUCCESS) {
    status = grant_access(data, bytes, device);
    last_call = "cuMemSetAccess";
  }
  if (status != CUDA_SUCCESS) {
    detail::backend().unmap(data, bytes, device);
  }
  return fits(status, last_call, device);
}

}  // namespace

bool DriverBackend::maps_pages(int device) {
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

void* DriverBackend::reserve(std::size_t bytes, int device) {
  const OnDevice scope(device);
  CUdeviceptr data = 0;
  const CUresult status = driver().reserve(&data, bytes, detail::page_bytes, 0, 0);
  // A size beyond the address space counts as an invalid value.
  const bool reserved =
      status != CUDA_ERROR_INVALID_VALUE && fits(status, "cuMemAddressReserve", device);
  return reserved ? reinterpret_cast<void*>(data) : nullptr;  // NOLINT(*-int-to-ptr)
}

void DriverBackend::unreserve(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  check(driver().unreserve(address(data), bytes), "cuMemAddressFree", device);
}

bool DriverBackend::map(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  const CUmemAllocationProp wanted = properties(device);
  CUmemGenericAllocationHandle handle = 0;
  return fits(driver().create(&handle, bytes, &wanted, 0), "cuMemCreate", device) &&
         map_handle(data, bytes, handle, device);
}

int DriverBackend::map_shareable(void* data, std::size_t bytes, int device) {
  if (!has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device)) {
    throw DeviceError(fmt::format("cuda:{}: this GPU can't share memory among processes", device));
  }
  const OnDevice scope(device);
  CUmemAllocationProp wanted = properties(device);
  wanted.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  CUmemGenericAllocationHandle handle = 0;
  if (!fits(driver().create(&handle, bytes, &wanted, 0), "cuMemCreate", device)) {
    return -1;
  }
  int number = -1;
  const CUresult status = driver().export_handle(&number, handle, wanted.requestedHandleTypes, 0);
  os::Descriptor descriptor(number);
  if (status != CUDA_SUCCESS || fcntl(number, F_SETFD, FD_CLOEXEC) != 0) {
    const int error = errno;
    static_cast<void>(driver().release(handle));  // The first error is the one to report.
    check(status, "cuMemExportToShareableHandle", device);
    throw SystemError("can't keep a descriptor of shared memory", error);
  }
  return map_handle(data, bytes, handle, device) ? descriptor.release() : -1;
}

bool DriverBackend::map_shared(void* data, std::size_t bytes, int descriptor, int device) {
  const OnDevice scope(device);
  // NOLINTNEXTLINE(*-int-to-ptr)
  auto* const number = reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor));
  CUmemGenericAllocationHandle handle = 0;
  return fits(driver().import_handle(&handle, number, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
              "cuMemImportFromShareableHandle", device) &&
         map_handle(data, bytes, handle, device);
}

void DriverBackend::unmap(void* data, std::size_t bytes, int device) {
  const OnDevice scope(device);
  {
    const std::lock_guard lock(mappings(device).mutex);
    mappings(device).ranges.erase(data);
  }
  check(driver().unmap(address(data), bytes), "cuMemUnmap", device);
}

void DriverBackend::synchronize_all(int device) {
  std::unique_lock lock(mappings(device).mutex);
  const std::map<int, bool> peers = mappings(device).peers;
  lock.unlock();
  for (const auto& [peer, admitted] : peers) {
    call(peer, "cudaDeviceSynchronize", cudaDeviceSynchronize);
  }
  call(device, "cudaDeviceSynchronize", cudaDeviceSynchronize);
}

void DriverBackend::open_to_peer(int device, int peer) {
  Mappings& known = mappings(device);
  const std::lock_guard lock(known.mutex);
  if (known.peers.contains(peer)) {
    return;
  }
  int possible = 0;
  call(peer, "cudaDeviceCanAccessPeer",
       [&] { return cudaDeviceCanAccessPeer(&possible, peer, device); });
  const auto enable = [&] {
    const cudaError_t status = cudaDeviceEnablePeerAccess(device, 0);
    possible = status == cudaErrorTooManyPeers ? 0 : 1;
    return possible == 0 ? cudaErrorPeerAccessAlreadyEnabled : status;
  };
  if (possible != 0) {
    call(peer, "cudaDeviceEnablePeerAccess", enable, cudaErrorPeerAccessAlreadyEnabled);
  }
  if (possible != 0) {
    const OnDevice scope(device);
    const CUmemAccessDesc access = access_for(peer);
    for (const auto& [data, bytes] : known.ranges) {
      check(driver().set_access(address(data), bytes, &access, 1), "cuMemSetAccess", device);
    }
  }
  known.peers[peer] = possible != 0;
}

}  // namespace tonnage::cuda
