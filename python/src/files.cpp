// Checkpoints, beneath tonnage._files.
#include <chrono>
#include <tonnage/checkpoint.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "copies.hpp"
#include "io/conversion.hpp"

namespace tonnage::python {
namespace {

using Clock = std::chrono::steady_clock;
using Names = nb::typed<nb::list, nb::str>;

/// Calls the user's function, and lets Ctrl-C in. Taking the GIL can cost milliseconds, so between
/// the first report and the last it does that only now and then.
Progress progress_of(nb::handle callback) {
  static constexpr auto interval = std::chrono::milliseconds(50);
  return [callback, last = Clock::time_point()](std::size_t done, std::size_t total) mutable {
    if (done != total && Clock::now() - last < interval) {
      return true;
    }
    const Locked scope;
    if (PyErr_CheckSignals() != 0) {
      throw nb::python_error();
    }
    const bool goes_on = callback.is_none() || !callback(done, total).is(nb::bool_(false));
    last = Clock::now();
    return goes_on;
  };
}

std::vector<std::string> patterns_of(nb::handle keep) {
  if (nb::isinstance<nb::str>(keep)) {
    return {from_text(keep, "a pattern")};
  }
  std::vector<std::string> patterns;
  for (const nb::handle pattern : keep) {
    patterns.push_back(from_text(pattern, "a pattern in keep"));
  }
  return patterns;
}

/// Sets those of the options that `Options` has from `given`, which outlives them.
template <class Options>
Options options_of(const nb::kwargs& given, const Stream& stream) {
  Options options;
  options.stream = stream;
  options.progress = progress_of(given["progress"]);
  if (const nb::handle callback = given["on_overflow"]; !callback.is_none()) {
    options.on_overflow = [callback](const std::string& name) {
      const Locked scope;
      callback(to_text(name));
    };
  }
  if constexpr (requires { options.keep; }) {
    options.dtype = optional_dtype(given["dtype"]);
    options.keep = patterns_of(given["keep"]);
  }
  if constexpr (requires { options.metadata; }) {
    for (const auto [key, value] : nb::dict(given["metadata"])) {
      options.metadata[from_text(key, "a key of metadata")] =
          from_text(value, "a value of metadata");
    }
    options.any_name = nb::cast<bool>(given["any_name"]);
    if (!given["shard_bytes"].is_none()) {
      options.shard_bytes = to_size(given["shard_bytes"], "shard_bytes");
    }
  } else {
    options.direct_io = static_cast<bool>(nb::bool_(given["direct_io"]));
  }
  return options;
}

Names names_of(const std::vector<std::filesystem::path>& paths) {
  nb::list names;
  for (const auto& path : paths) {
    names.append(checked(PyUnicode_DecodeFSDefault(path.c_str())));
  }
  return names;
}

auto load_all(const Checkpoint& checkpoint, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  auto options = options_of<LoadOptions>(given, order.get());
  options.device = to_device(given["device"]);
  const auto arrays = unlocked([&] { return checkpoint.load(options); });
  nb::dict loaded;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    loaded[to_text(tensor.name)] = wrap(arrays.at(tensor.name));
  }
  return nb::typed<nb::dict, nb::str, ArrayObject>(loaded);
}

/// Each request is a name, a destination, and None or a slice's three numbers. A destination that
/// is no span gets its elements by way of a row-major copy.
void read_into(const Checkpoint& checkpoint, const nb::iterable& given_requests,
               const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  std::vector<Elements> targets;
  std::vector<ReadRequest> requests;
  for (const nb::handle request : given_requests) {
    const nb::object slice = request[2];
    targets.push_back(elements_of(request[1], Access::write));
    requests.push_back({from_text(request[0], "a tensor's name"), targets.back().layout.extent});
    if (!slice.is_none()) {
      requests.back().slice = {to_size(slice[0], "a slice's axis"),
                               to_size(slice[1], "a slice's begin"),
                               to_size(slice[2], "a slice's end")};
    }
  }
  const auto options = options_of<ReadOptions>(given, order.get());
  std::vector<std::pair<Elements, Elements>> rearranged;
  unlocked([&] {
    Participants call(order.get());
    for (std::size_t index = 0; index < targets.size(); ++index) {
      const detail::Strided& layout = call.add(targets[index]);
      if (const auto span = detail::as_span(layout)) {
        requests[index].dst = *span;
        continue;
      }
      detail::simplified({layout, layout});  // Refuses a bad one before anything is written.
      const Storage rows(layout.size, layout.extent.dtype(), layout.extent.device(), order.get());
      requests[index].dst = rows;
      rearranged.emplace_back(targets[index], elements_of(rows));
    }
    checkpoint.read(requests, options);
  });
  if (!rearranged.empty()) {
    copy_elements(rearranged, {});
  }
}

/// Reads each tensor, in the checkpoint's order, to contiguous memory that the caller has made.
void load_at(const Checkpoint& checkpoint, const nb::list& addresses, const nb::list& dtypes,
             nb::handle device, nb::handle stream) {
  const StreamArgument order(stream);
  const Device place = to_device(device);
  std::vector<ReadRequest> requests;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    const std::size_t index = requests.size();
    requests.push_back(
        {tensor.name, Span(to_pointer(addresses[index]), tensor.nbytes / element_size(tensor.dtype),
                           to_dtype(dtypes[index]), place)});
  }
  const nb::object no_callback = nb::none();
  const ReadOptions options{.stream = order.get(), .progress = progress_of(no_callback)};
  unlocked([&] { checkpoint.read(requests, options); });
}

/// The sources are row-major Arrays.
Names save_arrays(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  std::map<std::string, Array> arrays;
  for (const auto [name, source] : sources) {
    const auto& array = nb::cast<const ArrayObject&>(source);
    arrays.emplace(from_text(name, "an array's name"),
                   array.opaque ? Array::from_bytes(array.get(), *array.opaque)
                                : Array(array.get(), shape_of(array.axes)));
  }
  const auto options = options_of<SaveOptions>(given, order.get());
  const auto file = to_path(path);
  return names_of(unlocked([&] { return save(file, arrays, options); }));
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<Checkpoint>(module, "_Checkpoint", nb::is_final())
      .def("__init__",
           [](Checkpoint* self, nb::handle path) {
             const auto file = to_path(path);
             new (self) Checkpoint(unlocked([&] { return Checkpoint(file); }));
           })
      .def("tensors",
           [](const Checkpoint& self) {
             nb::list tensors;
             for (const TensorInfo& tensor : self.tensors()) {
               tensors.append(nb::make_tuple(to_text(tensor.name), from_dtype(tensor.dtype),
                                             to_tuple(tensor.shape), tensor.nbytes,
                                             from_opaque(tensor.opaque)));
             }
             return nb::typed<nb::list, nb::any>(tensors);
           })
      .def("metadata",
           [](const Checkpoint& self) {
             nb::dict metadata;
             for (const auto& [key, value] : self.metadata()) {
               metadata[to_text(key)] = to_text(value);
             }
             return nb::typed<nb::dict, nb::str, nb::str>(metadata);
           })
      .def(
          "loaded_dtypes",
          [](const Checkpoint& self, nb::handle dtype, nb::handle keep) {
            nb::list names;
            for (const DType each :
                 detail::loaded_dtypes(self, optional_dtype(dtype), patterns_of(keep))) {
              names.append(from_dtype(each));
            }
            return Names(names);
          },
          "dtype"_a.none(), "keep"_a)
      .def("load", load_all)
      .def("load_at", load_at, "addresses"_a, "dtypes"_a, "device"_a, "stream"_a.none())
      .def("read_into", read_into)
      .def("save", [](const Checkpoint& self, nb::handle path, const nb::kwargs& given) {
        const StreamArgument order(given["stream"]);
        const auto options = options_of<SaveOptions>(given, order.get());
        const auto file = to_path(path);
        return names_of(unlocked([&] { return self.save(file, options); }));
      });
  module.def("_save", save_arrays);
}

}  // namespace tonnage::python
