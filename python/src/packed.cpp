// Packed weights, and decoding them.
#include <tonnage/packed.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "copies.hpp"

namespace tonnage::python {
namespace {

Packed packed_of(nb::handle weight, nb::handle stream) {
  if (nb::isinstance<Packed>(weight)) {
    return nb::cast<Packed>(weight);
  }
  if (!Instance<ArrayObject>::check_(weight)) {
    throw TypeError("dequantize takes a Packed, or an Array of GGUF's blocks, not " +
                    type_of(weight));
  }
  return Packed(to_array(weight, nb::none(), nb::none(), Order::row_major, stream).held().array());
}

nb::object decode_weight(nb::handle given, nb::handle device, nb::handle dtype, nb::handle out,
                         nb::handle rows, nb::handle stream) {
  const Packed weight = packed_of(given, stream);
  const StreamArgument order(stream);
  const std::optional<Device> place = resolved_device(device);
  const std::optional<DType> wanted = optional_dtype(dtype);
  if (out.is_none() && rows.is_none()) {
    return wrap(unlocked(
        [&] { return dequantize(weight, place.value_or(weight.device()), wanted, order.get()); }));
  }
  std::optional<Elements> indices = unless_none(rows, indices_of);
  nb::object result = nb::borrow(out);
  if (out.is_none()) {
    Shape shape = weight.shape();
    if (!shape.empty()) {
      shape[0] = indices.value().view.size();
    }
    result = wrap(unlocked([&] {
      return Array(shape, wanted.value_or(weight.dtype()), place.value_or(weight.device()),
                   order.get());
    }));
  }
  Destinations written;
  Elements dst = written.add(result);
  const Device found = dst.view.device();
  if (wanted.value_or(dst.dtype()) != dst.dtype() ||
      (place && *place != found && (place->is_cuda() || found.is_cuda()))) {
    throw ValueError("out holds " + std::string(name(dst.dtype())) + " on " + found.name() +
                     ", which isn't the dtype and the device that were asked for");
  }
  written.write([&] {
    const Unlocked scope;
    Participants call(order.get());
    const View& view = call.add(dst);
    dequantize_into(view, weight,
                    indices ? std::optional<Operand>(call.add(*indices)) : std::nullopt,
                    order.get());
  });
  return result;
}

void refuse_as_array(const Packed& /*self*/, const nb::args& /*args*/,
                     const nb::kwargs& /*kwargs*/) {
  throw TypeError("a Packed weight is no array; tonnage.dequantize gives its numbers");
}

Packed move_weight(const Packed& weight, nb::handle device, nb::handle stream) {
  const StreamArgument order(stream);
  const Device place = to_device(device);
  return unlocked([&] { return weight.to(place, order.get()); });
}

auto compress_arrays(const nb::iterable& arrays, nb::handle device, std::size_t scratch_bytes) {
  const Device place = to_device(device);
  std::vector<Elements> tensors;
  for (const nb::handle array : arrays) {
    tensors.push_back(elements_of(array));
  }
  return unlocked([&] {
    const Stream none;
    Participants call(none);
    std::vector<View> views;
    views.reserve(tensors.size());
    for (Elements& tensor : tensors) {
      views.push_back(call.add(tensor));
    }
    return compress(views, place, scratch_bytes);
  });
}

}  // namespace

void bind_packed(nb::module_& module) {
  nb::class_<Packed>(module, "Packed", nb::is_final(), nb::is_weak_referenceable(),
                     R"(A quantised weight in memory, as small as it was stored.

A load with `dequantize="on_use"` gives these, and `tonnage.dequantize` gives their numbers.)")
      .def_prop_ro(
          "shape", [](const Packed& self) { return to_tuple(self.shape()); },
          "The shape of its numbers.")
      .def_prop_ro("dtype", &Packed::dtype, "The dtype that `dequantize=True` would have given it.")
      .def_prop_ro("encoding", &Packed::encoding,
                   R"(Such as "q4_k", "fp8", "int4", "mxfp4" or "nf4".)")
      .def_prop_ro("nbytes", &Packed::nbytes, "The bytes of its codes, scales and zero points.")
      .def_prop_ro("_block_bytes", [](const Packed& self) { return self.bytes().size(); })
      .def_prop_ro("device", &Packed::device)
      .def("to", move_weight, "device"_a, nb::kw_only(), "stream"_a = nb::none(),
           "The same weight on another device, still packed.")
      .def("__array__", refuse_as_array,
           nb::sig("def __array__(self, *args: Any, **kwargs: Any) -> None"))
      .def("__repr__", [](nb::handle self) {
        return nb::str("<tonnage.Packed {} of shape {} on {}>")
            .format(self.attr("encoding"), self.attr("shape"), self.attr("device"));
      });
  module.def(
      "_compress", compress_arrays, "arrays"_a, "device"_a, "scratch_bytes"_a,
      "Encodes bfloat16 arrays losslessly on `device`. None stands for one that stays plain.");
  module.def(
      "dequantize", decode_weight, "array"_a, "device"_a = nb::none(), "dtype"_a = nb::none(),
      "out"_a = nb::none(), "rows"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
      nb::sig("def dequantize(array: Packed | Array, device: object = None, dtype: object = "
              "None, out: Any = None, rows: object = None, *, stream: object = None) -> Any"),
      R"(The numbers of a Packed, or of an Array in one of GGUF's encodings, as an Array.

They have the bits that `dequantize=True` gives. The defaults are the weight's own device, and a
Packed's own dtype or else float32. Only the stored bytes cross a link.

`out`, an array of any library, takes the numbers and is returned. `rows` picks indices on the first
axis, as `gather` takes them, and only those are decoded.)");
}

}  // namespace tonnage::python
