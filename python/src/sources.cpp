// The ways to make a Storage, in the base class and in the typed ones.
#include <tonnage/interop/exchange.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "copies.hpp"
#include "imports.hpp"

namespace tonnage::python {
namespace {

/// Without a dtype, an array keeps its own, and all else is float32.
Storage make_storage(nb::handle what, std::optional<DType> dtype, Device device,
                     nb::handle stream) {
  const StreamArgument order(stream);
  if (PyLong_Check(what.ptr()) ||
      (PyIndex_Check(what.ptr()) != 0 && !nb::hasattr(what, "__len__"))) {
    const std::size_t size = to_size(what, "a storage's size");
    const DType chosen = dtype.value_or(DType::float32);
    if (auto storage = detail::allocate_at_once(size, chosen, device, order.get())) {
      return std::move(*storage);
    }
    return unlocked([&] { return Storage(size, chosen, device, order.get()); });
  }
  if (is_scalar(what) && !is_array(what) && !nb::isinstance<nb::iterable>(what)) {
    throw TypeError("a storage takes a size or values, not " + type_of(what));
  }
  const Elements source = elements_or_numbers(what, dtype);
  return converted(source, device, dtype.value_or(source.dtype()), Order::row_major, order.get());
}

Instance<StorageObject> share_buffer(nb::handle object, DType dtype) {
  Elements bytes = bytes_of(object);
  return wrap(storage_of(bytes).view(dtype));
}

Instance<StorageObject> map_file(nb::handle path, DType dtype, nb::handle size, nb::handle offset,
                                 bool shared, Device device, nb::handle stream) {
  const StreamArgument order(stream);
  const MapOptions options{.size = unless_none(size, to_size, "size"),
                           .offset = to_size(offset, "offset"),
                           .shared = shared,
                           .device = device,
                           .stream = order.get()};
  const auto file = to_path(path);
  return wrap(unlocked([&] { return Storage::map_file(file, dtype, options); }));
}

Device device_of_class(nb::handle device, bool on_gpu) {
  if (on_gpu) {
    return to_gpu(device);
  }
  const Device place = device.is_none() ? Device::cpu() : to_device(device);
  if (place.is_cuda()) {
    throw ValueError("this class is for the host; those for a GPU are in tonnage.cuda");
  }
  return place;
}

}  // namespace

void bind_sources(nb::class_<StorageObject>& type) {
  define_new(
      type,
      [base = nb::handle(type)](nb::handle cls, nb::handle what, nb::handle dtype,
                                nb::handle device, nb::handle stream) {
        if (!cls.is(base)) {
          throw TypeError("tonnage.Storage can't be subclassed; hold one in your class instead");
        }
        return wrap(make_storage(what, optional_dtype(dtype),
                                 device.is_none() ? Device::cpu() : to_device(device), stream));
      },
      "size_or_values"_a = 0, "dtype"_a = nb::none(), "device"_a.none() = "cpu", nb::kw_only(),
      "stream"_a = nb::none());
  type.def_static(
          "from_buffer",
          [](nb::handle object, nb::handle dtype) { return share_buffer(object, to_dtype(dtype)); },
          "obj"_a, "dtype"_a = "uint8",
          R"(Shares the bytes of a contiguous buffer, as elements of `dtype`.

It keeps the buffer alive, and is read-only if that is.)")
      .def_static(
          "from_file",
          [](nb::handle path, nb::handle dtype, nb::handle size, nb::handle offset, bool shared,
             nb::handle device, nb::handle stream) {
            return map_file(path, to_dtype(dtype), size, offset, shared, to_device(device), stream);
          },
          "path"_a, "dtype"_a = "uint8", "size"_a = nb::none(), "offset"_a = 0, "shared"_a = false,
          nb::kw_only(), "device"_a = "cpu", "stream"_a = nb::none(),
          R"(Maps `size` elements of a file, or all of it, from the byte at `offset`.

Writes stay in memory unless `shared`, which also creates or grows the file. With another device
than "cpu", the range is loaded there.)");
}

void bind_typed_sources(nb::handle type, DType dtype, bool on_gpu) {
  define_new(
      type,
      [=](nb::handle /*cls*/, nb::handle what, nb::handle device, nb::handle stream) {
        return wrap(make_storage(what, dtype, device_of_class(device, on_gpu), stream));
      },
      "size_or_values"_a = 0, nb::kw_only(), "device"_a = nb::none(), "stream"_a = nb::none());
  nb::cpp_function_def(
      [=](nb::handle object) {
        if (on_gpu) {
          throw ValueError("a buffer is on the host; give it to this class itself for a copy");
        }
        return share_buffer(object, dtype);
      },
      nb::scope(type), nb::name("from_buffer"), "obj"_a, "As Storage.from_buffer, in this dtype.");
  nb::cpp_function_def(
      [=](nb::handle path, bool shared, nb::handle size, nb::handle offset, nb::handle device,
          nb::handle stream) {
        return map_file(path, dtype, size, offset, shared, device_of_class(device, on_gpu), stream);
      },
      nb::scope(type), nb::name("from_file"), "path"_a, "shared"_a = false, "size"_a = nb::none(),
      nb::kw_only(), "offset"_a = 0, "device"_a = nb::none(), "stream"_a = nb::none(),
      "As Storage.from_file, for this class, with PyTorch's order of arguments.");
}

}  // namespace tonnage::python
