#include "objects.hpp"

#include <tonnage/interop/dtype_traits.hpp>

#include "bindings.hpp"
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

StorageClass& class_for(DType dtype, bool on_gpu) {
  return storage_classes.at(on_gpu ? 1 : 0).at(detail::row(dtype));
}

template <class T>
void construct(nb::handle instance, Storage&& storage) {
  new (nb::inst_ptr<T>(instance)) T{StorageObject{{std::move(storage)}}};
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
  bind_typed_sources(type, names.dtype, OnGpu);
}

}  // namespace

Instance<StorageObject> wrap(Storage storage) {
  const StorageClass& chosen = class_for(storage.dtype(), storage.device().is_cuda());
  nb::object instance = nb::inst_alloc(chosen.type);
  chosen.construct(instance, std::move(storage));
  nb::inst_mark_ready(instance);
  return nb::steal<Instance<StorageObject>>(instance.release());
}

Instance<ArrayObject> wrap(const Storage& storage, Layout layout) {
  const Storage view = storage.is_view() ? storage : storage.view(storage.dtype());
  return nb::steal<Instance<ArrayObject>>(
      nb::cast(ArrayObject{wrap(view), std::move(layout), &Encoding::of(view.dtype()), {}})
          .release());
}

Instance<ArrayObject> wrap(const Array& array) {
  Instance<ArrayObject> instance = wrap(array.storage(), Layout::row_major(array.shape()));
  if (!array.encoding().is_plain) {
    instance.held().encoding = &array.encoding();
    instance.held().numbers = array.shape_of_numbers();
  }
  return instance;
}

std::optional<nb::typed<nb::tuple, nb::str, Integers>> opaque_of(const Encoding& encoding,
                                                                 const Shape& numbers) {
  if (encoding.is_plain) {
    return std::nullopt;
  }
  return nb::make_tuple(to_text(encoding.name), to_tuple(numbers));
}

nb::class_<StorageObject> bind_storage_classes(nb::module_& module) {
  nb::class_<StorageObject> base(module, "Storage", nb::type_slots(buffer_slots()),
                                 nb::is_weak_referenceable(), nb::pooled(),
                                 R"(Elements of one dtype on "cpu", "pinned", "cuda" or "cuda:N".

Give a size, for elements that are not initialised, or values to copy: any iterable of numbers, or
any array. Without `dtype`, an array keeps its own, and all else is float32: floats are rounded,
and any other number that would change is a ValueError. The result is an instance of the typed
class for its dtype and device, such as FloatStorage, where there is one.

A call without `stream` is complete when it returns. With one, it is ordered on that stream.)");
  for (auto& classes : storage_classes) {
    classes.fill({base.inc_ref(), construct<StorageObject>, "tonnage.Storage"});
  }
  [&]<std::size_t... Row>(std::index_sequence<Row...>) {
    (bind_typed_class<Row, false>(module), ...);
    (bind_typed_class<Row, true>(module), ...);
  }
  (std::make_index_sequence<typed_names.size()>());
  return base;
}

std::optional<std::pair<DType, bool>> kind_of_class(nb::handle type) {
  std::string text = nb::isinstance<nb::str>(type) ? from_text(type, "a class's name") : "";
  if (text.starts_with("torch.")) {
    text = "tonnage" + text.substr(text.find('.'));
  }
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
