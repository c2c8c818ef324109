// The functions of PyTorch's pluggable allocator. They run in any thread, with or without the GIL.
#include <mutex>
#include <set>
#include <tonnage/tonnage.hpp>
#include <unordered_map>

#include "interpreter.hpp"

namespace tonnage::python {
namespace {

struct Lent {
  std::mutex mutex;
  std::unordered_map<void*, Storage> blocks;
  std::set<int> devices;
};

Lent& lent() {
  static auto* const instance = new Lent;  // Outlives PyTorch's global tensors.
  return *instance;
}

/// PyTorch gives GPUs access to each other in a way that doesn't reach mapped pages. A copy of ours
/// between two GPUs does.
void introduce(int device, const std::set<int>& others) {
  for (const int other : others) {
    copy(Storage(1, DType::uint8, Device::cuda(device)),
         Storage(1, DType::uint8, Device::cuda(other)));
  }
}

void* lend(std::size_t bytes, int device, void* stream) {
  const Device gpu = Device::cuda(device);
  const Storage block(bytes, DType::uint8, gpu, Stream::wrap(stream, gpu));
  std::unique_lock lock(lent().mutex);
  if (!lent().devices.contains(device)) {
    const std::set<int> others = lent().devices;
    lent().devices.insert(device);
    lock.unlock();
    introduce(device, others);
    lock.lock();
  }
  lent().blocks.emplace(block.data(), block);
  return block.data();
}

}  // namespace

/// PyTorch doesn't check for null, so a failure must throw. Programs that retry with a smaller
/// batch look for the words that the message begins with.
extern "C" TONNAGE_API void* tonnage_torch_allocate(std::size_t bytes, int device, void* stream) {
  const Postponing no_python_here;
  try {
    return bytes != 0 ? lend(bytes, device, stream) : nullptr;
  } catch (const OutOfMemoryError& error) {
    throw std::runtime_error(std::string("CUDA out of memory. ") + error.what());
  } catch (const Error& error) {
    throw std::runtime_error(error.what());
  }
}

extern "C" TONNAGE_API void tonnage_torch_free(void* data, std::size_t /*bytes*/, int /*device*/,
                                               void* /*stream*/) noexcept {
  const Postponing no_python_here;
  std::unique_lock lock(lent().mutex);
  const auto freed = lent().blocks.extract(data);
  lock.unlock();
}

/// A tensor over memory from elsewhere comes here too, and is ignored.
extern "C" TONNAGE_API void tonnage_torch_record_stream(void* data, void* stream) {
  std::unique_lock lock(lent().mutex);
  const auto found = lent().blocks.find(data);
  if (found != lent().blocks.end()) {
    const Storage block = found->second;
    lock.unlock();
    block.record_stream(Stream::wrap(stream, block.device()));
  }
}

extern "C" TONNAGE_API void tonnage_torch_empty_cache() {
  const Postponing no_python_here;
  std::unique_lock lock(lent().mutex);
  const std::set<int> devices = lent().devices;
  lock.unlock();
  for (const int device : devices) {
    default_pool(Device::cuda(device))->trim();
  }
}

}  // namespace tonnage::python
