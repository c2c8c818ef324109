#include "objects.hpp"

#include <algorithm>

#include "arguments.hpp"
#include "copies.hpp"
#include "core/dtype_traits.hpp"
#include "exports.hpp"

namespace tonnage::python {
namespace {

/// Each typed class needs a C++ type of its own.
template <std::size_t Row, bool OnGpu>
struct Typed : StorageObject {};

struct StorageClass {
  nb::handle type;
  void (*construct)(nb::handle instance, Storage&& storage);
  std::string name;
};

/// By whether it is a GPU's, and then by dtype.
std::array<std::array<StorageClass, detail::dtype_count>, 2> storage_classes;

nb::handle base_class;

StorageClass& class_for(DType dtype, bool on_gpu) {
  return storage_classes.at(on_gpu ? 1 : 0).at(detail::row(dtype));
}

template <class T>
void construct(nb::handle instance, Storage&& storage) {
  new (nb::inst_ptr<T>(instance)) T{StorageObject{{std::move(storage)}}};
}

/// Without a dtype, an array keeps its own, and all else is float32.
Storage make_storage(nb::handle what, std::optional<DType> dtype, Device device,
                     nb::handle stream) {
  const StreamArgument order(stream);
  const DType chosen = dtype.value_or(DType::float32);
  if (PyLong_Check(what.ptr()) ||
      (PyIndex_Check(what.ptr()) != 0 && !nb::hasattr(what, "__len__"))) {
    const std::size_t size = to_size(what, "a storage's size");
    return unlocked([&] { return Storage(size, chosen, device, order.get()); });
  }
  if (is_scalar(what) && !is_array(what) && !nb::isinstance<nb::iterable>(what)) {
    throw TypeError("a storage takes a size or values, not " + type_of(what));
  }
  Elements source = elements_or_numbers(what, chosen);
  return converted(source, device, dtype.value_or(source.dtype()), Order::row_major, order.get());
}

void refuse_subclass(nb::handle type) {
  if (!type.is(base_class)) {
    throw TypeError("tonnage.Storage can't be subclassed; hold one in your class instead");
  }
}

void finish_typed_class(nb::handle type, DType dtype, bool on_gpu) {
  define_new(
      type,
      [dtype, on_gpu](nb::handle /*cls*/, nb::handle what, nb::handle device, nb::handle stream) {
        const Device place = on_gpu             ? to_gpu(device)
                             : device.is_none() ? Device::cpu()
                                                : to_device(device);
        if (place.is_cuda() != on_gpu) {
          throw ValueError("this class is for the host; those for a GPU are in tonnage.cuda");
        }
        return wrap(make_storage(what, dtype, place, stream));
      },
      "size_or_values"_a = 0, nb::kw_only(), "device"_a = nb::none(), "stream"_a = nb::none());
}

template <std::size_t Row, bool OnGpu>
void bind_typed_class(nb::module_& module) {
  using Class = Typed<Row, OnGpu>;
  const TypedName& names = typed_names[Row];
  const std::string home = OnGpu ? "tonnage.cuda" : "tonnage";
  const std::string doc =
      "A Storage of " + std::string(name(names.dtype)) + (OnGpu ? " on a GPU." : " on the host.");
  const std::string private_name = std::string(OnGpu ? "Cuda" : "") + names.class_name;
  nb::class_<Class, StorageObject> type(module, private_name.c_str(), doc.c_str(), nb::is_final(),
                                        nb::pooled());
  class_for(names.dtype, OnGpu) = {type.inc_ref(), construct<Class>, home + "." + names.class_name};
  finish_typed_class(type, names.dtype, OnGpu);
}

}  // namespace

Instance<StorageObject> wrap(Storage storage) {
  const StorageClass& chosen = class_for(storage.dtype(), storage.device().is_cuda());
  nb::object instance = nb::inst_alloc(chosen.type);
  chosen.construct(instance, std::move(storage));
  nb::inst_mark_ready(instance);
  return nb::steal<Instance<StorageObject>>(instance.release());
}

Instance<ArrayObject> wrap(const Storage& storage, detail::Axes axes,
                           std::optional<Opaque> opaque) {
  return nb::steal<Instance<ArrayObject>>(
      nb::cast(ArrayObject{wrap(storage.view(storage.dtype())), std::move(axes), std::move(opaque)})
          .release());
}

Instance<ArrayObject> wrap(const Array& array) {
  return wrap(array.storage(), row_major_axes(array.shape()), array.opaque());
}

std::optional<nb::typed<nb::tuple, nb::str, Integers>> from_opaque(
    const std::optional<Opaque>& opaque) {
  if (!opaque) {
    return std::nullopt;
  }
  return nb::make_tuple(to_text(opaque->dtype), to_tuple(opaque->shape));
}

Shape shape_of(const detail::Axes& axes) {
  Shape shape(axes.size());
  std::transform(axes.begin(), axes.end(), shape.begin(), std::mem_fn(&detail::Axis::size));
  return shape;
}

detail::Axes row_major_axes(const Shape& shape) {
  detail::Axes axes;
  for (const std::size_t size : shape) {
    axes.push_back({size, 0});
  }
  return detail::row_major(std::move(axes));
}

nb::class_<StorageObject> bind_storage_classes(nb::module_& module) {
  nb::class_<StorageObject> base(module, "Storage", nb::type_slots(buffer_slots()),
                                 nb::is_weak_referenceable(), nb::pooled(),
                                 R"(Elements of one dtype on "cpu", "pinned", "cuda" or "cuda:N".

Give a size, for elements that are not initialised, or values to copy: any iterable of numbers, or
any array. Without `dtype`, an array keeps its own, and all else is float32. The result is an
instance of the typed class for its dtype and device, such as FloatStorage, where there is one.

A call without `stream` is complete when it returns. With one, it is ordered on that stream.)");
  define_new(
      base,
      [](nb::handle cls, nb::handle what, nb::handle dtype, nb::handle device, nb::handle stream) {
        refuse_subclass(cls);
        return wrap(make_storage(what,
                                 dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype)),
                                 device.is_none() ? Device::cpu() : to_device(device), stream));
      },
      "size_or_values"_a = 0, "dtype"_a = nb::none(), "device"_a.none() = "cpu", nb::kw_only(),
      "stream"_a = nb::none());
  base_class = base.inc_ref();
  for (auto& classes : storage_classes) {
    classes.fill({base_class, construct<StorageObject>, "tonnage.Storage"});
  }
  [&]<std::size_t... Row>(std::index_sequence<Row...>) {
    (bind_typed_class<Row, false>(module), ...);
    (bind_typed_class<Row, true>(module), ...);
  }
  (std::make_index_sequence<typed_names.size()>());
  return base;
}

std::optional<std::pair<DType, bool>> kind_of_class(nb::handle type) {
  const std::string text = nb::isinstance<nb::str>(type) ? from_text(type, "a class's name") : "";
  for (const TypedName& names : typed_names) {
    for (const bool on_gpu : {false, true}) {
      const StorageClass& each = class_for(names.dtype, on_gpu);
      if (each.type.is(type) || each.name == text) {
        return std::pair(names.dtype, on_gpu);
      }
    }
  }
  return std::nullopt;
}

std::string class_name(const Storage& storage) {
  return class_for(storage.dtype(), storage.device().is_cuda()).name;
}

}  // namespace tonnage::python
