#include "arguments.hpp"

#include <algorithm>
#include <array>
#include <tonnage/error.hpp>
#include <tonnage/interop/process.hpp>

namespace tonnage::python {
namespace {

/// Interned, so that a literal in a program is the same object.
const auto& dtype_texts() {
  static const auto texts = detail::dtype_column([](auto row) {
    return checked(PyUnicode_InternFromString(std::string(row.name).c_str())).release().ptr();
  });
  return texts;
}

std::string_view view_of(nb::handle text) {
  Py_ssize_t size = 0;
  const char* const data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) {
    throw nb::python_error();
  }
  return {data, static_cast<std::size_t>(size)};
}

}  // namespace

DType to_dtype(nb::handle dtype) {
  const auto& texts = dtype_texts();
  if (const auto* found = std::find(texts.begin(), texts.end(), dtype.ptr());
      found != texts.end()) {
    return all_dtypes.at(static_cast<std::size_t>(found - texts.begin()));
  }
  return parse_dtype(
      view_of(nb::isinstance<nb::str>(dtype) ? nb::borrow(dtype) : peers().dtype_name(dtype)));
}

nb::str from_dtype(DType dtype) {
  static const auto objects = detail::dtype_column(
      [](auto row) { return peers().dtype_class(to_text(row.name)).release(); });
  return nb::borrow<nb::str>(objects.at(static_cast<std::size_t>(dtype)));
}

Device to_device(nb::handle device) {
  if (nb::isinstance<nb::str>(device)) {
    return Device::parse(view_of(device));
  }
  return Device::parse(view_of(peers().device_name(device)));
}

std::optional<Device> resolved_device(nb::handle device) {
  return device.is_none() ? std::nullopt : std::optional(detail::resolve(to_device(device)));
}

Device to_gpu(nb::handle device) {
  const Device gpu = device.is_none() ? Device::cuda() : to_device(device);
  if (!gpu.is_cuda()) {
    throw ValueError("this takes a GPU, and " + gpu.name() + " is not one");
  }
  return gpu;
}

std::size_t to_size(nb::handle size, const char* what) {
  if (PyIndex_Check(size.ptr()) == 0) {
    throw TypeError(std::string(what) + " is an integer, not " + nb::repr(size).c_str());
  }
  int overflow = 0;
  const long long value = checked(PyLong_AsLongLongAndOverflow(size.ptr(), &overflow));
  if (value < 0) {
    throw ValueError(std::string(what) + " must be from 0 to 2^63 - 1, and is " +
                     nb::str(size).c_str());
  }
  return static_cast<std::size_t>(value);
}

std::size_t to_bytes(nb::handle size, const char* what) {
  return nb::isinstance<nb::str>(size)
             ? to_size(helper("tonnage._sizes", "parse_size")(size, what), what)
             : to_size(size, what);
}

void* to_pointer(nb::handle address) {
  return reinterpret_cast<void*>(to_size(address, "a handle or address"));  // NOLINT(*-int-to-ptr)
}

nb::int_ from_pointer(const void* pointer) {
  return nb::int_(reinterpret_cast<std::uintptr_t>(pointer));
}

StreamArgument::StreamArgument(nb::handle stream) {
  if (stream.is_none()) {
    return;
  }
  static const nb::handle ours = nb::type<Stream>();
  // The latest of PyTorch's streams, which last for ever. The GIL guards it.
  static auto* const latest = new std::pair<nb::object, Stream>;
  if (stream.type().is(ours) || stream.is(latest->first)) {
    lasting_ = stream.is(latest->first) ? latest->second : *nb::inst_ptr<Stream>(stream);
    return;
  }
  const nb::object parts = peers().describe_stream(stream);
  const nb::object owner = parts[2];
  take(to_pointer(parts[0]), to_gpu(parts[1]), owner.is_none() ? nb::handle() : nb::handle(owner));
  if (owner.is(nb::bool_(true))) {
    std::pair<nb::object, Stream>(nb::borrow(stream), lasting_).swap(*latest);
  }
}

// A stream's first use loads the kernels, which waits for the GPU.
void StreamArgument::take(void* handle, Device device, nb::handle owner) {
  lasting_ = unlocked([&] { return detail::known_stream(handle, device); });
  if (lasting_) {
    return;
  }
  device = detail::resolve(device);
  const nb::object found = owner.is_valid()
                               ? nb::borrow(owner)
                               : peers().stream_owner(from_pointer(handle), device.index());
  const Owner kept = found.is_none() ? nullptr : own(found, true);
  const Unlocked scope;
  if (kept) {
    lasting_ = detail::kept_stream(handle, device, kept);
  } else {
    lent_.emplace(handle, device);
  }
}

}  // namespace tonnage::python
