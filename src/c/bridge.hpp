// Between C's handles, numbers and statuses and C++'s objects and exceptions. What these functions
// refuse is a ValueError that names the argument.
#pragma once

#include <tonnage/tonnage.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <tonnage/interop/c_handles.hpp>
#include <tonnage/tonnage.hpp>

struct tn_job {  // NOLINT(readability-identifier-naming)
  tonnage::Job value;
  /// For a load: waits for its storages, which are in the order of the checkpoint's tensors.
  std::function<std::vector<std::optional<tonnage::Storage>>()> storages{};
};

struct tn_checkpoint {  // NOLINT(readability-identifier-naming)
  tonnage::Checkpoint value;
  std::vector<std::pair<std::string, std::string>> metadata{value.metadata().begin(),
                                                            value.metadata().end()};
  tonnage::Metadata types = value.metadata_types();
};

struct tn_packed {  // NOLINT(readability-identifier-naming)
  tonnage::Packed value;
};

namespace tonnage::c {

/// Keeps the message of the exception that is being handled.
tn_status current_status() noexcept;

template <class Work>
tn_status guarded(const Work& work) noexcept {
  try {
    work();
    return TN_OK;
  } catch (...) {
    return current_status();
  }
}

[[noreturn]] void refuse_null(const char* what);

template <class T>
T* required(T* pointer, const char* what) {
  if (pointer == nullptr) {
    refuse_null(what);
  }
  return pointer;
}

/// Stores the result of `work`, which doesn't run unless there is a place for that.
template <class T, class Work>
tn_status giving(T* out, const Work& work) noexcept {
  return guarded([&] {
    required(out, "out");
    *out = work();
  });
}

/// The handle exists before the work, so that nothing fails once memory has been adopted.
template <class Handle, class Work>
tn_status making(Handle** out, const Work& work) noexcept {
  // NOLINTNEXTLINE(*-exception-at-new): `giving` catches it.
  return giving(out, [&] { return new Handle{work()}; });
}

/// The least size that a caller's struct may have: the one in the release that brought it.
template <class Struct>
inline constexpr std::size_t first_size = sizeof(Struct);
template <>
inline constexpr std::size_t first_size<tn_span> = offsetof(tn_span, view);
template <>
inline constexpr std::size_t first_size<tn_read_request> = offsetof(tn_read_request, rows);
template <>
inline constexpr std::size_t first_size<tn_open_options> = offsetof(tn_open_options, remote);
template <>
inline constexpr std::size_t first_size<tn_load_options> = offsetof(tn_load_options, only);
template <>
inline constexpr std::size_t first_size<tn_array> = offsetof(tn_array, view);
template <>
inline constexpr std::size_t first_size<tn_observer> = offsetof(tn_observer, on_warning);
template <>
inline constexpr std::size_t first_size<tn_save_options> = offsetof(tn_save_options, variant);

void check_struct_size(std::size_t given, std::size_t least, std::size_t known, const char* what);

/// A struct from the caller. Fields that it lacks are zero, and those that we lack must be.
template <class Struct>
Struct read(const Struct* given, const char* what) {
  const std::size_t size = required(given, what)->struct_size;
  check_struct_size(size, first_size<Struct>, sizeof(Struct), what);
  const std::size_t common = std::min(size, sizeof(Struct));
  const auto* const bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte != 0; })) {
    throw ValueError(std::string(what) + " sets a field that only a later version of Tonnage has");
  }
  Struct result{};
  std::memcpy(&result, given, common);
  return result;
}

/// One of an array of the caller's structs, which may be larger than ours.
template <class Struct>
const Struct* item_at(const Struct* items, std::size_t index, const char* what) {
  const std::size_t offset = index * required(items, what)->struct_size;
  return reinterpret_cast<const Struct*>(reinterpret_cast<const char*>(items) + offset);
}

/// Null gives the defaults, which are all zero.
template <class Struct>
Struct read_options(const Struct* given, const char* what = "options") {
  return given != nullptr ? read(given, what) : Struct{};
}

/// Fills in a caller's struct, keeps its size, and zeroes any fields that we don't know.
template <class Struct, class Work>
tn_status describing(Struct* out, const Work& work) noexcept {
  return guarded([&] {
    const std::size_t size = required(out, "out")->struct_size;
    static_assert(first_size<Struct> == sizeof(Struct), "a caller may have less room");
    check_struct_size(size, sizeof(Struct), sizeof(Struct), "out");
    *out = work();
    out->struct_size = size;
    std::memset(out + 1, 0, size - sizeof(Struct));
  });
}

std::size_t to_size(std::int64_t size, const char* what);
/// Throws IndexError.
std::size_t to_index(std::int64_t index);
DType to_dtype(tn_dtype dtype);
Device to_device(tn_device device);
tn_device from_device(Device device);
Scalar to_scalar(tn_dtype dtype, const void* value);
View to_view(const tn_view* view);
Operand to_operand(const tn_span* span, const char* what);

inline std::optional<std::size_t> size_unless_zero(std::int64_t size, const char* what) {
  return size != 0 ? std::optional(to_size(size, what)) : std::nullopt;
}
inline std::int64_t from_size(std::size_t size) { return static_cast<std::int64_t>(size); }
inline Stream stream_or_none(const tn_stream* stream) {
  return stream != nullptr ? stream->value : Stream();
}
inline const Stream& of(const tn_stream* stream) { return required(stream, "stream")->value; }
inline const Storage& of(const tn_storage* storage) { return required(storage, "storage")->value; }
inline const std::shared_ptr<Allocator>& of(const tn_allocator* allocator) {
  return required(allocator, "allocator")->value;
}
inline const Checkpoint& opened(const tn_checkpoint* checkpoint) {
  return required(checkpoint, "checkpoint")->value;
}

}  // namespace tonnage::c
