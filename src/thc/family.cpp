#include "thc/family.hpp"

#include <algorithm>
#include <atomic>
#include <tonnage/allocation.hpp>
#include <tonnage/copy.hpp>

#include "thc/errors.hpp"

THAllocator THDefaultAllocator{
    // NOLINT(readability-identifier-naming)
    [](void*, long size) {
      void* data = nullptr;
      return posix_memalign(&data, 64, size) == 0 ? data : nullptr;
    },
    [](void*, void* data, long size) { return std::realloc(data, size); },
    [](void*, void* data) { std::free(data); }};

namespace tonnage::thc {
namespace {

using std::to_string;

/// Not the pool, because Torch's programs pass a storage's data to `cudaFree`, and the reverse.
THAllocator cuda_allocator{
    [](void*, long size) -> void* {
      try {
        return Allocation<std::byte>(size).release();
      } catch (const std::exception&) {
        return nullptr;
      }
    },
    nullptr,
    [](void*, void* data) { Allocation<std::byte>::deleter()(static_cast<std::byte*>(data)); }};

/// Its context is the Storage that holds the mapping.
THAllocator mapping_allocator{[](void*, long) -> void* { return nullptr; }, nullptr,
                              [](void* context, void*) { delete static_cast<Storage*>(context); }};

void* given(void* data, long bytes) {
  if (data == nullptr) {
    throw OutOfMemoryError("the allocator gave null for " + to_string(bytes) + " bytes");
  }
  return data;
}

void check_allocator(const THAllocator* allocator, int argument) {
  const THAllocator& calls = required(allocator, argument, "the allocator");
  if (calls.malloc == nullptr || calls.free == nullptr) {
    throw ArgumentError(argument, "the allocator's malloc or free is null");
  }
}

Record* new_record(void* data, long size, THAllocator* allocator, void* context) {
  constexpr char flags = TH_STORAGE_REFCOUNTED | TH_STORAGE_RESIZABLE | TH_STORAGE_FREEMEM;
  return new Record{data, size, 1, flags, allocator, context, nullptr};
}

bool has(const Record& storage, int flag) { return (storage.flag & flag) != 0; }

}  // namespace

THAllocator* Family::default_allocator() const {
  return on_gpu_ ? &cuda_allocator : &THDefaultAllocator;
}

THAllocator& Family::allocator_of(const Record& storage) const {
  return storage.allocator != nullptr ? *storage.allocator : *default_allocator();
}

long Family::bytes_in(long size, int argument) const {
  long bytes = 0;
  if (size < 0 || __builtin_mul_overflow(size, element_size(dtype_), &bytes)) {
    throw ArgumentError(argument, "invalid size: " + to_string(size) +
                                      (size < 0 ? " is negative" : " elements overflow a long"));
  }
  return bytes;
}

void* Family::allocate(const Record& storage, long bytes) const {
  if (bytes == 0) {
    return nullptr;
  }
  if (&allocator_of(storage) != &cuda_allocator) {
    return given(allocator_of(storage).malloc(storage.context, bytes), bytes);
  }
  // This way the error gives its cause, and a storage that grows stays on its GPU.
  const Device device = device_of(storage.data);
  return cuda_malloc_allocator(device.is_cuda() ? device : Device::cuda())->allocate(bytes, {});
}

Span Family::span(const Record& storage, int argument, bool with_gpu) const {
  bytes_in(storage.size, argument);
  const Device device = on_gpu_ || with_gpu ? device_of(storage.data) : Device::cpu();
  try {
    return {storage.data, static_cast<std::size_t>(storage.size), dtype_, device};
  } catch (const ValueError& error) {
    throw ArgumentError(argument, error.what());
  }
}

Span Family::element(const void* self, long index) const {
  const Record& storage = record(self);
  if (index < 0 || index >= storage.size) {
    throw ArgumentError(2, "index out of bounds: " + to_string(index) + " in a storage of " +
                               to_string(storage.size));
  }
  return span(storage, 1).subspan(index, 1);
}

Family::Owner Family::holding(const Span& values) const {
  Owner storage(static_cast<Record*>(make(static_cast<long>(values.size()))), {this});
  tonnage::copy(span(*storage, 1), values);
  return storage;
}

void* Family::make(long size, THAllocator* allocator, void* context) const {
  const long bytes = bytes_in(size, 1);
  check_allocator(allocator, 2);
  Owner storage(new_record(nullptr, size, allocator, context), {this});
  storage->data = allocate(*storage, bytes);
  return storage.release();
}

void* Family::make_from(const void* values, long size) const {
  return holding(Span(values, size, dtype_)).release();
}

void* Family::adopt(void* data, long size, THAllocator* allocator, void* context) const {
  bytes_in(size, 2);
  check_allocator(allocator, 3);
  const Span memory = span({data, size, 0, 0, nullptr, nullptr, nullptr}, 1);
  if (allocator == &cuda_allocator && size != 0 && memory.device() == Device::cpu()) {
    throw ArgumentError(1, "the data is in host memory, and must come from cudaMalloc");
  }
  return new_record(data, size, allocator, context);
}

void* Family::map(const char* filename, long size, bool shared) const {
  required(filename, 1, "the file's name");
  bytes_in(size, 2);
  if (on_gpu_ && shared) {
    throw ArgumentError(3, "a shared mapping must be on the host");
  }
  MapOptions options{.size = size, .shared = shared};
  if (size == 0) {  // Torch leaves out a last element that isn't whole.
    options.size = Storage::map_file(filename, DType::uint8).size() / element_size(dtype_);
  }
  auto file = std::make_unique<Storage>(Storage::map_file(filename, dtype_, options));
  Record* storage = nullptr;
  if (on_gpu_ || file->empty()) {
    storage = holding(file->span()).release();
  } else {
    storage =
        new_record(file->data(), static_cast<long>(file->size()), &mapping_allocator, nullptr);
    storage->context = file.release();
  }
  if (!on_gpu_) {
    storage->flag &= ~TH_STORAGE_RESIZABLE;
  }
  return storage;
}

Record& Family::record(const void* self) {
  return required(static_cast<Record*>(const_cast<void*>(self)), 1, "the storage");
}

void Family::retain(void* self) {
  if (self != nullptr && has(record(self), TH_STORAGE_REFCOUNTED)) {
    ++std::atomic_ref(record(self).refcount);
  }
}

void Family::release(void* self) const {
  auto* next = static_cast<Record*>(self);
  while (next != nullptr && has(*next, TH_STORAGE_REFCOUNTED) &&
         --std::atomic_ref(next->refcount) == 0) {
    const Record storage = *next;
    delete next;
    if (has(storage, TH_STORAGE_FREEMEM) && storage.data != nullptr) {
      allocator_of(storage).free(storage.context, storage.data);
    }
    next = has(storage, TH_STORAGE_VIEW) ? storage.view : nullptr;
  }
}

void Family::resize(void* self, long size) const {
  Record& storage = record(self);
  const long bytes = bytes_in(size, 2);
  const THAllocator& allocator = allocator_of(storage);
  if (!has(storage, TH_STORAGE_RESIZABLE) || &allocator == &mapping_allocator) {
    throw StateError("the storage is not resizable");
  }
  const Span old = span(storage, 1);
  if (size == storage.size) {
    return;
  }
  const bool frees = has(storage, TH_STORAGE_FREEMEM) && storage.data != nullptr;
  if (frees && allocator.realloc != nullptr && bytes != 0) {
    storage.data = given(allocator.realloc(storage.context, storage.data, bytes), bytes);
  } else {
    // This record frees the new data if the copy fails, and otherwise the old.
    const Owner spare(new_record(nullptr, size, storage.allocator, storage.context), {this});
    spare->data = allocate(storage, bytes);
    const std::size_t kept = std::min(size, storage.size);
    tonnage::copy(span(*spare, 1).subspan(0, kept), old.subspan(0, kept));
    void* const old_data = std::exchange(storage.data, spare->data);
    spare->data = frees ? old_data : nullptr;
  }
  storage.size = size;
}

void Family::get(const void* self, long index, void* value) const {
  tonnage::copy(Span(value, 1, dtype_), element(self, index));
  if (dtype_ == DType::bool_) {  // Any byte but 0 is true, and C's bool must be 0 or 1.
    *static_cast<bool*>(value) = Scalar(dtype_, value).as<bool>();
  }
}

void Family::set(void* self, long index, const void* value) const {
  tonnage::fill(element(self, index), Scalar(dtype_, value));
}

void Family::fill(void* self, const void* value) const {
  tonnage::fill(span(record(self), 1), Scalar(dtype_, value));
}

void Family::copy_raw(void* self, const void* src) const {
  const Span dst = span(record(self), 1);
  const Record source{const_cast<void*>(src), record(self).size, 0, 0, nullptr, nullptr, nullptr};
  tonnage::copy(dst, span(source, 2));
}

void Family::copy(void* self, const Family& from, const void* src) const {
  const Span dst = span(record(self), 1, from.on_gpu_);
  const Span source =
      from.span(required(static_cast<const Record*>(src), 2, "the source"), 2, on_gpu_);
  if (dst.size() != source.size()) {
    throw ArgumentError(2, "size does not match: the destination has " + to_string(dst.size()) +
                               " elements, and the source " + to_string(source.size()));
  }
  tonnage::copy(dst, source);
}

}  // namespace tonnage::thc
