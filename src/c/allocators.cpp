#include <fmt/format.h>

#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/tools.hpp>

#include "c/bridge.hpp"

using namespace tonnage;
using namespace tonnage::c;

struct tn_pinning {  // NOLINT(readability-identifier-naming)
  Pinning value;
};

namespace {

class CallbackAllocator final : public Allocator {
 public:
  CallbackAllocator(Device device, const tn_allocator_callbacks& callbacks)
      : device_(default_pool(device)->device()), callbacks_(callbacks) {
    required(callbacks.allocate, "allocate");
    required(callbacks.deallocate, "deallocate");
  }

  ~CallbackAllocator() override {
    if (callbacks_.destroy != nullptr) {
      callbacks_.destroy(callbacks_.context);
    }
  }

  Device device() const override { return device_; }

  void* allocate(std::size_t bytes, const Stream& stream) override {
    return detail::unless_null(callbacks_.allocate(callbacks_.context, bytes, handle(stream)),
                               bytes, *this);
  }

  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept override {
    detail::attempt(
        [&] { callbacks_.deallocate(callbacks_.context, data, bytes, handle(stream)); });
  }

 private:
  void* handle(const Stream& stream) const {
    return device_.is_cuda() ? (stream ? stream : Stream::legacy(device_)).handle() : nullptr;
  }

  Device device_;
  tn_allocator_callbacks callbacks_;
};

template <class Kind>
Kind& as(const tn_allocator* allocator, const char* kind) {
  auto* const found = dynamic_cast<Kind*>(of(allocator).get());
  if (found == nullptr) {
    throw TypeError(fmt::format("this allocator is not {}", kind));
  }
  return *found;
}

}  // namespace

tn_status tn_allocator_get(tn_allocator_kind kind, tn_device device, tn_allocator** out) {
  return making(out, [&]() -> std::shared_ptr<Allocator> {
    switch (kind) {
      case TN_ALLOCATOR_DEFAULT:
        return default_allocator(to_device(device));
      case TN_ALLOCATOR_DEFAULT_POOL:
        return default_pool(to_device(device));
      case TN_ALLOCATOR_CUDA_MALLOC:
        return cuda_malloc_allocator(to_device(device));
      case TN_ALLOCATOR_CUDA_MALLOC_ASYNC:
        return cuda_malloc_async_allocator(to_device(device));
      case TN_ALLOCATOR_CUDA_MANAGED:
        return cuda_managed_allocator(to_device(device));
      default:
        throw ValueError(fmt::format("{} is not a tn_allocator_kind", kind));
    }
  });
}

tn_status tn_allocator_new_pool(tn_device device, const tn_pool_options* options,
                                tn_allocator** out) {
  return making(out, [&] {
    const tn_pool_options given = read_options(options);
    return Pool::create(to_device(device),
                        {size_unless_zero(given.limit, "limit"),
                         size_unless_zero(given.max_cached_bytes, "max_cached_bytes")
                             .value_or(PoolOptions().max_cached_bytes)});
  });
}

tn_status tn_allocator_new_custom(tn_device device, const tn_allocator_callbacks* callbacks,
                                  tn_allocator** out) {
  return making(out, [&] {
    return std::make_shared<CallbackAllocator>(to_device(device), read(callbacks, "callbacks"));
  });
}

tn_status tn_allocator_new_limit(const tn_allocator* upstream, int64_t bytes, tn_allocator** out) {
  return making(out, [&] { return limit_allocator(of(upstream), to_size(bytes, "bytes")); });
}

tn_status tn_allocator_new_statistics(const tn_allocator* upstream, tn_allocator** out) {
  return making(out, [&] { return StatisticsAllocator::create(of(upstream)); });
}

tn_status tn_allocator_new_guard(const tn_allocator* upstream,
                                 void (*report)(void* context, const char* fault), void* context,
                                 tn_allocator** out) {
  return making(out, [&] {
    const auto pass_on = [=](const std::string& fault) { report(context, fault.c_str()); };
    return report != nullptr ? guard_allocator(of(upstream), pass_on)
                             : guard_allocator(of(upstream));
  });
}

tn_status tn_allocator_new_recorder(const tn_allocator* upstream, const char* path,
                                    tn_allocator** out) {
  return making(out,
                [&] { return RecordingAllocator::create(of(upstream), required(path, "path")); });
}

void tn_allocator_release(tn_allocator* allocator) { delete allocator; }

tn_status tn_set_default_allocator(tn_device device, const tn_allocator* allocator) {
  return guarded([&] {
    set_default_allocator(to_device(device), allocator != nullptr ? allocator->value : nullptr);
  });
}

tn_status tn_allocator_allocate(const tn_allocator* allocator, int64_t bytes,
                                const tn_stream* stream, void** out) {
  return giving(out, [&] {
    Allocator& source = *of(allocator);
    return bytes != 0 ? source.allocate(to_size(bytes, "bytes"), stream_or_none(stream)) : nullptr;
  });
}

tn_status tn_allocator_deallocate(const tn_allocator* allocator, void* data, int64_t bytes,
                                  const tn_stream* stream) {
  return guarded([&] {
    Allocator& source = *of(allocator);
    if (data != nullptr) {
      source.deallocate(data, to_size(bytes, "bytes"), stream_or_none(stream));
    }
  });
}

tn_status tn_allocator_trim(const tn_allocator* allocator) {
  return guarded([&] { of(allocator)->trim(); });
}

tn_status tn_allocator_usage(const tn_allocator* allocator, tn_usage* out) {
  return describing(out, [&]() -> tn_usage {
    if (const auto* const pool = dynamic_cast<const Pool*>(of(allocator).get())) {
      const PoolUsage now = pool->usage();
      return {0,
              from_size(now.live_bytes),
              -1,
              from_size(now.reserved_bytes),
              from_size(now.peak_reserved_bytes),
              -1,
              -1};
    }
    const Statistics now =
        as<StatisticsAllocator>(allocator, "a pool, and keeps no statistics").statistics();
    return {0,
            from_size(now.live_bytes),
            from_size(now.peak_live_bytes),
            from_size(now.reserved_bytes),
            from_size(now.peak_reserved_bytes),
            from_size(now.allocations),
            from_size(now.deallocations)};
  });
}

tn_status tn_recorder_flush(const tn_allocator* recorder) {
  return guarded([&] { as<RecordingAllocator>(recorder, "a recorder").flush(); });
}

tn_status tn_pool_set_limit(const tn_allocator* pool, int64_t bytes) {
  return guarded([&] { as<Pool>(pool, "a pool").set_limit(size_unless_zero(bytes, "bytes")); });
}

tn_status tn_pool_set_out_of_memory_callback(const tn_allocator* pool,
                                             int32_t (*callback)(void* context, size_t bytes),
                                             void* context) {
  return guarded([&] {
    as<Pool>(pool, "a pool").set_out_of_memory_callback([=](std::size_t bytes) {
      return callback != nullptr && callback(context, bytes) != 0;
    });
  });
}

tn_status tn_pool_for_graphs(const tn_allocator* pool, tn_allocator** out) {
  return making(out, [&] { return as<Pool>(pool, "a pool").for_graphs(); });
}

tn_status tn_allocator_new_region(tn_device device, tn_allocator** out) {
  return making(out, [&] { return Region::create(to_device(device)); });
}

tn_status tn_region_sleep(const tn_allocator* region, int32_t keep) {
  return guarded([&] { as<Region>(region, "a region").sleep(keep != 0); });
}

tn_status tn_region_wake(const tn_allocator* region) {
  return guarded([&] { as<Region>(region, "a region").wake(); });
}

tn_status tn_region_is_asleep(const tn_allocator* region, int32_t* out) {
  return giving(out, [&] { return as<Region>(region, "a region").is_asleep() ? 1 : 0; });
}

tn_status tn_region_enter(const tn_allocator* region) {
  return guarded([&] { as<Region>(region, "a region").enter(); });
}

tn_status tn_region_leave(const tn_allocator* region) {
  return guarded([&] { as<Region>(region, "a region").leave(); });
}

tn_status tn_pinning_new(void* data, int64_t bytes, tn_pinning** out) {
  return making(out, [&] { return Pinning(Span(data, to_size(bytes, "bytes"), DType::uint8)); });
}

void tn_pinning_release(tn_pinning* pinning) { delete pinning; }
