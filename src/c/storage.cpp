#include "c/bridge.hpp"

using namespace tonnage;
using namespace tonnage::c;

namespace {

Span own_memory(const tn_span* span, const char* what) {
  const Operand operand = to_operand(span, what);
  if (!std::holds_alternative<Span>(operand)) {
    throw ValueError(std::string(what) + " must be the caller's own memory, not a storage");
  }
  return std::get<Span>(operand);
}

}  // namespace

tn_status tn_storage_new(int64_t size, tn_dtype dtype, tn_device device, const tn_stream* stream,
                         tn_storage** out) {
  return making(out, [&] {
    return Storage(to_size(size, "size"), to_dtype(dtype), to_device(device),
                   stream_or_none(stream));
  });
}

tn_status tn_storage_new_with_allocator(int64_t size, tn_dtype dtype, const tn_allocator* allocator,
                                        const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    return Storage(to_size(size, "size"), to_dtype(dtype), of(allocator), stream_or_none(stream));
  });
}

tn_status tn_storage_from_values(const tn_span* values, tn_dtype dtype, tn_device device,
                                 const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    return Storage(own_memory(values, "values"), to_dtype(dtype), to_device(device),
                   stream_or_none(stream));
  });
}

tn_status tn_storage_adopt(const tn_span* memory, void (*deleter)(void* context, void* data),
                           void* context, const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    required(deleter, "deleter");
    return Storage::adopt(
        own_memory(memory, "memory"), [=](void* data) { deleter(context, data); },
        stream_or_none(stream));
  });
}

tn_status tn_storage_adopt_with_allocator(const tn_span* memory, const tn_allocator* allocator,
                                          const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    return Storage::adopt(own_memory(memory, "memory"), of(allocator), stream_or_none(stream));
  });
}

tn_status tn_storage_borrow(const tn_span* memory, const tn_stream* stream, tn_storage** out) {
  return making(
      out, [&] { return Storage::borrow(own_memory(memory, "memory"), stream_or_none(stream)); });
}

tn_status tn_storage_map_file(const char* path, tn_dtype dtype, const tn_map_options* options,
                              tn_storage** out) {
  return making(out, [&] {
    const tn_map_options given = read_options(options);
    return Storage::map_file(
        required(path, "path"), to_dtype(dtype),
        {size_unless_zero(given.size, "size"), to_size(given.offset, "offset"), given.shared != 0,
         to_device(given.device), stream_or_none(given.stream)});
  });
}

tn_status tn_storage_retain(const tn_storage* storage, tn_storage** out) {
  return making(out, [&] { return of(storage); });
}

void tn_storage_release(tn_storage* storage) { delete storage; }

tn_status tn_storage_get_info(const tn_storage* storage, tn_storage_info* out) {
  return describing(out, [&] {
    const Storage& self = of(storage);
    return tn_storage_info{0,
                           self.data(),
                           from_size(self.size()),
                           from_size(self.nbytes()),
                           from_dtype(self.dtype()),
                           from_device(self.device()),
                           self.is_view(),
                           self.is_read_only(),
                           self.is_shared(),
                           self.is_resizable()};
  });
}

tn_status tn_storage_get(const tn_storage* storage, int64_t index, tn_dtype dtype, void* value,
                         const tn_stream* stream) {
  return guarded([&] {
    const Scalar element =
        of(storage).get(to_index(index), stream_or_none(stream)).to(to_dtype(dtype));
    std::memcpy(required(value, "value"), element.data(), element_size(element.dtype()));
  });
}

tn_status tn_storage_set(const tn_storage* storage, int64_t index, tn_dtype dtype,
                         const void* value, const tn_stream* stream) {
  return guarded(
      [&] { of(storage).set(to_index(index), to_scalar(dtype, value), stream_or_none(stream)); });
}

tn_status tn_storage_fill(const tn_storage* storage, tn_dtype dtype, const void* value,
                          const tn_stream* stream) {
  return guarded([&] { of(storage).fill(to_scalar(dtype, value), stream_or_none(stream)); });
}

tn_status tn_storage_copy(const tn_storage* dst, const tn_storage* src, const tn_stream* stream) {
  return guarded([&] {
    copy(required(dst, "dst")->value, required(src, "src")->value, stream_or_none(stream));
  });
}

tn_status tn_storage_view(const tn_storage* storage, int64_t offset, int64_t size,
                          tn_storage** out) {
  return making(out, [&] { return of(storage).view(to_index(offset), to_size(size, "size")); });
}

tn_status tn_storage_view_as(const tn_storage* storage, tn_dtype dtype, tn_storage** out) {
  return making(out, [&] { return of(storage).view(to_dtype(dtype)); });
}

tn_status tn_storage_resize(const tn_storage* storage, int64_t size, const tn_stream* stream) {
  return guarded([&] { of(storage).resize(to_size(size, "size"), stream_or_none(stream)); });
}

tn_status tn_storage_reserve(const tn_storage* storage, int64_t max_size, const tn_stream* stream) {
  return guarded(
      [&] { of(storage).reserve(to_size(max_size, "max_size"), stream_or_none(stream)); });
}

tn_status tn_storage_clone(const tn_storage* storage, const tn_stream* stream, tn_storage** out) {
  return making(out, [&] { return of(storage).clone(stream_or_none(stream)); });
}

tn_status tn_storage_to(const tn_storage* storage, tn_device device, tn_dtype dtype,
                        const tn_stream* stream, tn_storage** out) {
  return making(out, [&] {
    return of(storage).to(to_device(device), to_dtype(dtype), stream_or_none(stream));
  });
}

tn_status tn_storage_flush(const tn_storage* storage) {
  return guarded([&] { of(storage).flush(); });
}

tn_status tn_storage_record_stream(const tn_storage* storage, const tn_stream* stream) {
  return guarded([&] { of(storage).record_stream(of(stream)); });
}
