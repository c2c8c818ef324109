// Torch's storage calls, written once for all types. The caller may write any field of a storage,
// so each call reads them afresh, and sees the data as a Span.
#pragma once

#include <THC/THStorage.h>

#include <memory>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>

namespace tonnage::thc {

/// The layout of every storage.
struct [[gnu::may_alias]] Record {
  void* data;
  long size;
  int refcount;
  char flag;
  THAllocator* allocator;
  void* context;
  Record* view;
};

/// The host or CUDA storages of one dtype. Storages are `void*` here, and errors are exceptions.
class Family {
 public:
  constexpr Family(DType dtype, bool on_gpu) : dtype_(dtype), on_gpu_(on_gpu) {}

  void* make(long size) const { return make(size, default_allocator(), nullptr); }
  void* make(long size, THAllocator* allocator, void* context) const;
  void* make_from(const void* values, long size) const;
  void* adopt(void* data, long size) const {
    return adopt(data, size, default_allocator(), nullptr);
  }
  void* adopt(void* data, long size, THAllocator* allocator, void* context) const;
  void* map(const char* filename, long size, bool shared) const;

  static Record& record(const void* self);
  static void retain(void* self);
  void release(void* self) const;
  void resize(void* self, long size) const;

  void get(const void* self, long index, void* value) const;
  void set(void* self, long index, const void* value) const;
  void fill(void* self, const void* value) const;
  void copy_raw(void* self, const void* src) const;
  void copy(void* self, const Family& from, const void* src) const;

 private:
  struct Release {
    const Family* family;
    void operator()(Record* record) const { family->release(record); }
  };
  using Owner = std::unique_ptr<Record, Release>;

  THAllocator* default_allocator() const;
  THAllocator& allocator_of(const Record& storage) const;
  long bytes_in(long size, int argument) const;
  void* allocate(const Record& storage, long bytes) const;
  /// Asks CUDA where the data lies only if the call involves a GPU, so host calls never start it.
  Span span(const Record& storage, int argument, bool with_gpu = false) const;
  Span element(const void* self, long index) const;
  Owner holding(const Span& values) const;

  DType dtype_;
  bool on_gpu_;
};

}  // namespace tonnage::thc
