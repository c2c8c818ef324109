// The public loads: at once, in the background, tensor by tensor, and into the caller's memory.
#include <fmt/format.h>

#include <algorithm>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/residency_access.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/wait_hook.hpp>
#include <tuple>

#include "checkpoint/conversion.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/read_ahead.hpp"
#include "memory/defaults.hpp"
#include "memory/pool.hpp"

namespace tonnage {

using detail::CheckpointAccess;

namespace checkpoint {

namespace {

Checkpoint as_loaded(const Checkpoint& checkpoint, const LoadOptions& options) {
  const Checkpoint all = options.dequantize ? checkpoint.dequantized() : checkpoint;
  return options.only ? all.select(*options.only, or_ignored(options.on_warning)) : all;
}

LoaderOptions loader_options(const LoadOptions& options) {
  return {options.device, options.stream, options.progress, options.on_overflow, options.direct_io};
}

}  // namespace

/// The arrays of one load, and the driver that fills those that are neither mapped nor tied.
struct Loading : detail::Immovable {
  /// A load that hands its arrays out one at a time can't keep any for a tie.
  enum class Ties { shared, copied };

  Loading(const Checkpoint& from, const LoadOptions& options, Ties tied = Ties::shared)
      : source(as_loaded(from, options)) {
    const std::vector<DType> dtypes = source.loaded_dtypes(options.dtype, options.keep);
    if (const Device device = detail::resolve(options.device);
        options.mmap && device != Device::cpu()) {
      throw ValueError(fmt::format("{}: mmap gives arrays on cpu, and can't load to {}",
                                   contents().name, device.name()));
    }
    arrays = options.mmap ? source.map(dtypes) : std::vector<std::optional<Array>>(dtypes.size());
    if (tied == Ties::shared) {
      ties = source.ties(dtypes);
    }
    std::vector<LoadRequest> requests;
    for (std::size_t tensor = 0; tensor < arrays.size(); ++tensor) {
      if (!arrays[tensor] && (ties.empty() || ties[tensor] == tensor)) {
        requests.push_back({tensor, dtypes[tensor]});
      }
    }
    driver.emplace(
        CheckpointAccess::contents_of(source), std::move(requests),
        [this](std::span<const LoadRequest> some) { return allocate(some); },
        loader_options(options));
  }

  const checkpoint::Contents& contents() const { return *CheckpointAccess::contents_of(source); }

  void map_ahead(std::span<const LoadRequest> requests) const {
    const LoaderOptions& options = driver->options();
    const auto pool = std::dynamic_pointer_cast<memory::PagePool>(
        memory::borrow_default_allocator(options.device));
    if (pool && options.device.is_cuda()) {
      std::vector<std::size_t> sizes;
      for (const auto& [tensor, dtype] : requests) {
        sizes.push_back(loaded_bytes(source.tensors()[tensor], dtype));
      }
      pool->map_ahead(sizes, contents().bytes, options.stream);
    }
  }

  /// Makes all of the arrays, or none.
  std::vector<Operand> allocate(std::span<const LoadRequest> requests) {
    map_ahead(requests);
    const LoaderOptions& options = driver->options();
    std::vector<Array> made;
    std::vector<Operand> memory;
    made.reserve(requests.size());
    memory.reserve(requests.size());
    for (const auto& [tensor, dtype] : requests) {
      const TensorInfo& info = source.tensors()[tensor];
      Array array(info.shape, dtype, options.device, options.stream);
      memory.emplace_back(Span(array.data(), array.size(), dtype, options.device));
      made.push_back(info.encoding().is_plain
                         ? std::move(array)
                         : Array(array, info.shape_of_numbers(), info.encoding()));
    }
    for (std::size_t at = 0; at < requests.size(); ++at) {
      arrays[requests[at].tensor] = std::move(made[at]);
    }
    return memory;
  }

  std::map<std::string, Array> by_name() const {
    std::map<std::string, Array> named;
    for (std::size_t tensor = 0; tensor < arrays.size(); ++tensor) {
      named.emplace(source.tensors()[tensor].name, arrays[ties[tensor]].value());
    }
    return named;
  }

  Checkpoint source;
  std::vector<std::optional<Array>> arrays;
  /// Empty if ties are copied.
  std::vector<std::size_t> ties;
  std::optional<Driver> driver;
};

}  // namespace checkpoint

using checkpoint::Loading;

namespace {

/// Opens the checkpoint, and clears `options.only`, which is now applied.
template <class PathOrSource>
Checkpoint open_for(const PathOrSource& path, LoadOptions& options) {
  return Checkpoint(path,
                    {options.variant, options.on_warning, std::exchange(options.only, std::nullopt),
                     options.key, options.dequantize, false, options.remote});
}

}  // namespace

std::vector<DType> Checkpoint::loaded_dtypes(std::optional<DType> dtype,
                                             const std::vector<std::string>& keep) const {
  return checkpoint::choose_dtypes(tensors(), dtype, keep, contents_->all_tensors());
}

// Tied tensors are the same view of the same storage.
std::vector<std::size_t> Checkpoint::ties(std::span<const DType> dtypes) const {
  checkpoint::check_dtype_count(*contents_, dtypes);
  std::vector<std::size_t> ties;
  std::map<std::tuple<std::size_t, std::uint64_t, std::size_t>, std::size_t> first_at;
  for (std::size_t at = 0; at < tensors().size(); ++at) {
    const formats::Place& place = contents_->places[at];
    const TensorInfo& tensor = tensors()[at];
    const std::size_t first =
        place.storage ? first_at.emplace(std::tuple(place.file, place.offset, tensor.nbytes), at)
                            .first->second
                      : at;
    const TensorInfo& other = tensors()[first];
    const bool is_tied = first != at && place.layout == contents_->places[first].layout &&
                         tensor.shape == other.shape && &tensor.encoding() == &other.encoding() &&
                         (dtypes.empty() || dtypes[at] == dtypes[first]);
    ties.push_back(is_tied ? first : at);
  }
  return ties;
}

std::map<std::string, Array> Checkpoint::load(const LoadOptions& options) const {
  Loading loading(*this, options);
  loading.driver->run();
  return loading.by_name();
}

LoadJob Checkpoint::load_async(const LoadOptions& options) const {
  const auto loading = std::make_shared<Loading>(*this, options);
  const auto arrays = std::make_shared<std::map<std::string, Array>>();
  const Job job = checkpoint::Driver::start({loading, &*loading->driver},
                                            [loading, arrays] { *arrays = loading->by_name(); });
  job.report_to(options.on_warning);
  return {job, arrays};
}

void Checkpoint::load_into(const std::function<Operand(const TensorInfo&)>& allocate,
                           const LoadOptions& options) const {
  if (options.mmap || !allocate) {
    throw ValueError(contents_->name +
                     ": load_into needs a function that allocates, and can't take mmap");
  }
  const Checkpoint source = checkpoint::as_loaded(*this, options);
  std::vector<LoadRequest> requests;
  for (const DType dtype : source.loaded_dtypes(options.dtype, options.keep)) {
    requests.push_back({requests.size(), dtype});
  }
  const auto allocate_each = [&](std::span<const LoadRequest> some) {
    std::vector<Operand> made;
    for (const auto& [tensor, dtype] : some) {
      TensorInfo loaded = source.tensors()[tensor];
      loaded.nbytes = checkpoint::loaded_bytes(loaded, dtype);
      loaded.dtype = dtype;
      made.push_back(allocate(loaded));
    }
    return made;
  };
  Loader(source, std::move(requests), allocate_each, checkpoint::loader_options(options)).load();
}

struct Items::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : loading(checkpoint, options, Loading::Ties::copied),
        meter(loading.contents().name + ": the read", loading.driver->options().progress,
              loading.contents().bytes),
        ahead(*loading.driver, checkpoint::ReadAhead::Orders::of_requests) {}

  Item next() {
    const std::size_t tensor = taken++;
    if (const auto requests = loading.driver->requests();
        read < requests.size() && requests[read].tensor == tensor) {
      ahead.take(read++);
    }
    const TensorInfo& info = loading.source.tensors()[tensor];
    done += info.nbytes;
    return {info.name, std::exchange(loading.arrays[tensor], std::nullopt).value()};
  }

  Loading loading;
  transfer::Meter meter;
  checkpoint::ReadAhead ahead;  // It ends first, as its jobs write the arrays.
  /// The tensors that have been handed out, those of them that were read, and all their bytes.
  std::size_t taken = 0;
  std::size_t read = 0;
  std::size_t done = 0;
};

Items::Items(std::unique_ptr<State> state) : state_(std::move(state)) {}
Items::Items(Items&&) noexcept = default;
Items& Items::operator=(Items&&) noexcept = default;
Items::~Items() = default;

// The state goes with an error, and with the end.
std::optional<Item> Items::next() {
  std::unique_ptr<State> state = std::move(state_);
  if (!state) {
    return std::nullopt;
  }
  if (state->taken == state->loading.arrays.size()) {
    state->meter.finish();
    return std::nullopt;
  }
  state->meter.tell(state->done);
  const detail::WaitHook hook([&state] { state->meter.tell(state->done); });
  Item item = state->next();
  state_ = std::move(state);
  return item;
}

Items Checkpoint::items(const LoadOptions& options) const {
  return Items(std::make_unique<Items::State>(*this, options));
}

std::map<std::string, Array> load(const std::filesystem::path& path, const LoadOptions& options) {
  LoadOptions rest = options;
  return open_for(path, rest).load(rest);
}

std::map<std::string, Array> load(const Source& source, const LoadOptions& options) {
  LoadOptions rest = options;
  return open_for(source, rest).load(rest);
}

LoadJob load_async(const std::filesystem::path& path, const LoadOptions& options) {
  std::vector<TensorInfo> tensors;
  return detail::load_async(path, options, false, tensors);
}

namespace detail {

std::pair<Checkpoint, std::vector<Array>> load_in_order(const Checkpoint& checkpoint,
                                                        const LoadOptions& options) {
  Loading loading(checkpoint, options);
  loading.driver->run();
  std::vector<Array> arrays;
  arrays.reserve(loading.ties.size());
  for (const std::size_t first : loading.ties) {
    arrays.push_back(first < arrays.size() ? arrays[first]
                                           : std::move(loading.arrays[first]).value());
  }
  return {loading.source, std::move(arrays)};
}

LoadJob load_async(const std::variant<std::filesystem::path, Source>& from,
                   const LoadOptions& options, bool packs, std::vector<TensorInfo>& tensors) {
  const Source* const source = std::get_if<Source>(&from);
  const std::string name = source != nullptr
                               ? printable(source->name)
                               : os::checked_name(std::get<std::filesystem::path>(from));
  const auto failed = [&] {
    const LoadJob job(failed_job(name + ": the load"), nullptr);
    job.report_to(options.on_warning);
    return job;
  };
  try {
    LoadOptions rest = options;
    const Checkpoint opened =
        std::visit([&](const auto& each) { return open_for(each, rest); }, from);
    const Checkpoint checkpoint = packs ? list_packed(opened, rest.dtype, rest.keep) : opened;
    tensors = checkpoint.tensors();
    return checkpoint.load_async(rest);
  } catch (const SystemError&) {
    return failed();
  } catch (const FormatError&) {
    return failed();
  }
}

}  // namespace detail
}  // namespace tonnage
