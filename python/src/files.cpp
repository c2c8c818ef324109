// Opens, reads and saves checkpoints, beneath tonnage._files.
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/saves.hpp>

#include "bindings.hpp"
#include "copies.hpp"
#include "file_options.hpp"
#include "jobs.hpp"

namespace tonnage::python {
namespace {

using detail::CheckpointAccess;

Names names_of(const std::vector<std::filesystem::path>& paths) {
  nb::list names;
  for (const auto& path : paths) {
    names.append(checked(PyUnicode_DecodeFSDefault(path.c_str())));
  }
  return names;
}

template <class Pairs>
nb::typed<nb::dict, nb::str, nb::str> dict_of(const Pairs& pairs) {
  nb::dict texts;
  for (const auto& [key, value] : pairs) {
    texts[to_text(key)] = to_text(value);
  }
  return texts;
}

/// The storages as a checkpoint, the pickle, its globals, its end, and a key, a location and a
/// dtype for each storage.
Parts open_storages(nb::handle path, nb::handle dtype, nb::handle keep) {
  const auto file = to_path(path);
  const std::optional<DType> wanted = optional_dtype(dtype);
  const std::vector<std::string> patterns = patterns_of(keep);
  const auto opened =
      unlocked([&] { return CheckpointAccess::open_storages(file, wanted, patterns); });
  const auto as_bytes = [](const std::string& text) { return nb::bytes(text.data(), text.size()); };
  nb::list globals;
  for (const std::string& global : opened.globals) {
    globals.append(as_bytes(global));
  }
  nb::list storages;
  for (std::size_t at = 0; at < opened.keys.size(); ++at) {
    storages.append(nb::make_tuple(as_bytes(opened.keys[at]), to_text(opened.locations[at]),
                                   from_dtype(opened.dtypes[at])));
  }
  return nb::make_tuple(opened.storages, as_bytes(opened.pickle), globals, opened.end, storages);
}

std::optional<Elements> optional_indices(nb::handle rows) {
  return rows.is_none() ? std::nullopt : std::optional(indices_of(rows));
}

Instance<ArrayObject> read_tensor(const Checkpoint& checkpoint, nb::handle name,
                                  const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const std::string tensor = from_text(name, "a tensor's name");
  TensorOptions options{to_device(given["device"]),
                        optional_dtype(given["dtype"]),
                        slice_of(given["slice"]),
                        {},
                        order.get()};
  auto rows = optional_indices(given["rows"]);
  return wrap(unlocked([&] {
    Participants call(order.get());
    if (rows) {
      options.rows = call.add(*rows);
    }
    return checkpoint.read(tensor, options);
  }));
}

/// Reads whose requests are each a name, a destination, a third part, and None or indices.
struct Requests {
  ReadRequest add(nb::handle request) {
    arrays.emplace_back(written.add(request[1]), optional_indices(request[3]));
    return {from_text(request[0], "a tensor's name"), arrays.back().first.view};
  }

  /// It needs no GIL.
  void ready(std::size_t index, ReadRequest& request, Participants& call) {
    auto& [dst, rows] = arrays[index];
    request.dst = call.add(dst);
    if (rows) {
      request.rows = call.add(*rows);
    }
  }

  std::vector<std::pair<Elements, std::optional<Elements>>> arrays;
  Destinations written;
};

/// The third part is None or a slice's three numbers.
void read_into(const Checkpoint& checkpoint, const nb::iterable& given_requests,
               const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  Requests parsed;
  std::vector<ReadRequest> requests;
  for (const nb::handle request : given_requests) {
    requests.emplace_back(parsed.add(request)).slice = slice_of(request[2]);
  }
  const auto options = options_of<ReadOptions>(given, order.get());
  parsed.written.write([&] {
    const Unlocked scope;
    Participants call(order.get());
    for (std::size_t index = 0; index < requests.size(); ++index) {
      parsed.ready(index, requests[index], call);
    }
    checkpoint.read(requests, options);
  });
}

/// The third part has a begin, a count and a step for each of the first axes.
void read_boxes(const Checkpoint& checkpoint, const nb::iterable& given_requests) {
  Requests parsed;
  std::vector<detail::BoxRequest> requests;
  for (const nb::handle request : given_requests) {
    requests.push_back({parsed.add(request), {}});
    for (const nb::handle axis : nb::list(request[2])) {
      requests.back().box.push_back(
          {to_size(axis[0], "a begin"), to_size(axis[1], "a count"), to_size(axis[2], "a step")});
    }
  }
  parsed.written.write([&] {
    const Unlocked scope;
    const Stream none;
    Participants call(none);
    for (std::size_t index = 0; index < requests.size(); ++index) {
      parsed.ready(index, requests[index].request, call);
    }
    CheckpointAccess::read_boxes(checkpoint, requests);
  });
}

nb::str safetensors_dtype(const Checkpoint& checkpoint, std::size_t tensor) {
  return to_text(checkpoint.tensors().at(tensor).encoding().safetensors_name);
}

/// Whether the file holds the two tensors only once.
bool are_tied(const Checkpoint& checkpoint, nb::handle first, nb::handle second) {
  const auto ties =
      CheckpointAccess::ties(checkpoint, CheckpointAccess::plan_dtypes(checkpoint, {}, {}));
  const auto source_of = [&](nb::handle name) {
    const auto number = static_cast<std::size_t>(
        &checkpoint.tensor(from_text(name, "a tensor's name")) - checkpoint.tensors().data());
    return ties.contains(number) ? ties.at(number) : number;
  };
  return source_of(first) == source_of(second);
}

/// Calls one of the library's saves. The values of `sources` are `_Source` objects.
template <class Save, class Target>
auto save_with(const Save& save, const Target& target, const nb::dict& sources,
               const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  std::vector<std::pair<std::string, Elements>> named;
  for (const auto [name, source] : sources) {
    named.emplace_back(from_text(name, "an array's name"), nb::cast<const Elements&>(source));
  }
  const auto options = options_of<SaveOptions>(given, order.get());
  const Unlocked scope;
  Participants call(order.get());
  std::map<std::string, Operand> arrays;
  for (auto& [name, elements] : named) {
    call.add(elements);
    arrays.emplace(name, elements.operand());
  }
  return save(target, arrays, options);
}

/// `target` is a path or a `_Sink`, here and below.
Names save_arrays(nb::handle target, const nb::dict& sources, const nb::kwargs& given) {
  const auto save = [](const auto&... arguments) { return detail::save(arguments...); };
  if (nb::isinstance<Sink>(target)) {
    save_with(save, nb::cast<const Sink&>(target), sources, given);
    return names_of({});
  }
  return names_of(save_with(save, to_path(target), sources, given));
}

Names save_checkpoint(const Checkpoint& checkpoint, nb::handle target, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const auto options = options_of<SaveOptions>(given, order.get());
  if (nb::isinstance<Sink>(target)) {
    const auto& sink = nb::cast<const Sink&>(target);
    unlocked([&] { checkpoint.save(sink, options); });
    return names_of({});
  }
  const auto file = to_path(target);
  return names_of(unlocked([&] { return checkpoint.save(file, options); }));
}

void save_file(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const bool has_metadata = !given["metadata"].is_none();
  save_with([&](const auto&... arguments) { detail::save_file(arguments..., has_metadata); },
            to_path(path), sources, given);
}

JobObject start_save(nb::handle path, const nb::dict& sources, const nb::kwargs& given) {
  const SaveJob job = save_with(detail::save_async, to_path(path), sources, given);
  return {job, [job] { return nb::object(names_of(job.result())); }};
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<Checkpoint> type(module, "_Checkpoint", nb::is_final());
  type.def(
          "__init__",
          [](Checkpoint* self, nb::handle path, const nb::kwargs& given) {
            const auto file = to_path(path);
            const OpenOptions options{optional_text(given["variant"], "variant"),
                                      Callbacks().text_handler(given["on_warning"]),
                                      only_of(given["only"]),
                                      optional_text(given["key"], "key"),
                                      is_true(given["dequantize"]),
                                      is_true(given["skip_objects"])};
            new (self) Checkpoint(unlocked([&] { return Checkpoint(file, options); }));
          },
          "path"_a.none(), "options"_a)
      .def("tensors",
           [](const Checkpoint& self) {
             nb::list tensors;
             for (const TensorInfo& tensor : self.tensors()) {
               tensors.append(nb::make_tuple(
                   to_text(tensor.name), from_dtype(tensor.dtype), to_tuple(tensor.shape),
                   tensor.nbytes, from_encoding(tensor.encoding(), tensor.shape_of_numbers())));
             }
             return nb::typed<nb::list, nb::any>(tensors);
           })
      .def("metadata", [](const Checkpoint& self) { return dict_of(self.metadata()); })
      .def("metadata_types", [](const Checkpoint& self) { return dict_of(self.metadata_types()); })
      .def("left_out", [](const Checkpoint& self) { return dict_of(self.left_out()); })
      .def("has_metadata", CheckpointAccess::has_metadata)
      .def("stamp", [](const Checkpoint& self) { return to_text(CheckpointAccess::stamp(self)); })
      .def("safetensors_dtype", safetensors_dtype, "tensor"_a)
      .def("are_tied", are_tied, "first"_a, "second"_a)
      .def("read_boxes", read_boxes, "requests"_a)
      .def("read", read_tensor)
      .def("read_into", read_into)
      .def("save", save_checkpoint);
  nb::class_<Sink>(module, "_Sink", nb::is_final())
      .def(
          "__init__",
          [](Sink* self, nb::handle name, nb::handle write) {
            new (self) Sink{from_text(name, "a file's name"), Callbacks().writer(write)};
          },
          "name"_a, "write"_a);
  nb::class_<Elements>(module, "_Source", nb::is_final())
      .def(
          "__init__",
          [](Elements* self, nb::handle array) { new (self) Elements(elements_of(array)); },
          "array"_a.none());
  bind_loads(module, type);
  module.def("_open_storages", open_storages, "path"_a, "dtype"_a.none(), "keep"_a);
  module.def("_save", save_arrays);
  module.def("_save_file", save_file);
  module.def("_save_async", start_save);
}

}  // namespace tonnage::python
