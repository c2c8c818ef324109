// Opens, reads and saves checkpoints, beneath tonnage._files.
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/saves.hpp>
#include <tonnage/interop/sizes.hpp>

#include "bindings.hpp"
#include "borrowing.hpp"
#include "copies.hpp"
#include "file_options.hpp"
#include "jobs.hpp"
#include "remote.hpp"

namespace tonnage::python {
namespace {

using detail::CheckpointAccess;
using Paths = std::vector<std::filesystem::path>;

/// The fields of a PickledStorages.
Parts open_storages(nb::handle path, nb::handle dtype, nb::handle keep, nb::handle given) {
  const std::optional<DType> wanted = optional_dtype(dtype);
  const std::vector<std::string> patterns = patterns_of(keep);
  const Remote remote = to_remote(path, given);
  const auto opened = with_source(path, [&]<class From>(const From& from) {
    if constexpr (std::same_as<From, Source>) {
      return CheckpointAccess::open_storages(from, wanted, patterns);
    } else {
      return CheckpointAccess::open_storages(from, wanted, patterns, remote);
    }
  });
  return nb::make_tuple(opened.storages, nb::bytes(opened.pickle.data(), opened.pickle.size()),
                        opened.globals, opened.end, opened.is_zip, opened.keys, opened.locations,
                        opened.dtypes);
}

Instance<ArrayObject> read_tensor(const Checkpoint& checkpoint, nb::handle name, nb::handle device,
                                  nb::handle dtype, nb::handle slice, nb::handle given_rows,
                                  nb::handle stream) {
  const StreamArgument order(stream);
  const std::string tensor = from_text(name, "a tensor's name");
  TensorOptions options{
      to_device(device), optional_dtype(dtype), unless_none(slice, to_slice), {}, order.get()};
  auto rows = unless_none(given_rows, indices_of);
  return wrap(interruptible([&] {
    Participants call(order.get());
    if (rows) {
      options.rows = call.add(*rows);
    }
    return checkpoint.read(tensor, options);
  }));
}

/// Requests that are each a name, a destination, a part of the tensor, and None or indices.
struct Requests {
  /// A part is None or a slice's three numbers. A box has a begin, a count and a step for each of
  /// the first axes.
  enum class Form { slices, boxes };
  using Arrays = std::vector<std::pair<Elements, std::optional<Elements>>>;

  Requests(const nb::iterable& given, Form form) {
    for (const nb::handle each : given) {
      arrays->emplace_back(written.add(each[1]), unless_none(each[3], indices_of));
      requests.push_back({from_text(each[0], "a tensor's name"), arrays->back().first.view});
      if (form == Form::slices) {
        requests.back().slice = unless_none(each[2], to_slice);
        continue;
      }
      for (const nb::handle axis : nb::list(each[2])) {
        requests.back().box.push_back(
            {to_size(axis[0], "a begin"), to_size(axis[1], "a count"), to_size(axis[2], "a step")});
      }
    }
  }

  /// Calls `read` with the requests, without the GIL, once their arrays are ready.
  template <class Read>
  void run(const Stream& stream, const Read& read) {
    written.write([&] {
      const Unlocked scope;
      Participants call(stream);
      for (std::size_t index = 0; index < requests.size(); ++index) {
        auto& [dst, rows] = (*arrays)[index];
        requests[index].dst = call.add(dst);
        if (rows) {
          requests[index].rows = call.add(*rows);
        }
      }
      read(requests);
    });
  }

  std::shared_ptr<Arrays> arrays = std::make_shared<Arrays>();
  Destinations written;
  std::vector<ReadRequest> requests;
};

ReadOptions read_options_of(const nb::kwargs& given, const Stream& stream) {
  auto options = options_of<ReadOptions>(given, stream);
  options.on_read = to_handler<std::size_t>(given["on_read"]);
  return options;
}

void read_into(const Checkpoint& checkpoint, const nb::iterable& requests,
               const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  Requests parsed(requests, Requests::Form::slices);
  const ReadOptions options = read_options_of(given, order.get());
  parsed.run(order.get(), [&](const auto& ready) { checkpoint.read(ready, options); });
}

JobObject start_read(const Checkpoint& checkpoint, const nb::iterable& requests,
                     const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  Requests parsed(requests, Requests::Form::slices);
  ReadOptions options = read_options_of(given, order.get());
  // The job keeps its callbacks until it is done, and with this one the other libraries' arrays.
  options.progress = [report = options.progress, arrays = parsed.arrays](std::size_t done,
                                                                         std::size_t total) {
    return !report || report(done, total);
  };
  std::optional<Job> job;
  parsed.run(order.get(), [&](const auto& ready) { job = checkpoint.read_async(ready, options); });
  job->report_to(to_handler<std::string>(given["on_warning"]));
  return {*job};
}

void read_boxes(const Checkpoint& checkpoint, const nb::iterable& requests) {
  Requests(requests, Requests::Form::boxes).run({}, [&](const auto& ready) {
    const detail::WaitHook hook(check_signals);
    checkpoint.read(ready);
  });
}

/// Adds to `box` the steps of an integer or a slice. False for an empty or a wrong one, or any
/// other kind of index.
bool add_steps(std::vector<Steps>& box, nb::handle index, std::size_t axis_length) {
  const auto length = static_cast<Py_ssize_t>(axis_length);
  Py_ssize_t begin = 0;
  Py_ssize_t count = 0;
  Py_ssize_t step = 1;
  if (PyLong_CheckExact(index.ptr()) ||
      std::string_view(Py_TYPE(index.ptr())->tp_name) == "numpy.int64") {
    begin = PyNumber_AsSsize_t(index.ptr(), nullptr);
    count = begin >= -length && begin < length ? 1 : 0;
    begin += begin < 0 ? length : 0;
  } else if (Py_ssize_t end = 0; PySlice_Check(index.ptr())) {
    if (PySlice_Unpack(index.ptr(), &begin, &end, &step) == 0 && step > 0) {
      count = PySlice_AdjustIndices(length, &begin, &end, step);
    }
    PyErr_Clear();
  }
  box.push_back({static_cast<std::size_t>(begin), static_cast<std::size_t>(count),
                 static_cast<std::size_t>(step)});
  return count != 0;
}

/// Indexes a tensor with integers and slices, into the array that `make` gives for a shape.
/// None for any other index, and for a large part, beside which Python's time doesn't count.
nb::object read_small_part(const Checkpoint& checkpoint, std::size_t number, nb::handle index,
                           nb::handle make) {
  const TensorInfo& tensor = checkpoint.tensors().at(number);
  const nb::tuple parts =
      PyTuple_CheckExact(index.ptr()) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  if (tensor.carried != nullptr || parts.size() > tensor.shape.size()) {
    return nb::none();
  }
  std::vector<Steps> box;
  Shape shape;
  shape.reserve(tensor.shape.size());
  std::size_t bytes = element_size(tensor.dtype);
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const bool is_indexed = axis < parts.size();
    if (is_indexed && !add_steps(box, parts[axis], tensor.shape[axis])) {
      return nb::none();
    }
    const std::size_t count = is_indexed ? box.back().count : tensor.shape[axis];
    bytes *= count;
    if (!is_indexed || PySlice_Check(nb::handle(parts[axis]).ptr())) {
      shape.push_back(count);
    }
  }
  if (bytes > 512 * detail::kib) {
    return nb::none();
  }
  nb::object array = make(to_tuple(shape));
  const auto read = [&](const Operand& dst) {
    const ReadRequest request{.name = tensor.name, .dst = dst, .box = std::move(box)};
    checkpoint.read({&request, 1});
  };
  if (const std::optional<Borrowed> borrowed = Borrower().borrow(array, Access::write)) {
    interruptible([&] { read(borrowed->span); });
  } else {
    Elements dst = elements_of(array, Access::write);
    interruptible([&] { read(Participants(Stream()).add(dst)); });
  }
  return array;
}

/// A source is a name, a tonnage.Strided or a tonnage.Joined.
Arrangement arrangement_of(nb::handle source, std::size_t depth = 0) {
  if (nb::isinstance<nb::str>(source)) {
    return Arrangement::of(from_text(source, "a tensor's name"));
  }
  if (depth > max_axes) {
    throw ValueError("an arrangement can be at most 64 deep");
  }
  if (nb::hasattr(source, "sources")) {
    std::vector<Arrangement> sources;
    for (const nb::handle each : nb::list(nb::getattr(source, "sources"))) {
      sources.push_back(arrangement_of(each, depth + 1));
    }
    return Arrangement::joined(std::move(sources), to_size(source.attr("axis"), "an axis"));
  }
  if (!nb::hasattr(source, "source")) {
    throw TypeError("rearrange takes names, Strided and Joined, not " + type_of(source));
  }
  const nb::list shape(nb::getattr(source, "shape"));
  const nb::list strides(nb::getattr(source, "strides"));
  if (shape.size() != strides.size()) {
    throw ValueError("a Strided has one stride for each axis of its shape");
  }
  Layout layout;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    layout.push_back({to_size(shape[axis], "a length"),
                      static_cast<std::ptrdiff_t>(to_size(strides[axis], "a stride"))});
  }
  return Arrangement::strided(arrangement_of(source.attr("source"), depth + 1), std::move(layout),
                              to_size(source.attr("offset"), "an offset"));
}

Checkpoint rearrange(const Checkpoint& checkpoint, const nb::dict& sources) {
  std::vector<std::pair<std::string, Arrangement>> tensors;
  for (const auto [name, source] : sources) {
    tensors.emplace_back(from_text(name, "a tensor's name"), arrangement_of(source));
  }
  return unlocked([&] { return checkpoint.rearrange(tensors); });
}

SaveOptions save_options_of(nb::handle target, const nb::kwargs& given, const Stream& stream) {
  auto options = options_of<SaveOptions>(given, stream);
  options.remote = to_remote(target, given["remote"]);
  return options;
}

/// Calls one of the library's saves, with `target` as `to`. The values of `sources` are `_Source`
/// objects.
template <class Save, class Target>
auto save_with(const Save& save, nb::handle target, const Target& to, const nb::dict& sources,
               const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  std::vector<std::pair<std::string, Elements>> named;
  for (const auto [name, source] : sources) {
    named.emplace_back(from_text(name, "an array's name"), nb::cast<const Elements&>(source));
  }
  const SaveOptions options = save_options_of(target, given, order.get());
  const Unlocked scope;
  Participants call(order.get());
  std::map<std::string, Operand> arrays;
  for (auto& [name, elements] : named) {
    call.add(elements);
    arrays.emplace(name, elements.operand());
  }
  return save(to, arrays, options);
}

/// `target` is a path or a `_Sink`, here and below.
Paths save_arrays(nb::handle target, const nb::dict& sources, const nb::kwargs& given) {
  const auto save = [](const auto&... arguments) { return detail::save(arguments...); };
  if (nb::isinstance<Sink>(target)) {
    save_with(save, target, nb::cast<const Sink&>(target), sources, given);
    return {};
  }
  return save_with(save, target, to_path(target), sources, given);
}

Paths save_checkpoint(const Checkpoint& checkpoint, nb::handle target, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const SaveOptions options = save_options_of(target, given, order.get());
  if (nb::isinstance<Sink>(target)) {
    const auto& sink = nb::cast<const Sink&>(target);
    unlocked([&] { checkpoint.save(sink, options); });
    return {};
  }
  const auto file = to_path(target);
  return unlocked([&] { return checkpoint.save(file, options); });
}

void save_file(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const bool has_metadata = !given["metadata"].is_none();
  save_with([&](const auto&... arguments) { detail::save_file(arguments..., has_metadata); }, path,
            to_path(path), sources, given);
}

JobObject start_save_file(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const bool has_metadata = !given["metadata"].is_none();
  const auto gpu_budgets = nb::cast<GpuBudgets>(given["gpu_budgets"]);
  const auto save = [&](const auto&... arguments) {
    return detail::save_file_async(arguments..., has_metadata, gpu_budgets);
  };
  return {save_with(save, path, to_path(path), sources, given)};
}

JobObject start_save(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const SaveJob job = save_with(detail::save_async, path, to_path(path), sources, given);
  return {job, [job] { return nb::cast(job.result()); }};
}

}  // namespace

nb::tuple row_of(const TensorInfo& tensor) {
  return nb::make_tuple(tensor.name, tensor.dtype, to_tuple(tensor.shape), tensor.nbytes,
                        opaque_of(tensor.encoding(), tensor.shape_of_numbers()));
}

void bind_files(nb::module_& module) {
  nb::class_<Checkpoint> type(module, "_Checkpoint", nb::is_final());
  type.def(
          "__init__",
          [](Checkpoint* self, nb::handle path, const nb::kwargs& given) {
            const OpenOptions options{optional_text(given["variant"], "variant"),
                                      to_handler<std::string>(given["on_warning"]),
                                      unless_none(given["only"], patterns_of),
                                      optional_text(given["key"], "key"),
                                      is_true(given["dequantize"]),
                                      is_true(given["skip_objects"]),
                                      to_remote(path, given["remote"])};
            new (self) Checkpoint(
                with_source(path, [&](const auto& from) { return Checkpoint(from, options); }));
          },
          "source"_a.none(), "options"_a)
      .def("tensors",
           [](const Checkpoint& self) {
             nb::list tensors;
             for (const TensorInfo& tensor : self.tensors()) {
               tensors.append(row_of(tensor));
             }
             return nb::typed<nb::list, nb::any>(tensors);
           })
      .def("metadata", [](const Checkpoint& self) { return self.metadata(); })
      .def("metadata_types", &Checkpoint::metadata_types)
      .def("left_out", &Checkpoint::left_out)
      .def("has_metadata", &Checkpoint::has_metadata)
      .def("stamp", &Checkpoint::version)
      .def("ties", [](const Checkpoint& self) { return to_tuple(self.ties()); })
      .def("rearrange", rearrange, "sources"_a)
      .def("read_boxes", read_boxes, "requests"_a)
      .def("read_small_part", read_small_part, "tensor"_a, "index"_a.none(), "make"_a)
      .def("read", read_tensor, "name"_a, "device"_a.none(), "dtype"_a.none(), "slice"_a.none(),
           "rows"_a.none(), "stream"_a.none())
      .def("read_into", read_into)
      .def("read_async", start_read)
      .def("save", save_checkpoint);
  nb::class_<Elements>(module, "_Source", nb::is_final())
      .def(
          "__init__",
          [](Elements* self, nb::handle array) { new (self) Elements(elements_of(array)); },
          "array"_a.none());
  bind_loads(module, type);
  module.def("_open_storages", open_storages, "source"_a, "dtype"_a.none(), "keep"_a,
             "remote"_a.none());
  module.def("_save", save_arrays);
  module.def("_save_file", save_file);
  module.def("_save_file_async", start_save_file);
  module.def("_save_async", start_save);
}

}  // namespace tonnage::python
