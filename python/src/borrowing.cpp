#include "borrowing.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <tonnage/interop/exchange.hpp>
#include <vector>

#include "arguments.hpp"

namespace tonnage::python {
namespace {

/// The start of NumPy's array and of its dtype, which its ABI fixes in versions 1 and 2.
struct NumPyArray {
  static constexpr unsigned row_major = 1;
  static constexpr unsigned writable = 0x400;
  static constexpr unsigned warns_on_write = 1U << 31;
  struct Type {
    PyObject head;
    PyObject* scalar_class;
    char kind;
    char code;
    char byte_order;
  };

  PyObject head;
  void* data;
  int axis_count;
  std::int64_t* shape;
  std::int64_t* strides;
  PyObject* base;
  Type* type;
  unsigned flags;
};

std::optional<Borrowed> borrowed(void* data, DType dtype, std::span<const std::int64_t> shape) {
  std::size_t size = 1;
  for (const std::int64_t length : shape) {
    size *= static_cast<std::size_t>(length);
  }
  if (size == 0 || data == nullptr ||
      reinterpret_cast<std::uintptr_t>(data) % element_size(dtype) != 0 ||
      detail::host_device_of(data, size * element_size(dtype)) != Device::cpu()) {
    return std::nullopt;
  }
  return Borrowed{Span(data, size, dtype), decltype(Borrowed::shape)(shape)};
}

std::optional<DType> dtype_of_scalars(nb::handle scalar_class) {
  static auto* const known = new std::vector<std::pair<PyObject*, std::optional<DType>>>;
  for (const auto& [each, dtype] : *known) {
    if (each == scalar_class.ptr()) {
      return dtype;
    }
  }
  const nb::object name = helper("tonnage._peers", "name_of_scalars")(scalar_class);
  const std::optional<DType> dtype = optional_dtype(name);
  known->emplace_back(scalar_class.inc_ref().ptr(), dtype);
  return dtype;
}

std::optional<Borrowed> from_numpy(const NumPyArray& array, Access access) {
  const std::optional<DType> dtype = dtype_of_scalars(array.type->scalar_class);
  const unsigned needed =
      NumPyArray::row_major | (access == Access::read ? 0 : NumPyArray::writable);
  if (!dtype || array.type->byte_order == '>' ||
      (array.flags & (needed | NumPyArray::warns_on_write)) != needed) {
    return std::nullopt;
  }
  return borrowed(array.data, *dtype, {array.shape, static_cast<std::size_t>(array.axis_count)});
}

/// What `tonnage._peers.torch_parts` gives, and the names of the members that are asked.
struct TorchParts {
  static nb::object name(const char* text) { return checked(PyUnicode_InternFromString(text)); }

  bool is_tensor(nb::handle object) const {
    return object.type().is(tensor) || object.type().is(parameter);
  }

  nb::object tensor, parameter, storage, exchange, has_cuda, current_stream;
  nb::object is_neg = name("is_neg"), is_conj = name("is_conj"), is_pinned = name("is_pinned"),
             offset = name("storage_offset"), grad_fn = name("grad_fn"),
             get_storage = name("untyped_storage");
};

/// Null unless the array may be PyTorch's. Its type's name is asked first, since looking for
/// PyTorch runs Python code.
const TorchParts* torch_parts_for(nb::handle array) {
  const std::string_view type = Py_TYPE(array.ptr())->tp_name;
  if (type != "Tensor" && type != "Parameter" && !type.ends_with("UntypedStorage")) {
    return nullptr;
  }
  static const TorchParts* parts = nullptr;  // The GIL guards it.
  if (parts == nullptr) {
    if (const nb::object given = helper("tonnage._peers", "torch_parts")(); !given.is_none()) {
      parts = new TorchParts{given[0], given[1], given[2], given[3], given[4], given[5]};
    }
  }
  return parts;
}

nb::object ask(nb::handle object, nb::handle method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

bool is_row_major(const dlpack::Tensor& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.ndim; axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) {
      return false;
    }
  }
  return true;
}

/// Nothing unless the tensor's memory holds its values, and may be used so.
std::optional<dlpack::Tensor> describe(nb::handle object, Access access, const TorchParts& torch) {
  const auto* const exchange = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(torch.exchange.ptr(), dlpack::Exchange::name));
  dlpack::Tensor tensor{};
  if (exchange == nullptr || exchange->major != 1 || exchange->describe == nullptr ||
      exchange->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype ||
      (tensor.device.device_type != dlpack::cpu && tensor.device.device_type != dlpack::cuda)) {
    return std::nullopt;
  }
  tensor.data = static_cast<std::byte*>(tensor.data) + std::exchange(tensor.byte_offset, 0);
  // A freed storage lies at the address 0, so only a low address can be that of a view of one.
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  const bool is_freed =
      address == 0 ||
      (address >> 44 == 0 &&
       to_size(ask(object, torch.offset), "an offset") * element_size(*dtype) == address);
  const bool is_lazy =
      ask(object, torch.is_neg).is(Py_True) ||
      (detail::traits(*dtype).is_complex && ask(object, torch.is_conj).is(Py_True));
  const bool is_unusual =
      is_freed || is_lazy || (access != Access::read && !object.attr(torch.grad_fn).is_none());
  return is_unusual ? std::nullopt : std::optional(tensor);
}

std::optional<Borrowed> from_tensor(nb::handle object, Access access, const TorchParts& torch) {
  const std::optional<dlpack::Tensor> tensor = describe(object, access, torch);
  if (!tensor || tensor->device.device_type != dlpack::cpu || !is_row_major(*tensor)) {
    return std::nullopt;
  }
  return borrowed(tensor->data, dtype_of(tensor->dtype).value(),
                  {tensor->shape, static_cast<std::size_t>(tensor->ndim)});
}

bool is_pinned(nb::handle array, const TorchParts& torch) {
  // Without the None, an older storage names a device, and PyTorch then warns.
  return array.attr(torch.is_pinned)(nb::none()).is(Py_True);
}

}  // namespace

std::optional<PlainTensor> hold_tensor(nb::handle object, Access access) {
  const TorchParts* const torch = torch_parts_for(object);
  const auto tensor = torch != nullptr && torch->is_tensor(object)
                          ? describe(object, access, *torch)
                          : std::nullopt;
  if (!tensor) {
    return std::nullopt;
  }
  const bool is_on_gpu = tensor->device.device_type == dlpack::cuda;
  const bool has_stream = is_on_gpu || (torch->has_cuda().is(Py_True) && is_pinned(object, *torch));
  return PlainTensor{
      *tensor, ask(object, torch->get_storage),
      has_stream ? torch->current_stream(is_on_gpu ? tensor->device.device_id : -1) : nb::none()};
}

std::optional<Borrowed> Borrower::borrow(nb::handle array, Access access) {
  if (std::string_view(Py_TYPE(array.ptr())->tp_name) == "numpy.ndarray") {
    return from_numpy(*reinterpret_cast<const NumPyArray*>(array.ptr()), access);
  }
  const TorchParts* const torch = torch_parts_for(array);
  if (torch == nullptr) {
    return std::nullopt;
  }
  std::optional<Borrowed> result;
  if (torch->is_tensor(array)) {
    result = from_tensor(array, access, *torch);
  } else if (array.type().is(torch->storage) &&
             array.attr("device").attr("type").equal(nb::str("cpu"))) {
    const auto size = nb::cast<std::int64_t>(array.attr("nbytes")());
    result = borrowed(to_pointer(array.attr("data_ptr")()), DType::uint8, {&size, 1});
  }
  if (result && !torch_may_pin_) {
    torch_may_pin_ = torch->has_cuda().is(Py_True);
  }
  return result && torch_may_pin_ == true && is_pinned(array, *torch) ? std::nullopt
                                                                      : std::move(result);
}

// Among its first words, NumPy's array points to its shape, and a tensor to its body. It does no
// harm to prefetch from the others, which may be no addresses.
void Borrower::expect(nb::handle array) {
  constexpr std::size_t line_bytes = 64;
  std::array<std::uintptr_t, 3> words{};
  if (std::cmp_less(Py_TYPE(array.ptr())->tp_basicsize, sizeof(PyObject) + sizeof(words))) {
    return;
  }
  std::memcpy(words.data(), array.ptr() + 1, sizeof(words));
  for (const std::uintptr_t word : words) {
    for (const std::uintptr_t line : {word, word + line_bytes, word + 2 * line_bytes}) {
      __builtin_prefetch(reinterpret_cast<const void*>(line));  // NOLINT(*-int-to-ptr)
    }
  }
}

std::optional<std::pair<Span, Span>> Borrower::borrow_pair(nb::handle dst, nb::handle src) {
  const std::optional<Borrowed> to = borrow(dst, Access::write);
  const std::optional<Borrowed> from = to ? borrow(src, Access::read) : std::nullopt;
  return to && from && to->shape == from->shape ? std::optional(std::pair(to->span, from->span))
                                                : std::nullopt;
}

}  // namespace tonnage::python
