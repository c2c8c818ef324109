#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/exchange.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "memory/deferred.hpp"
#include "memory/sleep.hpp"
#include "storage/body.hpp"
#include "transfer/run.hpp"

namespace tonnage::detail {

Device host_device_of(const void* data, std::size_t bytes) {
  const bool is_pinned = bytes != 0 && has_used_a_gpu() && cuda_device_count() != 0 &&
                         backend().locate(data, bytes) == Device::pinned();
  return is_pinned ? Device::pinned() : Device::cpu();
}

std::optional<Storage> allocate_at_once(std::size_t size, DType dtype, Device device,
                                        const Stream& stream) {
  if (!device.is_cuda() || !has_used_a_gpu()) {  // CUDA is slow to start.
    return std::nullopt;
  }
  auto block = std::make_unique<memory::Block>(memory::borrow_default_allocator(device), 0, stream);
  if (!block->take_ready(byte_size(size, dtype), stream)) {
    return std::nullopt;
  }
  return Lease::handle_to(std::make_shared<StorageBody>(size, dtype, std::move(block)));
}

Storage hold(const Span& memory, std::shared_ptr<const void> owner, const Stream& stream) {
  Storage storage = Storage::adopt(
      memory, [owner = std::move(owner)](void*) {}, stream);
  StorageBody& body = Lease::body_of(storage);
  body.fixed_as = "another object's memory";
  body.block->follow_home();
  return storage;
}

void keep_until_done(std::shared_ptr<const void> owner, const Stream& stream) {
  // If this fails, losing the memory is safer than freeing it.
  using Owner = std::shared_ptr<const void>;
  Owner* const kept = std::construct_at(SureAllocator<Owner>().allocate(1), std::move(owner));
  memory::release_after({capturing(stream) ? Fence::of_graph(stream) : Fence(stream)}, [kept] {
    std::destroy_at(kept);
    SureAllocator<Owner>().deallocate(kept, 1);
  });
}

void release_finished() { memory::release_all_finished(); }

void release_some_finished() { attempt(memory::release_some_finished); }

void order(const Storage& storage, const Stream& stream) { Lease(storage).ordered(stream); }

void refuse_if_asleep(const Storage& storage) { memory::Awake().keep(address(storage.data())); }

void hand_over(const Storage& storage, const Stream& consumer) {
  const Lease lease(storage);
  refuse_if_asleep(storage);
  if (consumer) {
    lease.block().hand_over(consumer);
  } else {
    transfer::follow(lease.ordered({}).device(), {});
  }
}

void fix_address(const Storage& storage) {
  const Lease lease(storage);
  Lease::owner_of(storage).address_is_fixed = true;
}

}  // namespace tonnage::detail
