#include "imports.hpp"

#include <algorithm>
#include <cctype>
#include <string_view>
#include <tonnage/interop/process.hpp>

#include "arguments.hpp"
#include "borrowing.hpp"
#include "protocols.hpp"

namespace tonnage::python {
namespace {

/// What every protocol says of an array.
struct Description {
  void* data;
  bool is_read_only;
  DType dtype;
  Device device;
  std::span<const std::int64_t> shape;
  const std::int64_t* strides;  // Null: row-major.
  bool strides_are_bytes;
};

Layout layout_of(const Description& array) {
  const auto unit =
      static_cast<std::int64_t>(array.strides_are_bytes ? element_size(array.dtype) : 1);
  const bool is_empty = std::count(array.shape.begin(), array.shape.end(), 0) != 0;
  Layout axes;
  for (const std::int64_t size : array.shape) {
    const std::int64_t stride = array.strides != nullptr ? array.strides[axes.rank()] : 0;
    if (size < 0) {
      throw ValueError("this array has an axis of negative size");
    }
    if (stride % unit != 0 && size > 1 && !is_empty) {
      throw ValueError(
          "this array's elements are " + std::to_string(stride) +
          " bytes apart, which is no multiple of their size; make it contiguous first");
    }
    axes.push_back(
        {static_cast<std::size_t>(size), (size == 1 ? std::abs(stride) : stride) / unit});
  }
  return array.strides == nullptr || axes.is_row_major() ? Layout::row_major(axes.shape()) : axes;
}

Elements foreign(const Description& array, Owner owner) {
  if (array.shape.size() > max_axes) {
    throw ValueError("an array may have 64 axes, and this has " +
                     std::to_string(array.shape.size()));
  }
  const bool is_empty = std::count(array.shape.begin(), array.shape.end(), 0) != 0;
  void* const data = is_empty ? nullptr : array.data;
  return {.view = array.is_read_only ? View(static_cast<const void*>(data), array.dtype,
                                            layout_of(array), array.device)
                                     : View(data, array.dtype, layout_of(array), array.device),
          .owner = std::move(owner)};
}

struct HeldBuffer final : Held {
  ~HeldBuffer() override { PyBuffer_Release(&view); }

  Py_buffer view{};
};

DType dtype_of_format(const Py_buffer& view) {
  const std::string given = view.format != nullptr ? view.format : "B";
  std::string code = given.substr(std::min(given.size(), given.find_first_not_of("@=<>!")));
  if (given.find_first_of(">!") == 0 && view.itemsize > 1) {
    throw ValueError(
        "this array is big-endian; convert it first, as with x.astype(x.dtype.newbyteorder('<'))");
  }
  if (code.size() == 1 && std::string_view("lLqQnN").find(code) != std::string_view::npos) {
    const bool is_signed = std::islower(code[0]) != 0;
    code = view.itemsize == 4 ? (is_signed ? "i" : "I") : (is_signed ? "l" : "L");
  }
  for (const Format& format : formats) {
    if (format.buffer != nullptr && (code == "c" ? "B" : code) == format.buffer &&
        element_size(format.dtype) == static_cast<std::size_t>(view.itemsize)) {
      return format.dtype;
    }
  }
  throw TypeError("this array's elements, of format '" + given +
                  "', have none of Tonnage's dtypes; Storage.from_buffer takes its bytes");
}

/// Null, with Python's error set, if the object refuses.
std::unique_ptr<HeldBuffer> buffer_of(nb::handle object, int flags) {
  auto held = std::make_unique<HeldBuffer>();
  return PyObject_GetBuffer(object.ptr(), &held->view, flags) == 0 ? std::move(held) : nullptr;
}

Elements from_buffer(std::unique_ptr<HeldBuffer> held, nb::handle dtype) {
  if (!held) {
    throw nb::python_error();
  }
  const Py_buffer& view = held->view;
  const Description array{view.buf,
                          view.readonly != 0,
                          dtype.is_none() ? dtype_of_format(view) : to_dtype(dtype),
                          Device::cpu(),
                          {view.shape, static_cast<std::size_t>(view.ndim)},
                          view.strides,
                          true};
  return foreign(array, own(std::move(held)));
}

template <class Managed>
struct HeldTensor final : Held {
  ~HeldTensor() override {
    if (managed->deleter != nullptr) {
      managed->deleter(managed);
    }
  }

  Managed* managed = nullptr;
};

DType dtype_of_tensor(dlpack::DataType type) {
  if (const std::optional<DType> dtype = dtype_of(type)) {
    return *dtype;
  }
  throw TypeError("this array's elements, of DLPack type " + std::to_string(type.code) + " with " +
                  std::to_string(type.bits * type.lanes) +
                  " bits, have none of Tonnage's dtypes; view it as uint8 first");
}

Device device_of_tensor(const dlpack::Tensor& tensor) {
  switch (tensor.device.device_type) {
    case dlpack::cuda_host:
      detail::resolve(Device::pinned());  // Lets `locate` ask.
      [[fallthrough]];
    case dlpack::cpu:
      return Device::cpu();
    case dlpack::cuda:
      return Device::cuda(tensor.device.device_id);
    case dlpack::cuda_managed:
      return device_of(tensor.data).is_cuda() ? device_of(tensor.data) : Device::cuda();
    default:
      throw ValueError("this array is on DLPack device type " +
                       std::to_string(tensor.device.device_type) +
                       ", which is neither the host nor a CUDA GPU");
  }
}

Description description_of(const dlpack::Tensor& tensor, nb::handle dtype, bool is_read_only) {
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          is_read_only,
          dtype.is_none() ? dtype_of_tensor(tensor.dtype) : to_dtype(dtype),
          device_of_tensor(tensor),
          {tensor.shape, static_cast<std::size_t>(tensor.ndim)},
          tensor.strides,
          false};
}

template <class Managed>
Elements from_capsule(nb::handle capsule, nb::handle dtype, Access access) {
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::name));
  bool is_read_only = false;
  if constexpr (std::is_same_v<Managed, dlpack::Managed>) {
    if (managed->major != 1) {
      throw nb::buffer_error("this array speaks a later DLPack than version 1");
    }
    if (access == Access::write && (managed->flags & dlpack::is_copied) != 0) {
      throw nb::buffer_error("this array exports a copy of itself, so a write to it would be lost");
    }
    is_read_only = (managed->flags & dlpack::read_only) != 0;
  }
  Elements elements = foreign(description_of(managed->tensor, dtype, is_read_only), nullptr);
  auto held = std::make_unique<HeldTensor<Managed>>();
  held->managed = managed;
  static_cast<void>(PyCapsule_SetName(capsule.ptr(), Managed::used_name));  // It is valid.
  elements.owner = own(std::move(held));
  return elements;
}

std::vector<std::int64_t> integers(nb::handle sequence) {
  std::vector<std::int64_t> values;
  for (const nb::handle value : sequence) {
    values.push_back(checked(PyLong_AsLongLong(value.ptr())));
  }
  return values;
}

/// `parts` is a tonnage._peers.Pointer.
Elements from_address(nb::handle parts, nb::handle dtype, nb::handle owner) {
  void* const data = to_pointer(parts[0]);
  const auto shape = integers(parts[2]);
  const bool has_strides = !parts[3].is_none();
  const auto strides = has_strides ? integers(parts[3]) : shape;
  if (strides.size() != shape.size()) {
    throw ValueError("this array's shape and strides differ in length");
  }
  const Device current = detail::resolve(Device::cuda());
  const Device device = data != nullptr ? device_of(data) : current;
  return foreign(
      {data, nb::cast<bool>(parts[1]), to_dtype(dtype), device.is_cuda() ? device : Device::cpu(),
       shape, has_strides ? strides.data() : nullptr, true},
      own(owner));
}

/// `verdict` is the last part of a tonnage._peers.Described. Where it is None, the protocol has
/// the word. DLPack before 1.0 has none, so the object must say it in another protocol.
bool may_be_written(nb::handle object, nb::handle verdict, bool is_old_dlpack) {
  if (!verdict.is_none()) {
    return nb::cast<bool>(verdict);
  }
  return !is_old_dlpack || nb::cast<bool>(peers().says_writable(object));
}

Elements ready_on(nb::handle stream, Elements elements) {
  if (!stream.is_none()) {
    detail::resolve(Device::cuda());  // Lets `locate` ask.
    elements.stream = to_pointer(stream);
  }
  return elements;
}

}  // namespace

Elements import_array(nb::handle object, Access access) {
  // The commonest cases need no Python code.
  if (const std::optional<PlainTensor> held = hold_tensor(object, access)) {
    return ready_on(held->stream,
                    foreign(description_of(held->tensor, nb::none(), false), own(held->storage)));
  }
  if (std::string_view(Py_TYPE(object.ptr())->tp_name) == "numpy.ndarray") {
    if (auto held = buffer_of(object, PyBUF_RECORDS_RO)) {
      return from_buffer(std::move(held), nb::none());
    }
    PyErr_Clear();
  }
  const nb::object parts =
      peers().describe_array(object, access == Access::write, access == Access::share);
  const nb::object memory = parts[0];
  const nb::object dtype = parts[1];
  const nb::object stream = parts[2];
  const bool is_old_dlpack = PyCapsule_IsValid(memory.ptr(), dlpack::OldManaged::name) != 0;
  const bool is_read_only = !may_be_written(object, parts[3], is_old_dlpack);
  if (is_read_only && access == Access::write) {
    throw ValueError("this " + type_of(object) + " is read-only" +
                     (parts[3].is_none() ? ", as DLPack before 1.0 can't say otherwise" : "") +
                     "; write to a copy, such as tonnage.to(x).clone()");
  }
  Elements elements = [&] {
    if (PyCapsule_IsValid(memory.ptr(), dlpack::Managed::name) != 0) {
      return from_capsule<dlpack::Managed>(memory, dtype, access);
    }
    if (is_old_dlpack) {
      return from_capsule<dlpack::OldManaged>(memory, dtype, access);
    }
    if (PyCapsule_CheckExact(memory.ptr())) {
      throw ValueError("this capsule holds no DLPack tensor, or has been used already");
    }
    return nb::isinstance<nb::tuple>(memory)
               ? from_address(memory, dtype, object)
               : from_buffer(buffer_of(memory, PyBUF_RECORDS_RO), dtype);
  }();
  if (View& view = elements.view; is_read_only) {
    view = View(view.data(), view.dtype(), view.layout(), view.device());
  }
  return ready_on(stream, std::move(elements));
}

Elements bytes_of(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    throw TypeError(type_of(object) + " has no buffer; for a DLPack array, use from_dlpack");
  }
  auto held = buffer_of(object, PyBUF_SIMPLE);
  if (!held) {
    throw nb::python_error();
  }
  const Py_buffer& view = held->view;
  return foreign(
      {view.buf, view.readonly != 0, DType::uint8, Device::cpu(), {&view.len, 1}, nullptr, true},
      own(std::move(held)));
}

}  // namespace tonnage::python
