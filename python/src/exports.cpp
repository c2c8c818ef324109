#include "exports.hpp"

#include <algorithm>
#include <array>
#include <tonnage/interop/exchange.hpp>
#include <tonnage/interop/process.hpp>

#include "arguments.hpp"
#include "copies.hpp"
#include "protocols.hpp"

namespace tonnage::python {
namespace {

/// What an export keeps until its consumer is done. Destroying it needs no GIL.
struct Export {
  /// The strides are in units of which an element has `unit`.
  Export(const Elements& elements, std::size_t unit) : view(*elements.storage()) {
    // Some consumers take a null pointer for a missing one.
    shape.reserve(elements.view.layout().rank() + 1);
    strides.reserve(shape.capacity());
    for (const Axis axis : elements.view.layout()) {
      shape.push_back(static_cast<std::int64_t>(axis.length));
      strides.push_back(axis.stride * static_cast<std::int64_t>(unit));
    }
  }

  Storage view;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

void wait_for_work(const Storage& storage) {
  if (storage.device() != Device::cpu()) {
    unlocked([&] { detail::hand_over(storage, {}); });
  }
}

std::string no_format(DType dtype, const char* protocol) {
  return std::string(protocol) + " has no name for " + std::string(name(dtype)) +
         "; use DLPack, or view the storage as integers";
}

bool asks(int flags, int wanted) { return (flags & wanted) == wanted; }

void check_buffer_request(nb::handle self, const Elements& elements, int flags) {
  const Storage& storage = *elements.storage();
  if (storage.device().is_cuda()) {
    throw nb::buffer_error("GPU memory can't be a buffer; copy it to the host with .cpu()");
  }
  // Such a consumer guesses the dtype, as torch.asarray does, or wants a Storage's raw bytes.
  if (!asks(flags, PyBUF_FORMAT) && Instance<ArrayObject>::check_(self)) {
    throw nb::buffer_error(
        "this would lose the Array's dtype and shape; use the library's from_dlpack, or for the "
        "raw bytes give x.contiguous().storage");
  }
  if (asks(flags, PyBUF_WRITABLE) && storage.is_read_only()) {
    throw nb::buffer_error("this storage is read-only");
  }
  if (asks(flags, PyBUF_FORMAT) && format_of(storage.dtype()).buffer == nullptr) {
    throw nb::buffer_error(no_format(storage.dtype(), "the buffer protocol").c_str());
  }
  Layout axes = elements.view.layout();
  const bool by_rows = axes.is_row_major();
  std::reverse(axes.begin(), axes.end());
  const bool by_columns = axes.is_row_major();
  if ((!by_rows && (!asks(flags, PyBUF_STRIDES) || asks(flags, PyBUF_C_CONTIGUOUS))) ||
      (!by_columns && asks(flags, PyBUF_F_CONTIGUOUS)) ||
      (!by_rows && !by_columns && asks(flags, PyBUF_ANY_CONTIGUOUS))) {
    throw nb::buffer_error(
        "this Array's axes are in another order than was asked; see contiguous()");
  }
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) noexcept {
  *view = {};
  try {
    const Elements elements = elements_of(self);
    check_buffer_request(self, elements, flags);
    const Storage& storage = *elements.storage();
    wait_for_work(storage);
    const std::size_t element = element_size(storage.dtype());
    auto* const kept = new Export(elements, element);
    view->internal = kept;
    view->obj = Py_NewRef(self);
    view->buf = storage.data() != nullptr ? storage.data() : kept;  // Null is no buffer at all.
    view->len = static_cast<Py_ssize_t>(storage.nbytes());
    view->itemsize = static_cast<Py_ssize_t>(element);
    view->readonly = storage.is_read_only() ? 1 : 0;
    view->ndim = asks(flags, PyBUF_ND) ? static_cast<int>(kept->shape.size()) : 1;
    view->format =
        asks(flags, PyBUF_FORMAT) ? const_cast<char*>(format_of(storage.dtype()).buffer) : nullptr;
    view->shape = asks(flags, PyBUF_ND) ? kept->shape.data() : nullptr;
    view->strides = asks(flags, PyBUF_STRIDES) ? kept->strides.data() : nullptr;
    return 0;
  } catch (...) {
    raise_in_python();
    return -1;
  }
}

void release_buffer(PyObject* /*self*/, Py_buffer* view) noexcept {
  delete static_cast<Export*>(view->internal);
}

/// Pinned memory counts as the host's, because CuPy and PyTorch refuse DLPack's type for it.
nb::dlpack::device dlpack_place(Device device) {
  return {device.is_cuda() ? dlpack::cuda : dlpack::cpu, device.is_cuda() ? device.index() : 0};
}

Device asked_device(nb::handle dl_device, Device own) {
  if (dl_device.is_none()) {
    return own;
  }
  switch (to_size(dl_device[0], "a DLPack device's type")) {
    case dlpack::cpu:
      return own.is_cuda() ? Device::cpu() : own;
    case dlpack::cuda:
      return to_device(dl_device[1]);
    default:
      throw nb::buffer_error(
          "Tonnage exports only to the host and to CUDA GPUs, device types 1 and 2");
  }
}

/// DLPack wants a BufferError for a device that can't be reached.
void require_reachable(Device device) {
  try {
    unlocked([&] { detail::resolve(device); });
  } catch (const DeviceError& error) {
    throw nb::buffer_error(error.what());
  }
}

template <class Managed>
nb::object to_capsule(const Elements& elements, Managed managed) {
  struct Whole {
    Export kept;
    Managed managed;
  };
  auto whole = std::make_unique<Whole>(Export(elements, 1), managed);
  Export& kept = whole->kept;
  whole->managed.tensor = {kept.view.empty() ? nullptr : kept.view.data(),
                           dlpack_place(kept.view.device()),
                           static_cast<std::int32_t>(kept.shape.size()),
                           format_of(kept.view.dtype()).in_dlpack(),
                           kept.shape.data(),
                           kept.strides.data(),
                           0};
  whole->managed.context = whole.get();
  whole->managed.deleter = [](Managed* self) { delete static_cast<Whole*>(self->context); };
  nb::object capsule = checked(PyCapsule_New(&whole->managed, Managed::name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::name) != 0) {  // A consumer would have renamed it.
      auto* const unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::name));
      unused->deleter(unused);
    }
  }));
  static_cast<void>(whole.release());  // NOLINT(*-unused-return-value)
  return capsule;
}

/// None is the legacy stream, and -1 asks for no order at all.
void order_for_consumer(const Storage& storage, nb::handle stream) {
  if (!stream.is_none() && stream.equal(nb::int_(-1))) {
    detail::refuse_if_asleep(storage);
    return;
  }
  if (!storage.device().is_cuda()) {
    wait_for_work(storage);
    return;
  }
  const StreamArgument consumer(stream.is_none() ? nullptr : to_pointer(stream), storage.device());
  unlocked([&] { detail::hand_over(storage, consumer.get()); });
}

}  // namespace

const PyType_Slot* buffer_slots() {
  static const std::array<PyType_Slot, 3> slots{{
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
      {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
      {0, nullptr},
  }};
  return slots.data();
}

nb::object export_dlpack(nb::handle self, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy) {
  Elements elements = elements_of(self);
  const Device own = elements.locate();
  const Device device = asked_device(dl_device, own);
  const bool copies = copy.is_none() ? device != own : static_cast<bool>(nb::bool_(copy));
  if (device != own && !copies) {
    throw nb::buffer_error(
        ("this is on " + own.name() + ", and can't be on " + device.name() + " without a copy")
            .c_str());
  }
  if (copies) {
    require_reachable(device);
    elements = {View(converted(elements, device, elements.dtype(), Order::kept, {}),
                     elements.view.layout())};
  }
  const bool is_versioned = !max_version.is_none() && to_size(max_version[0], "a version") >= 1;
  const bool is_read_only = elements.storage()->is_read_only();
  if (is_read_only && !is_versioned) {
    throw nb::buffer_error(
        "this memory is read-only, which DLPack can say only from version 1.0; export a clone");
  }
  order_for_consumer(*elements.storage(), stream);
  if (!is_versioned) {
    return to_capsule(elements, dlpack::OldManaged{});
  }
  dlpack::Managed managed{};
  managed.major = 1;
  managed.minor = 1;
  managed.flags = (is_read_only ? std::uint64_t{dlpack::read_only} : 0) |
                  (copies ? std::uint64_t{dlpack::is_copied} : 0);
  return to_capsule(elements, managed);
}

std::pair<int, int> dlpack_device(nb::handle self) {
  const auto [type, index] = dlpack_place(elements_of(self).locate());
  return {type, index};
}

// Consumers differ in whether they heed the interface's stream, so this waits.
nb::typed<nb::dict, nb::str, nb::any> cuda_array_interface(nb::handle self) {
  const Elements elements = elements_of(self);
  const Storage& storage = *elements.storage();
  const char* const type_string = format_of(storage.dtype()).type_string;
  if (!storage.device().is_cuda()) {
    throw nb::attribute_error("only GPU memory has __cuda_array_interface__");
  }
  if (type_string == nullptr) {
    throw nb::attribute_error(no_format(storage.dtype(), "__cuda_array_interface__").c_str());
  }
  unlocked([&] {
    detail::hand_over(storage, {});
    storage.record_stream(Stream::legacy(storage.device()));
    detail::fix_address(storage);
  });
  const Export described(elements, element_size(storage.dtype()));
  nb::dict interface;
  interface["version"] = 3;
  interface["typestr"] = type_string;
  interface["shape"] = to_tuple(described.shape);
  interface["strides"] = elements.view.layout().is_row_major()
                             ? nb::object(nb::none())
                             : nb::object(to_tuple(described.strides));
  interface["data"] = nb::make_tuple(from_pointer(storage.empty() ? nullptr : storage.data()),
                                     storage.is_read_only());
  interface["stream"] = nb::none();
  return interface;
}

}  // namespace tonnage::python
