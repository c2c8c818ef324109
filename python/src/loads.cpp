// Loads checkpoints: into Arrays, and into memory that another library allocates.
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/residency_access.hpp>
#include <tonnage/loader.hpp>

#include "bindings.hpp"
#include "copies.hpp"
#include "file_options.hpp"
#include "jobs.hpp"
#include "remote.hpp"

namespace tonnage::python {
namespace {

using SharedLoad = detail::CheckpointAccess;
using Numbers = std::vector<std::size_t>;

/// One of the library's objects that reads ahead, with the stream that it uses meanwhile.
template <class Reader>
struct Streaming : detail::Immovable {
  explicit Streaming(nb::handle given) : stream(nb::borrow(given)), order(given) {}
  ~Streaming() {
    unlocked([&] { reader.reset(); });  // It waits for its jobs.
  }

  nb::object stream;
  StreamArgument order;
  std::optional<Reader> reader;
};

LoadOptions load_options_of(const nb::kwargs& given, const Stream& stream) {
  auto options = options_of<LoadOptions>(given, stream);
  options.device = to_device(given["device"]);
  options.only = unless_none(given["only"], patterns_of);
  options.mmap = is_true(given["mmap"]);
  options.key = optional_text(given.get("key", nb::none()), "key");
  options.dequantize = is_true(given["dequantize"]);
  return options;
}

/// An Array, or a Packed for a weight that was loaded as its packed form.
nb::object loaded_as(const TensorInfo& tensor, const Array& array) {
  return tensor.packing ? nb::cast(Packed(array.storage(), tensor.packing)) : wrap(array);
}

/// The checkpoint as a load with the option `dequantize` lists it.
Checkpoint listed_for(const Checkpoint& checkpoint, const LoadOptions& options,
                      const nb::kwargs& given) {
  const bool packs = is_true(given["packs"]);
  return interruptible([&] {
    return packs                ? detail::list_packed(checkpoint, options.dtype, options.keep)
           : options.dequantize ? checkpoint.dequantized()
                                : checkpoint;
  });
}

auto in_order(const std::map<std::string, Array>& arrays, std::span<const TensorInfo> tensors) {
  nb::dict loaded;
  for (const TensorInfo& tensor : tensors) {
    loaded[to_text(tensor.name)] = loaded_as(tensor, arrays.at(tensor.name));
  }
  return nb::typed<nb::dict, nb::str, nb::any>(loaded);
}

auto load_all(const Checkpoint& checkpoint, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const LoadOptions options = load_options_of(given, order.get());
  const Checkpoint listed = listed_for(checkpoint, options, given);
  const auto [selected, arrays] = unlocked([&] { return detail::load_in_order(listed, options); });
  nb::dict loaded;
  for (std::size_t at = 0; at < arrays.size(); ++at) {
    const TensorInfo& tensor = selected.tensors()[at];
    loaded[to_text(tensor.name)] = loaded_as(tensor, arrays[at]);
  }
  return nb::typed<nb::dict, nb::str, nb::any>(loaded);
}

/// `allocate` takes a tensor's row, and gives an array that it keeps.
void load_into(const Checkpoint& checkpoint, nb::handle allocate, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const LoadOptions options = load_options_of(given, order.get());
  Destinations written;
  std::vector<Elements> made;
  const auto allocate_view = [&](const TensorInfo& tensor) -> Operand {
    {
      const Locked scope;
      made.push_back(written.add(allocate(row_of(tensor))));
    }
    made.back().outlives_the_work = true;
    return Participants(order.get()).add(made.back());
  };
  written.write([&] { unlocked([&] { checkpoint.load_into(allocate_view, options); }); });
}

JobObject start_load(nb::handle path, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  LoadOptions options = load_options_of(given, order.get());
  options.remote = to_remote(path, given["remote"]);
  std::vector<TensorInfo> tensors;
  const bool packs = is_true(given["packs"]);
  const LoadJob job = with_source(
      path, [&](const auto& from) { return detail::load_async(from, options, packs, tensors); });
  return {job, [job, tensors] { return nb::object(in_order(job.result(), tensors)); }};
}

struct ListedItems {
  Checkpoint listed;
  Items items;
};

Streaming<ListedItems>* start_items(const Checkpoint& checkpoint, const nb::kwargs& given) {
  auto items = std::make_unique<Streaming<ListedItems>>(given["stream"]);
  const LoadOptions options = load_options_of(given, items->order.get());
  const Checkpoint listed = listed_for(checkpoint, options, given);
  items->reader = interruptible([&] { return ListedItems{listed, listed.items(options)}; });
  return items.release();
}

std::optional<Parts> next_item(Streaming<ListedItems>& self) {
  auto& [listed, items] = self.reader.value();
  const std::optional<Item> item = unlocked([&items = items] { return items.next(); });
  if (!item) {
    return std::nullopt;
  }
  return nb::make_tuple(to_text(item->first), loaded_as(listed.tensor(item->first), item->second));
}

/// For each weight that can stay packed, the bytes that it then takes.
auto packed_sizes(const Checkpoint& checkpoint) {
  const Checkpoint listed = interruptible([&] { return detail::list_packed(checkpoint); });
  nb::dict sizes;
  for (const TensorInfo& tensor : listed.tensors()) {
    if (tensor.packing) {
      sizes[to_text(tensor.name)] = tensor.nbytes;
    }
  }
  return nb::typed<nb::dict, nb::str, int>(sizes);
}

std::vector<DType> dtypes_of(const Checkpoint& checkpoint, const nb::list& names) {
  std::vector<DType> dtypes;
  nb::object last;  // Most tensors have the dtype of the one before.
  for (std::size_t at = 0; at < checkpoint.tensors().size(); ++at) {
    nb::object name = names[at];
    dtypes.push_back(name.is(last) ? dtypes.back() : to_dtype(name));
    last = std::move(name);
  }
  return dtypes;
}

std::vector<DType> plan_dtypes(const Checkpoint& checkpoint, nb::handle dtype, nb::handle keep) {
  return checkpoint.loaded_dtypes(optional_dtype(dtype), patterns_of(keep));
}

auto map_tensors(const Checkpoint& checkpoint, const nb::list& dtypes) {
  const std::vector<DType> wanted = dtypes_of(checkpoint, dtypes);
  const auto arrays = unlocked([&] { return checkpoint.map(wanted); });
  nb::dict by_number;
  for (std::size_t at = 0; at < arrays.size(); ++at) {
    if (const std::optional<Array>& array = arrays[at]) {
      by_number[nb::int_(at)] = wrap(array->storage(), Layout::row_major(array->shape()));
    }
  }
  return nb::typed<nb::dict, int, ArrayObject>(by_number);
}

/// `dtypes` has a name for each of the checkpoint's tensors, and `tensors` the numbers of some.
std::vector<LoadRequest> requests_of(const Checkpoint& checkpoint, const Numbers& tensors,
                                     const nb::list& dtypes) {
  const std::vector<DType> loaded = dtypes_of(checkpoint, dtypes);
  std::vector<LoadRequest> requests;
  requests.reserve(tensors.size());
  for (const std::size_t number : tensors) {
    requests.push_back({number, loaded.at(number)});
  }
  return requests;
}

nb::list numbers_of(std::span<const LoadRequest> requests) {
  nb::list numbers;
  for (const LoadRequest& request : requests) {
    numbers.append(request.tensor);
  }
  return numbers;
}

/// `results` is a tonnage._frameworks.Results, whose arrays are plain, so their addresses say all.
Streaming<Loader>* make_loader(const Checkpoint& checkpoint, const Numbers& tensors,
                               const nb::list& dtypes, nb::handle results,
                               const nb::kwargs& given) {
  auto loader = std::make_unique<Streaming<Loader>>(given["stream"]);
  const Device device = to_device(given["device"]);
  const Owner owner = own(results);
  const auto allocate = [checkpoint, device, results,
                         owner](std::span<const LoadRequest> requests) {
    const Locked scope;
    const nb::list addresses(results.attr("allocate")(numbers_of(requests)));
    std::vector<Operand> memory;
    memory.reserve(requests.size());
    for (const auto& [number, dtype] : requests) {
      const TensorInfo& tensor = checkpoint.tensors()[number];
      memory.emplace_back(Span(to_pointer(addresses[memory.size()]),
                               tensor.nbytes / element_size(tensor.dtype), dtype, device));
    }
    return memory;
  };
  const auto drop = [results, owner](std::span<const LoadRequest> requests) {
    const Locked scope;
    results.attr("drop")(numbers_of(requests));
  };
  loader->reader.emplace(checkpoint, requests_of(checkpoint, tensors, dtypes), allocate,
                         LoaderOptions{device, loader->order.get(), to_progress(given["progress"]),
                                       to_handler<std::string>(given["on_overflow"]), false, drop});
  return loader.release();
}

/// Reads to contiguous memory that the caller has made, and returns the losses for `check_losses`.
/// Each part is a tensor's number, an address, a count of elements, and None or a slice's three
/// numbers.
nb::bytes read_share(const Checkpoint& checkpoint, const nb::list& parts, const nb::list& dtypes,
                     nb::handle device, nb::handle stream) {
  const StreamArgument order(stream);
  const Device place = to_device(device);
  std::vector<ReadRequest> requests;
  for (const nb::handle part : parts) {
    const std::size_t number = to_size(part[0], "a tensor's number");
    const Span dst(to_pointer(part[1]), to_size(part[2], "a count"), to_dtype(dtypes[number]),
                   place);
    requests.push_back({checkpoint.tensors().at(number).name, dst, unless_none(part[3], to_slice)});
  }
  const ReadOptions options{.stream = order.get(), .progress = to_progress(nb::none())};
  const auto losses =
      interruptible([&] { return SharedLoad::read_watched(checkpoint, requests, options); });
  return nb::bytes(losses.data(), losses.size() * sizeof(detail::ConversionLosses));
}

void check_tensors(const Checkpoint& checkpoint, const Numbers& tensors) {
  interruptible([&] { SharedLoad::check(checkpoint, tensors); });
}

/// `reads` holds what `read_share` returned, in this process or in others.
void check_losses(const Checkpoint& checkpoint, const nb::list& dtypes, const nb::list& reads,
                  nb::handle on_overflow) {
  std::vector<detail::ConversionLosses> losses(checkpoint.tensors().size());
  for (const nb::handle read : reads) {
    const auto bytes = nb::cast<nb::bytes>(read);
    for (std::size_t at = 0; at < std::min(losses.size(), bytes.size() / sizeof(losses[0])); ++at) {
      losses[at] |= static_cast<const detail::ConversionLosses*>(bytes.data())[at];
    }
  }
  const std::vector<DType> loaded = dtypes_of(checkpoint, dtypes);
  const OverflowHandler handler = to_handler<std::string>(on_overflow);
  unlocked([&] { SharedLoad::check_losses(checkpoint, loaded, losses, handler); });
}

}  // namespace

void bind_loads(nb::module_& module, nb::class_<Checkpoint>& type) {
  nb::class_<Streaming<ListedItems>>(module, "_Items", nb::is_final()).def("next", next_item);
  nb::class_<Streaming<Loader>>(module, "_Loader", nb::is_final())
      .def("load",
           [](Streaming<Loader>& self) { interruptible([&] { self.reader.value().load(); }); })
      .def("take", [](Streaming<Loader>& self, std::size_t request) {
        interruptible([&] { self.reader.value().take(request); });
      });
  type.def("load", load_all)
      .def("load_into", load_into)
      .def("items", start_items)
      .def("packed_sizes", packed_sizes)
      .def("loader", make_loader)
      .def("plan_dtypes", plan_dtypes, "dtype"_a.none(), "keep"_a)
      .def("map", map_tensors, "dtypes"_a)
      .def(
          "require_room",
          [](const Checkpoint& self, const Numbers& tensors, const nb::list& dtypes,
             nb::handle device) {
            SharedLoad::require_room(self, requests_of(self, tensors, dtypes), to_device(device));
          },
          "tensors"_a, "dtypes"_a, "device"_a)
      .def("read_share", read_share, "parts"_a, "dtypes"_a, "device"_a, "stream"_a.none())
      .def("check", check_tensors, "tensors"_a)
      .def("check_losses", check_losses, "dtypes"_a, "reads"_a, "on_overflow"_a.none());
  module.def("_load_async", start_load);
}

}  // namespace tonnage::python
