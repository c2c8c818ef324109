// The methods of Storage.
#include <tonnage/interop/process.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "copies.hpp"
#include "values.hpp"

namespace tonnage::python {
namespace {

using StorageInstance = Instance<StorageObject>;

StorageInstance storage_to(const StorageInstance& self, Device device, DType dtype,
                           nb::handle stream) {
  const Storage& storage = self.held().get();
  const bool there = device == storage.device() || detail::resolve(device) == storage.device();
  if (there && dtype == storage.dtype()) {
    return self;
  }
  const StreamArgument order(stream);
  return wrap(unlocked([&] { return storage.to(device, dtype, order.get()); }));
}

/// Pinned memory is the host's too.
Device host_side(Device device) { return device.is_cuda() ? Device::cpu() : device; }

StorageInstance retyped(const StorageInstance& self, nb::handle type) {
  const Device own = self.held().get().device();
  if (const auto kind = kind_of_class(type)) {
    const auto [dtype, on_gpu] = *kind;
    const Device gpu = own.is_cuda() ? own : Device::cuda();
    return storage_to(self, on_gpu ? gpu : host_side(own), dtype, nb::none());
  }
  return storage_to(self, own, to_dtype(type), nb::none());
}

std::size_t to_index(const Storage& storage, nb::handle key) {
  if (PyIndex_Check(key.ptr()) == 0) {
    throw TypeError("a storage's index is an integer or a slice, not " + type_of(key));
  }
  const Py_ssize_t index = checked(PyNumber_AsSsize_t(key.ptr(), PyExc_IndexError));
  const auto size = static_cast<Py_ssize_t>(storage.size());
  if (index < -size) {
    throw IndexError("index " + std::to_string(index) + " is out of range for a storage of " +
                     std::to_string(size) + " elements");
  }
  return static_cast<std::size_t>(index < 0 ? index + size : index);
}

Storage sliced(const Storage& storage, const nb::slice& slice) {
  const auto [start, stop, step, size] = slice.compute(storage.size());
  if (step != 1) {
    throw ValueError("a storage's slice is a view, so its step must be 1; export it to step");
  }
  return storage.view(static_cast<std::size_t>(start), size);
}

void set_item(const StorageObject& self, nb::handle key, nb::handle value) {
  const DType dtype = self.get().dtype();
  const Storage range =
      nb::isinstance<nb::slice>(key) ? sliced(self.get(), nb::borrow<nb::slice>(key)) : self.get();
  if (!nb::isinstance<nb::slice>(key)) {
    const std::size_t index = to_index(range, key);
    const Scalar element = to_scalar(value, dtype);
    unlocked([&] { range.set(index, element); });
  } else if (PyNumber_Check(value.ptr()) != 0 && is_scalar(value)) {
    const Scalar element = to_scalar(value, dtype);
    unlocked([&] { range.fill(element); });
  } else {
    copy_elements(elements_of(range), elements_or_numbers(value, dtype), {});
  }
}

void bind_sequence(nb::class_<StorageObject>& type) {
  const auto size = [](const StorageObject& self) { return self.get().size(); };
  type.def("__len__", size)
      .def("size", size, "The number of elements.")
      .def(
          "__getitem__",
          [](const StorageObject& self, const nb::slice& slice) {
            return wrap(sliced(self.get(), slice));
          },
          "A view of a range.")
      .def(
          "__getitem__",
          [](const StorageObject& self, nb::handle key) {
            const std::size_t index = to_index(self.get(), key);
            return nb::borrow<nb::any>(
                from_scalar(unlocked([&] { return self.get().get(index); })));
          },
          nb::sig("def __getitem__(self, index: typing.SupportsIndex, /) -> typing.Any"),
          "One value, from any device.")
      .def("__setitem__", set_item, "Sets one value, fills a range, or copies values into it.")
      .def("__iter__", [](const StorageInstance& self) {
        return nb::typed<nb::iterator, nb::any>(
            nb::iter(helper("tonnage._display", "values")(self)));
      });
}

void bind_questions(nb::class_<StorageObject>& type) {
  type.def(
          "element_size",
          [](const StorageObject& self) { return element_size(self.get().dtype()); },
          "The bytes in one element.")
      .def(
          "get_device", [](const StorageObject& self) { return self.get().device().index(); },
          "The GPU's index, or -1 on the host.")
      .def(
          "is_pinned",
          [](const StorageObject& self) { return self.get().device() == Device::pinned(); },
          "Whether it is in pinned host memory.")
      .def(
          "is_read_only", [](const StorageObject& self) { return self.get().is_read_only(); },
          "Whether writes are refused.")
      .def(
          "resizable", [](const StorageObject& self) { return self.get().is_resizable(); },
          "False for views, and for shared, mapped and other objects' memory.");
}

void bind_changes(nb::class_<StorageObject>& type) {
  const auto resizer = [](auto change) {
    return [change](const StorageInstance& self, nb::handle size, nb::handle stream) {
      const std::size_t count = to_size(size, "a storage's size");
      const StreamArgument order(stream);
      changing([&] { (self.held().get().*change)(count, order.get()); });
      return self;
    };
  };
  type.def("resize_", resizer(&Storage::resize), "size"_a, nb::kw_only(), "stream"_a = nb::none(),
           R"(Changes the number of elements, and keeps the leading ones.

Raises BufferError, changing nothing, unless it is resizable and no view or export is alive.)")
      .def("reserve_", resizer(&Storage::reserve), "max_size"_a, nb::kw_only(),
           "stream"_a = nb::none(),
           "Sets addresses aside, so that growth up to `max_size` is allowed with views alive.")
      .def(
          "flush", [](const StorageObject& self) { unlocked([&] { self.get().flush(); }); },
          "Returns when a shared mapping's changes are on the disk.");
}

void bind_conversions(nb::class_<StorageObject>& type) {
  type.def(
          "view",
          [](const StorageObject& self, nb::handle dtype) {
            return wrap(self.get().view(to_dtype(dtype)));
          },
          "dtype"_a, "The same bytes as another dtype.")
      .def(
          "clone",
          [](const StorageObject& self, nb::handle stream) {
            const StreamArgument order(stream);
            return wrap(unlocked([&] { return self.get().clone(order.get()); }));
          },
          nb::kw_only(), "stream"_a = nb::none(), "An independent copy.")
      .def(
          "to",
          [](const StorageInstance& self, nb::handle device, nb::handle dtype,
             nb::handle /*non_blocking*/, nb::handle stream) {
            const Storage& storage = self.held().get();
            return storage_to(self, resolved_device(device).value_or(storage.device()),
                              optional_dtype(dtype).value_or(storage.dtype()), stream);
          },
          "device"_a = nb::none(), "dtype"_a = nb::none(), nb::kw_only(),
          "non_blocking"_a.none() = false, "stream"_a = nb::none(),
          "A converted copy, or this storage itself if it has that device and dtype.")
      .def(
          "cpu",
          [](const StorageInstance& self) {
            const Storage& storage = self.held().get();
            return storage_to(self, host_side(storage.device()), storage.dtype(), nb::none());
          },
          "A copy on the host, or this storage itself if it is there.")
      .def(
          "cuda",
          [](const StorageInstance& self, nb::handle device, nb::handle /*non_blocking*/,
             nb::handle stream) {
            return storage_to(self, to_gpu(device), self.held().get().dtype(), stream);
          },
          "device"_a = nb::none(), "non_blocking"_a.none() = false, nb::kw_only(),
          "stream"_a = nb::none(),
          "A copy on a GPU, the current one by default, or this storage itself if it is there.")
      .def(
          "pin_memory",
          [](const StorageInstance& self) {
            return storage_to(self, Device::pinned(), self.held().get().dtype(), nb::none());
          },
          "A copy in pinned memory, or this storage itself if it is there.")
      .def(
          "type",
          [](const StorageObject& self, const nb::none& /*dtype*/) {
            return to_text(class_name(self.get()));
          },
          "dtype"_a = nb::none(), R"(The name of its class, such as "tonnage.cuda.FloatStorage".)")
      .def(
          "type",
          [](const StorageInstance& self, nb::handle target, nb::handle /*non_blocking*/) {
            return retyped(self, target);
          },
          "dtype"_a, "non_blocking"_a.none() = false,
          "Converts to a dtype, or to a typed class, given itself or by its name.");
  const auto add_cast = [&](const char* method, DType dtype) {
    const std::string doc = "Converts to " + std::string(name(dtype)) + ", on the same device.";
    type.def(
        method,
        [dtype](const StorageInstance& self) {
          return storage_to(self, self.held().get().device(), dtype, nb::none());
        },
        doc.c_str());
  };
  for (const TypedName& names : typed_names) {
    add_cast(names.cast, names.dtype);
  }
  add_cast("float8_e4m3fn", DType::float8_e4m3fn);
  add_cast("float8_e5m2", DType::float8_e5m2);
}

}  // namespace

void bind_storage(nb::class_<StorageObject>& type) {
  bind_sources(type);
  bind_sequence(type);
  bind_questions(type);
  bind_changes(type);
  bind_conversions(type);
}

}  // namespace tonnage::python
