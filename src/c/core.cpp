// Dtypes, devices and streams.
#include "c/bridge.hpp"

using namespace tonnage;
using namespace tonnage::c;

const char* tn_version() { return TONNAGE_VERSION; }

tn_status tn_dtype_parse(const char* name, tn_dtype* out) {
  return giving(out, [&] { return from_dtype(parse_dtype(required(name, "name"))); });
}

tn_status tn_dtype_name(tn_dtype dtype, const char** out) {
  return giving(out, [&] { return name(to_dtype(dtype)).data(); });
}

tn_status tn_dtype_size(tn_dtype dtype, int64_t* out) {
  return giving(out, [&] { return from_size(element_size(to_dtype(dtype))); });
}

int32_t tn_cuda_device_count() { return cuda_device_count(); }

tn_status tn_device_parse(const char* name, tn_device* out) {
  return giving(out, [&] { return from_device(Device::parse(required(name, "name"))); });
}

tn_status tn_device_of(const void* data, tn_device* out) {
  return giving(out, [&] { return from_device(device_of(data)); });
}

tn_status tn_stream_new(tn_device device, tn_stream** out) {
  return making(out, [&] { return Stream(to_device(device)); });
}

tn_status tn_stream_wrap(void* handle, tn_device device, tn_stream** out) {
  return making(out, [&] { return Stream::wrap(handle, to_device(device)); });
}

tn_status tn_stream_forget(void* handle) {
  return guarded([&] { Stream::forget(handle); });
}

tn_status tn_stream_handle(const tn_stream* stream, void** out) {
  return giving(out, [&] { return of(stream).handle(); });
}

tn_status tn_stream_wait(const tn_stream* stream, const tn_stream* other) {
  return guarded([&] { of(stream).wait(of(other).record()); });
}

tn_status tn_stream_idle(const tn_stream* stream, int32_t* out) {
  return giving(out, [&] { return of(stream).idle(); });
}

tn_status tn_stream_synchronize(const tn_stream* stream) {
  return guarded([&] { of(stream).synchronize(); });
}

void tn_stream_release(tn_stream* stream) { delete stream; }
