// The methods of Array.
#include "bindings.hpp"
#include "copies.hpp"

namespace tonnage::python {
namespace {

using ArrayInstance = Instance<ArrayObject>;

Shape to_shape(const nb::iterable& sizes) {
  Shape shape;
  for (const nb::handle size : sizes) {
    shape.push_back(to_size(size, "an axis's size"));
    if (shape.size() > max_axes) {
      throw ValueError("an array may have 64 axes, and this has more");
    }
  }
  return shape;
}

/// The strides are in bytes.
Layout dense_layout(const Array& array, const nb::iterable& given) {
  const Shape strides = to_shape(given);
  const std::size_t element = element_size(array.dtype());
  Layout axes = Layout::row_major(array.shape());
  bool fits = strides.size() == axes.rank();
  for (std::size_t axis = 0; fits && axis < axes.rank(); ++axis) {
    axes[axis].stride = static_cast<std::ptrdiff_t>(strides[axis] / element);
    fits = strides[axis] % element == 0;
  }
  if (!fits || !axes.is_dense()) {
    throw ValueError(
        "an Array's strides must be those of a row-major one, with its axes reordered");
  }
  return axes;
}

using Strides = std::optional<nb::iterable>;

ArrayInstance make_array(nb::handle /*cls*/, const StorageObject& storage,
                         const nb::iterable& shape, const Strides& strides) {
  const Array array(storage.get(), to_shape(shape));
  return strides ? wrap(array.storage(), dense_layout(array, *strides)) : wrap(array);
}

}  // namespace

void bind_array(nb::module_& module, nb::class_<ArrayObject>& type) {
  nb::class_<Encoding>(module, "_Encoding", "A format's name is empty where it has no such type.")
      .def_ro("name", &Encoding::name)
      .def_ro("is_plain", &Encoding::is_plain)
      .def_ro("block_numbers", &Encoding::block_numbers)
      .def_ro("safetensors_name", &Encoding::safetensors_name)
      .def_ro("torch_name", &Encoding::torch_name)
      .def_prop_ro("has_codec", [](const Encoding& self) { return self.codec.has_value(); })
      .def_static("all",
                  [] { return std::vector(Encoding::all().begin(), Encoding::all().end()); });
  define_new(type, &make_array, "storage"_a, "shape"_a, "strides"_a = nb::none());
  type.def_static(
          "from_bytes",
          [](const StorageObject& bytes, nb::handle dtype, const nb::iterable& shape) {
            return wrap(
                Array::from_bytes(bytes.get(), {from_text(dtype, "dtype"), to_shape(shape)}));
          },
          "storage"_a, "dtype"_a, "shape"_a,
          R"(Shares bytes that hold an encoding that Tonnage carries, such as "F4" or "q4_k".)")
      .def_prop_ro(
          "storage", [](const ArrayObject& self) { return self.storage; },
          "A view of the elements, in the order of their addresses.")
      .def_prop_ro(
          "shape", [](const ArrayObject& self) { return to_tuple(self.layout.shape()); },
          "The sizes of the axes.")
      .def_prop_ro(
          "strides",
          [](const ArrayObject& self) {
            Shape strides;
            for (const Axis axis : self.layout) {
              strides.push_back(static_cast<std::size_t>(std::abs(axis.stride)) *
                                element_size(self.get().dtype()));
            }
            return to_tuple(strides);
          },
          "The bytes from one index to the next, on each axis.")
      .def_prop_ro(
          "ndim", [](const ArrayObject& self) { return self.layout.rank(); }, "The number of axes.")
      .def_prop_ro(
          "size", [](const ArrayObject& self) { return self.get().size(); },
          "The number of elements.")
      .def_prop_ro(
          "opaque", [](const ArrayObject& self) { return opaque_of(*self.encoding, self.numbers); },
          "None, or `encoding` with the shape of the numbers that the bytes stand for.")
      .def_prop_ro(
          "encoding",
          [](const ArrayObject& self) {
            return self.encoding->is_plain ? std::nullopt : std::optional(self.encoding->name);
          },
          R"(None for plain numbers, or the encoding that the bytes hold, such as "q4_k".)")
      .def(
          "is_contiguous", [](const ArrayObject& self) { return self.layout.is_row_major(); },
          "Whether it is row-major.")
      .def(
          "contiguous",
          [](const ArrayInstance& self, nb::handle stream) {
            return to_array(self, nb::none(), nb::none(), Order::row_major, stream);
          },
          nb::kw_only(), "stream"_a = nb::none(), "A row-major copy, or this Array if it is so.")
      .def(
          "clone",
          [](const ArrayObject& self, nb::handle stream) {
            const StreamArgument order(stream);
            const Storage copy = unlocked([&] { return self.get().clone(order.get()); });
            return elements_of(self).array_of(copy, self.layout);
          },
          nb::kw_only(), "stream"_a = nb::none(), "An independent copy.")
      .def(
          "to",
          [](const ArrayInstance& self, nb::handle device, nb::handle dtype, nb::handle stream) {
            return to_array(self, device, dtype, Order::kept, stream);
          },
          "device"_a = nb::none(), "dtype"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
          "A converted copy, or this Array itself if it has that device and dtype.")
      .def(
          "cpu",
          [](const ArrayInstance& self) {
            return self.held().get().device().is_cuda()
                       ? to_array(self, to_text("cpu"), nb::none(), Order::kept, nb::none())
                       : self;
          },
          "A copy on the host, or this Array itself if it is there.")
      .def(
          "cuda",
          [](const ArrayInstance& self, nb::handle device, nb::handle stream) {
            return to_array(self, to_text(to_gpu(device).name()), nb::none(), Order::kept, stream);
          },
          "device"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
          "A copy on a GPU, the current one by default, or this Array itself if it is there.");
}

}  // namespace tonnage::python
