// What tonnage._sharing sends between processes.
#include <tonnage/interop/sharing.hpp>

#include "arguments.hpp"
#include "bindings.hpp"

namespace tonnage::python {

void bind_sharing(nb::module_& module) {
  module.def("_shared_range", [](const StorageObject& storage) {
    const detail::SharedRange range = unlocked([&] { return detail::shared_range(storage.get()); });
    return Parts(nb::make_tuple(range.descriptor, range.name, range.gpu, range.mapped_offset,
                                range.mapped_bytes, range.offset));
  });
  module.def("_open_shared", [](int descriptor, std::uint64_t name, nb::handle gpu,
                                std::uint64_t mapped_offset, std::size_t mapped_bytes,
                                std::size_t offset, std::size_t size, nb::handle dtype) {
    const detail::SharedRange range{descriptor,    name,         from_text(gpu, "a GPU's UUID"),
                                    mapped_offset, mapped_bytes, offset};
    const DType chosen = to_dtype(dtype);
    return wrap(unlocked([&] { return detail::open_shared(range, size, chosen); }));
  });
}

}  // namespace tonnage::python
