// The methods that Storage and Array have in common.
#include <tonnage/interop/sharing.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "copies.hpp"
#include "exports.hpp"
#include "values.hpp"

namespace tonnage::python {
namespace {

nb::bytes to_bytes(nb::handle self) {
  Elements src = elements_of(self);
  const auto nbytes = static_cast<Py_ssize_t>(src.storage()->nbytes());
  auto bytes = checked<nb::bytes>(PyBytes_FromStringAndSize(nullptr, nbytes));
  void* const data = PyBytes_AS_STRING(bytes.ptr());
  Elements dst{View(data, src.dtype(), {{src.view.size(), 1}})};
  copy_elements(std::move(dst), std::move(src), {});
  return bytes;
}

nb::any to_list(nb::handle self) {
  Elements src = elements_of(self);
  src.view = src.view.as(Encoding::of(src.dtype()));
  const Storage wide = converted(src, Device::cpu(), widest(src.dtype()), Order::row_major, {});
  return nb::borrow<nb::any>(to_lists(Array(wide, src.view.shape())));
}

/// The dtype in which Python's numbers go to `dst`. Only integers can be an encoding's bytes, so
/// others stay floats, which the library refuses.
DType dtype_for(const View& dst, nb::handle numbers) {
  if (!dst.encoding().is_plain && !is_array(numbers)) {
    for (const nb::handle number : numbers) {
      if (PyIndex_Check(number.ptr()) == 0) {
        return DType::float64;
      }
    }
  }
  return dst.dtype();
}

template <class T>
void bind_description(nb::class_<T>& type) {
  type.def_prop_ro(
          "dtype", [](const T& self) { return self.get().dtype(); },
          R"(The dtype's name, such as "float32".)")
      .def_prop_ro(
          "device", [](const T& self) { return self.get().device(); },
          R"(One of "cpu", "pinned" and "cuda:N".)")
      .def_prop_ro(
          "nbytes", [](const T& self) { return self.get().nbytes(); }, "The size in bytes.")
      .def_prop_ro(
          "is_cuda", [](const T& self) { return self.get().device().is_cuda(); },
          "Whether it is on a GPU.")
      .def(
          "is_shared", [](const T& self) { return self.get().is_shared(); },
          "Whether it is in shared memory, or in a shared mapping of a file.")
      .def(
          "data_ptr", [](const T& self) { return from_pointer(self.get().data()); },
          "The address of the first element. A resize, or sharing, may change it.");
}

template <class T>
void bind_contents(nb::class_<T>& type) {
  using Self = const Instance<T>&;
  type.def(
          "tolist", [](Self self) { return to_list(self); }, "The values as Python's numbers.")
      .def(
          "tobytes", [](Self self) { return to_bytes(self); }, "The bytes, in row-major order.")
      .def("__bytes__", [](Self self) { return to_bytes(self); })
      .def(
          "fill_",
          [](Self self, nb::handle value, nb::handle stream) {
            const View view = elements_of(self).view;
            const Scalar element = to_scalar(value, dtype_for(view, nb::make_tuple(value)));
            const StreamArgument order(stream);
            unlocked([&] { fill(view, element, order.get()); });
            return self;
          },
          "value"_a, nb::kw_only(), "stream"_a = nb::none(),
          "Sets every element to `value`, converted to the dtype.")
      .def(
          "copy_",
          [](Self self, nb::handle src, nb::handle /*non_blocking*/, nb::handle stream) {
            const StreamArgument order(stream);
            const Elements dst = elements_of(self);
            const nb::object given = !dst.view.encoding().is_plain && !is_array(src)
                                         ? nb::object(nb::tuple(src))
                                         : nb::borrow(src);
            copy_elements(dst, elements_or_numbers(given, dtype_for(dst.view, given)), order.get());
            return self;
          },
          "src"_a, "non_blocking"_a.none() = false, nb::kw_only(), "stream"_a = nb::none(),
          R"(Takes the values of any array or iterable, by the rules of `tonnage.copy`.

`non_blocking` is there for code written for PyTorch, and changes nothing: give a stream.)")
      .def(
          "record_stream",
          [](const T& self, nb::handle stream) {
            const StreamArgument order(stream);
            unlocked([&] { self.get().record_stream(order.get()); });
          },
          "stream"_a,
          R"(Declares that your own work on `stream` uses this memory, so that its reuse waits.

Call it after you have queued the work, if the stream is given as an integer.)")
      .def(
          "share_memory_",
          [](Self self) {
            changing([&] { detail::share(self.held().get()); });
            return self;
          },
          R"(Moves the elements to shared memory, so that multiprocessing sends them without a copy.

Raises BufferError while another view or an export uses them.)");
}

template <class T>
void bind_protocols(nb::class_<T>& type) {
  using Self = const Instance<T>&;
  type.def(
          "__dlpack__",
          [](Self self, nb::handle stream, nb::handle max_version, nb::handle dl_device,
             nb::handle copy) {
            return nb::borrow<nb::any>(export_dlpack(self, stream, max_version, dl_device, copy));
          },
          nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
          "dl_device"_a = nb::none(), "copy"_a = nb::none(),
          "Exports the memory, and makes `stream` wait for the work that is queued on it.")
      .def("__dlpack_device__", [](Self self) { return dlpack_device(self); })
      .def_prop_ro(
          "__cuda_array_interface__", [](Self self) { return cuda_array_interface(self); },
          "Reading it waits for queued work, and fixes the address for good.")
      .def(
          "__array__",
          [](Self self, nb::handle dtype, nb::handle copy) {
            return nb::borrow<nb::any>(helper("tonnage._peers", "to_numpy")(self, dtype, copy));
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__repr__",
           [](Self self) { return nb::str(helper("tonnage._display", "describe")(self)); })
      .def("__reduce_ex__",
           [](Self self, nb::handle protocol) {
             return Parts(helper("tonnage._pickling", "reduce")(self, protocol));
           })
      .def("__copy__", [](Self self) { return nb::borrow<Instance<T>>(self.attr("clone")()); })
      .def("__deepcopy__", [](Self self, nb::handle /*memo*/) {
        return nb::borrow<Instance<T>>(self.attr("clone")());
      });
}

}  // namespace

void bind_shared_methods(nb::class_<StorageObject>& storage, nb::class_<ArrayObject>& array) {
  const auto bind = [](auto& type) {
    bind_description(type);
    bind_contents(type);
    bind_protocols(type);
  };
  bind(storage);
  bind(array);
}

}  // namespace tonnage::python
