// What PyTorch's allocators call. They run in any thread, with or without the GIL.
#include <algorithm>
#include <cstdio>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/tonnage.hpp>

#include "_hooks.hpp"
#include "interpreter.hpp"

namespace tonnage::python {
namespace {

namespace tenant = detail::tenant;

/// PyTorch may hold its own locks, so no Python object may be released within.
template <auto Function>
struct Hook;

template <class Result, class... Parameters, Result (*Function)(Parameters...)>
struct Hook<Function> {
  static Result call(Parameters... given) {
    const Postponing no_python_here;
    return Function(given...);
  }
};

Pool* pool_at(void* graphs) {
  return graphs != nullptr ? static_cast<std::shared_ptr<Pool>*>(graphs)->get() : nullptr;
}

void* allocate_or_explain(std::size_t bytes, int device, void* stream, void* graphs,
                          TorchHooks::Message& lack) {
  try {
    return tenant::allocate(bytes, device, stream, pool_at(graphs));
  } catch (const OutOfMemoryError& error) {
    static_cast<void>(std::snprintf(lack.data(), lack.size(), "%s", error.what()));
    return nullptr;
  }
}

void allocate_again(void* data, std::size_t bytes, void* graphs) {
  tenant::allocate_at(data, bytes, *pool_at(graphs));
}

void* new_graph_pool(int device) {
  return new std::shared_ptr<Pool>(default_pool(Device::cuda(device))->for_graphs());
}

std::size_t limit_of(int device) {
  return default_pool(Device::cuda(device))->limit().value_or(SIZE_MAX);
}

std::size_t available_on(int device) {
  const Device gpu = Device::cuda(device);
  const PoolUsage usage = default_pool(gpu)->usage();
  const std::size_t most =
      std::min(limit_of(device), usage.reserved_bytes + detail::free_bytes(gpu));
  return most - std::min(most, usage.live_bytes);
}

}  // namespace

extern "C" TONNAGE_API void tonnage_torch_free(void* data, std::size_t bytes, int device,
                                               void* stream) noexcept {
  if (data != nullptr) {
    detail::attempt([&] { Hook<tenant::free>::call(data, bytes, device, stream); });
  }
}

extern "C" TONNAGE_API void tonnage_torch_empty_cache() { Hook<tenant::empty_cache>::call(); }

extern "C" TONNAGE_API bool tonnage_torch_is_asleep(const void* data) noexcept {
  bool is_asleep = false;
  detail::attempt([&] { is_asleep = tenant::is_asleep(data); });
  return is_asleep;
}

extern "C" TONNAGE_API const TorchHooks* tonnage_torch_hooks() {
  static constexpr TorchHooks hooks{
      Hook<allocate_or_explain>::call,
      allocate_again,
      tonnage_torch_free,
      tenant::record_stream,
      tenant::copy_between,
      tonnage_torch_empty_cache,
      Hook<new_graph_pool>::call,
      [](void* graphs) { delete static_cast<std::shared_ptr<Pool>*>(graphs); },
      [](int device) { return detail::reserved_by_pools(Device::cuda(device)); },
      Hook<available_on>::call,
      limit_of,
      [](int device, std::size_t bytes) { default_pool(Device::cuda(device))->set_limit(bytes); }};
  return &hooks;
}

/// For the plain pluggable allocator. It doesn't check for null, so a failure must throw. Programs
/// that retry with a smaller batch look for the words that the message begins with.
extern "C" TONNAGE_API void* tonnage_torch_allocate(std::size_t bytes, int device, void* stream) {
  if (bytes == 0) {
    return nullptr;
  }
  TorchHooks::Message lack;
  void* const data = Hook<allocate_or_explain>::call(bytes, device, stream, nullptr, lack);
  if (data == nullptr) {
    throw std::runtime_error(std::string("CUDA out of memory. ") + lack.data());
  }
  return data;
}

/// The plain allocator doesn't say whose the stream is, so it is taken for the memory's GPU's.
extern "C" TONNAGE_API void tonnage_torch_record_stream(void* data, void* stream) {
  if (const Device place = device_of(data); place.is_cuda()) {
    tenant::record_stream(data, place.index(), stream);
  }
}

/// For PyTorch's own allocator within a region. Null makes it free its cache, and then raise.
extern "C" TONNAGE_API void* tonnage_torch_allocate_segment(std::size_t bytes, int device,
                                                            void* stream) {
  try {
    return Hook<tenant::allocate_segment>::call(bytes, device, stream);
  } catch (const OutOfMemoryError&) {
    return nullptr;
  }
}

}  // namespace tonnage::python
