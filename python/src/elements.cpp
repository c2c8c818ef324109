#include "elements.hpp"

#include <tonnage/interop/exchange.hpp>

#include "arguments.hpp"
#include "imports.hpp"
#include "values.hpp"

namespace tonnage::python {

Operand Elements::operand() const {
  return view.encoding().is_plain ? Operand(view)
                                  : Operand(Array(*storage(), numbers, view.encoding()));
}

Instance<ArrayObject> Elements::array_of(const Storage& memory, Layout layout) const {
  return view.encoding().is_plain ? wrap(memory, std::move(layout))
                                  : wrap(Array(memory, numbers, view.encoding()));
}

Device Elements::locate() {
  if (!storage() && !std::exchange(is_located, true) && view.device() == Device::cpu()) {
    const Span all = view.extent();
    if (const Device device = detail::host_device_of(all.data(), all.nbytes());
        device != view.device()) {
      view = view.is_read_only()
                 ? View(view.data(), dtype(), view.layout(), device)
                 : View(const_cast<void*>(view.data()), dtype(), view.layout(), device);
    }
  }
  return view.device();
}

Elements elements_of(const Storage& storage) { return {View(storage, {{storage.size(), 1}})}; }

Elements elements_of(const ArrayObject& array) {
  return {array.encoding->is_plain ? View(array.get(), array.layout) : View(array.array()),
          array.numbers};
}

Elements elements_of(nb::handle object, Access access) {
  if (Instance<StorageObject>::check_(object)) {
    return elements_of(nb::inst_ptr<StorageObject>(object)->get());
  }
  if (Instance<ArrayObject>::check_(object)) {
    return elements_of(*nb::inst_ptr<ArrayObject>(object));
  }
  return import_array(object, access);
}

Elements elements_or_numbers(nb::handle object, std::optional<DType> dtype) {
  return is_array(object) ? elements_of(object) : elements_of(from_iterable(object, dtype));
}

bool is_array(nb::handle object) {
  return !PyList_CheckExact(object.ptr()) &&
         (PyObject_CheckBuffer(object.ptr()) != 0 || nb::cast<bool>(peers().is_array(object)));
}

bool is_scalar(nb::handle object) {
  if (PyObject_Length(object.ptr()) >= 0) {
    return false;
  }
  PyErr_Clear();
  return true;
}

Elements indices_of(nb::handle rows) {
  if (is_array(rows)) {
    return elements_of(rows);
  }
  std::vector<std::int64_t> indices;
  for (const nb::handle row : rows) {
    if (PyBool_Check(row.ptr())) {
      throw TypeError("indices are integers, and these are bool");
    }
    indices.push_back(checked(PyNumber_AsSsize_t(row.ptr(), PyExc_IndexError)));
  }
  const Storage storage(indices.size(), DType::int64);
  std::copy(indices.begin(), indices.end(), static_cast<std::int64_t*>(storage.data()));
  return elements_of(storage);
}

Storage storage_of(Elements& elements) {
  if (elements.storage()) {
    return *elements.storage();
  }
  const Device device = elements.locate();
  std::optional<StreamArgument> home;
  if (elements.stream) {
    home.emplace(*elements.stream, device.is_cuda() ? device : Device::cuda());
  }
  return unlocked([&] {
    const Stream stream = home ? home->get() : Stream();
    if (stream && device == Device::cpu()) {  // Such a storage remembers no stream.
      stream.synchronize();
    }
    return detail::hold(elements.view.extent(), elements.owner, stream);
  });
}

View lasting_view_of(Elements& elements) {
  if (elements.storage()) {
    return elements.view;
  }
  const Storage all = storage_of(elements);
  const auto below = static_cast<const std::byte*>(elements.view.data()) -
                     static_cast<const std::byte*>(elements.view.extent().data());
  return {all, elements.view.layout(), static_cast<std::size_t>(below) / element_size(all.dtype())};
}

}  // namespace tonnage::python
