// Loads checkpoints: into Arrays, and into memory that another library allocates.
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/process.hpp>

#include "bindings.hpp"
#include "file_options.hpp"
#include "jobs.hpp"

namespace tonnage::python {
namespace {

using LoadSteps = detail::CheckpointAccess;

/// One of the library's objects that reads ahead, with the stream that it uses meanwhile.
template <class Reader>
struct Streaming {
  explicit Streaming(nb::handle given) : stream(nb::borrow(given)), order(given) {}
  Streaming(const Streaming&) = delete;
  Streaming& operator=(const Streaming&) = delete;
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
  options.only = only_of(given["only"]);
  options.mmap = is_true(given["mmap"]);
  options.key = optional_text(given.get("key", nb::none()), "key");
  options.dequantize = is_true(given["dequantize"]);
  return options;
}

auto load_all(const Checkpoint& checkpoint, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const LoadOptions options = load_options_of(given, order.get());
  nb::dict loaded;
  for (const auto& [name, array] :
       unlocked([&] { return LoadSteps::load_in_order(checkpoint, options); })) {
    loaded[to_text(name)] = wrap(array);
  }
  return nb::typed<nb::dict, nb::str, ArrayObject>(loaded);
}

JobObject start_load(nb::handle path, const nb::kwargs& given) {
  const StreamArgument order(given["stream"]);
  const LoadOptions options = load_options_of(given, order.get());
  const auto file = to_path(path);
  std::vector<TensorInfo> tensors;
  const LoadJob job = unlocked([&] { return detail::load_async(file, options, tensors); });
  const auto in_order = [job, tensors] {
    const std::map<std::string, Array> arrays = job.result();
    nb::dict loaded;
    for (const TensorInfo& tensor : tensors) {
      if (const auto found = arrays.find(tensor.name); found != arrays.end()) {
        loaded[to_text(tensor.name)] = wrap(found->second);
      }
    }
    return nb::object(loaded);
  };
  return {job, in_order};
}

Streaming<Items>* start_items(const Checkpoint& checkpoint, const nb::kwargs& given) {
  auto items = std::make_unique<Streaming<Items>>(given["stream"]);
  const LoadOptions options = load_options_of(given, items->order.get());
  items->reader = unlocked([&] { return checkpoint.items(options); });
  return items.release();
}

std::optional<Parts> next_item(Streaming<Items>& self) {
  const std::optional<Item> item = unlocked([&] { return self.reader.value().next(); });
  return item ? std::optional<Parts>(nb::make_tuple(to_text(item->first), wrap(item->second)))
              : std::nullopt;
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

Names plan_dtypes(const Checkpoint& checkpoint, nb::handle dtype, nb::handle keep) {
  nb::list names;
  for (const DType each :
       LoadSteps::plan_dtypes(checkpoint, optional_dtype(dtype), patterns_of(keep))) {
    names.append(from_dtype(each));
  }
  return names;
}

auto map_tensors(const Checkpoint& checkpoint, const nb::list& dtypes) {
  const auto arrays = LoadSteps::map(checkpoint, dtypes_of(checkpoint, dtypes));
  nb::dict by_number;
  for (std::size_t at = 0; at < arrays.size(); ++at) {
    if (const std::optional<Array>& array = arrays[at]) {
      by_number[nb::int_(at)] = wrap(array->storage(), Layout::row_major(array->shape()));
    }
  }
  return nb::typed<nb::dict, int, ArrayObject>(by_number);
}

detail::LoadPlan plan_of(const Checkpoint& checkpoint, const nb::list& tensors,
                         const nb::list& dtypes, nb::handle device, const Stream& stream) {
  detail::LoadPlan plan{
      {}, dtypes_of(checkpoint, dtypes), detail::resolve(to_device(device)), stream};
  for (const nb::handle tensor : tensors) {
    plan.tensors.push_back(to_size(tensor, "a tensor's number"));
  }
  return plan;
}

/// `function` takes a list of tensors' numbers, gives their addresses, and keeps their memory.
detail::Allocate allocate_with(nb::handle function) {
  return [function, owner = own(function)](std::span<const std::size_t> tensors) {
    const Locked scope;
    nb::list numbers;
    for (const std::size_t tensor : tensors) {
      numbers.append(tensor);
    }
    std::vector<void*> memory;
    for (const nb::handle address : function(numbers)) {
      memory.push_back(to_pointer(address));
    }
    return memory;
  };
}

void load_planned(const Checkpoint& checkpoint, const nb::list& tensors, const nb::list& dtypes,
                  nb::handle device, nb::handle stream, nb::handle allocate, nb::handle progress,
                  nb::handle on_overflow) {
  const StreamArgument order(stream);
  const detail::LoadPlan plan = plan_of(checkpoint, tensors, dtypes, device, order.get());
  const detail::Allocate make = allocate_with(allocate);
  const Progress report = Callbacks().progress(progress);
  const OverflowHandler handler = Callbacks().text_handler(on_overflow);
  unlocked([&] {
    LoadSteps::require_room(checkpoint, plan);
    detail::load_planned(checkpoint, plan, make, report, handler);
  });
}

Streaming<detail::ReadAhead>* read_ahead(const Checkpoint& checkpoint, const nb::list& tensors,
                                         const nb::list& dtypes, nb::handle device,
                                         nb::handle stream, nb::handle allocate) {
  auto ahead = std::make_unique<Streaming<detail::ReadAhead>>(stream);
  ahead->reader.emplace(checkpoint,
                        plan_of(checkpoint, tensors, dtypes, device, ahead->order.get()),
                        allocate_with(allocate));
  return ahead.release();
}

/// Reads to contiguous memory that the caller has made, and returns the losses for `judge`. Each
/// part is a tensor's number, an address, and None or a slice's three numbers.
nb::bytes read_share(const Checkpoint& checkpoint, const nb::list& parts, const nb::list& dtypes,
                     nb::handle device, nb::handle stream) {
  const StreamArgument order(stream);
  const Device place = to_device(device);
  std::vector<ReadRequest> requests;
  for (const nb::handle part : parts) {
    const std::size_t number = to_size(part[0], "a tensor's number");
    const TensorInfo& tensor = checkpoint.tensors().at(number);
    const std::optional<Slice> slice = slice_of(part[2]);
    std::size_t size = tensor.nbytes / element_size(tensor.dtype);
    if (slice && size != 0) {
      size = size / tensor.shape.at(slice->axis) * (slice->end - slice->begin);
    }
    requests.push_back(
        {tensor.name, Span(to_pointer(part[1]), size, to_dtype(dtypes[number]), place), slice});
  }
  const ReadOptions options{.stream = order.get(), .progress = Callbacks().progress(nb::none())};
  const auto losses =
      unlocked([&] { return LoadSteps::read_watched(checkpoint, requests, options); });
  return nb::bytes(losses.data(), losses.size() * sizeof(detail::ConversionLosses));
}

void check_tensors(const Checkpoint& checkpoint, const nb::list& numbers) {
  std::vector<std::size_t> tensors;
  for (const nb::handle number : numbers) {
    tensors.push_back(to_size(number, "a tensor's number"));
  }
  unlocked([&] { LoadSteps::check(checkpoint, tensors); });
}

/// `reads` holds what `read_share` returned, in this process or in others.
void judge(const Checkpoint& checkpoint, const nb::list& dtypes, const nb::list& reads,
           nb::handle on_overflow) {
  std::vector<detail::ConversionLosses> losses(checkpoint.tensors().size());
  for (const nb::handle read : reads) {
    const auto bytes = nb::cast<nb::bytes>(read);
    for (std::size_t at = 0; at < std::min(losses.size(), bytes.size() / sizeof(losses[0])); ++at) {
      losses[at] |= static_cast<const detail::ConversionLosses*>(bytes.data())[at];
    }
  }
  const std::vector<DType> loaded = dtypes_of(checkpoint, dtypes);
  const OverflowHandler handler = Callbacks().text_handler(on_overflow);
  unlocked([&] { LoadSteps::check_losses(checkpoint, loaded, losses, handler); });
}

}  // namespace

void bind_loads(nb::module_& module, nb::class_<Checkpoint>& type) {
  nb::class_<Streaming<Items>>(module, "_Items", nb::is_final()).def("next", next_item);
  nb::class_<Streaming<detail::ReadAhead>>(module, "_ReadAhead", nb::is_final())
      .def("next", [](Streaming<detail::ReadAhead>& self) {
        unlocked([&] { self.reader.value().next(); });
      });
  type.def("load", load_all)
      .def("items", start_items)
      .def("plan_dtypes", plan_dtypes, "dtype"_a.none(), "keep"_a)
      .def("map", map_tensors, "dtypes"_a)
      .def(
          "require_room",
          [](const Checkpoint& self, const nb::list& tensors, const nb::list& dtypes,
             nb::handle device) {
            LoadSteps::require_room(self, plan_of(self, tensors, dtypes, device, {}));
          },
          "tensors"_a, "dtypes"_a, "device"_a)
      .def("load_planned", load_planned, "tensors"_a, "dtypes"_a, "device"_a, "stream"_a.none(),
           "allocate"_a, "progress"_a.none(), "on_overflow"_a.none())
      .def("read_ahead", read_ahead, "tensors"_a, "dtypes"_a, "device"_a, "stream"_a.none(),
           "allocate"_a)
      .def("read_share", read_share, "parts"_a, "dtypes"_a, "device"_a, "stream"_a.none())
      .def("check", check_tensors, "tensors"_a)
      .def("judge", judge, "dtypes"_a, "reads"_a, "on_overflow"_a.none());
  module.def("_load_async", start_load);
}

}  // namespace tonnage::python
