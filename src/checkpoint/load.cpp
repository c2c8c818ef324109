// The public loads: at once, in the background, and tensor by tensor.
#include <fmt/format.h>

#include <algorithm>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/sizes.hpp>

#include "checkpoint/conversion.hpp"
#include "checkpoint/parts.hpp"
#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "memory/host_budget.hpp"
#include "memory/pool.hpp"
#include "transfer/job.hpp"

namespace tonnage {

using detail::CheckpointAccess;

namespace checkpoint {

namespace {

Checkpoint as_loaded(Checkpoint checkpoint, const LoadOptions& options) {
  if (options.dequantize) {
    checkpoint = CheckpointAccess::decode(checkpoint);
  }
  return options.only
             ? CheckpointAccess::select(checkpoint, *options.only, true, options.on_warning)
             : checkpoint;
}

}  // namespace

/// The plan of one load, and the arrays that it has made so far.
struct Loading {
  /// A load that hands its arrays out one at a time can't keep any for a tie.
  enum class Ties { shared, copied };

  Loading(const Checkpoint& from, const LoadOptions& given, Ties tied = Ties::shared)
      : source(as_loaded(from, given)),
        options(given),
        plan{{},
             CheckpointAccess::plan_dtypes(source, given.dtype, given.keep),
             detail::resolve(given.device),
             given.stream,
             given.direct_io} {
    detail::refuse_capture(options.stream, "a load from a file");
    if (options.mmap && plan.device != Device::cpu()) {
      throw ValueError(fmt::format("{}: mmap gives arrays on cpu, and can't load to {}",
                                   contents().name, plan.device.name()));
    }
    arrays = options.mmap ? CheckpointAccess::map(source, plan.dtypes)
                          : std::vector<std::optional<Array>>(plan.dtypes.size());
    if (tied == Ties::shared) {
      ties = CheckpointAccess::ties(source, plan.dtypes);
    }
    for (std::size_t tensor = 0; tensor < arrays.size(); ++tensor) {
      if (!arrays[tensor] && !ties.contains(tensor)) {
        plan.tensors.push_back(tensor);
      }
    }
  }
  Loading(const Loading&) = delete;
  Loading& operator=(const Loading&) = delete;
  ~Loading() = default;

  const checkpoint::Contents& contents() const { return *CheckpointAccess::contents_of(source); }

  void map_ahead(std::span<const std::size_t> tensors) const {
    const auto pool =
        std::dynamic_pointer_cast<memory::PagePool>(memory::borrow_default_allocator(plan.device));
    if (pool && plan.device.is_cuda()) {
      std::vector<std::size_t> sizes;
      for (const std::size_t tensor : tensors) {
        sizes.push_back(checkpoint::loaded_bytes(source.tensors()[tensor], plan.dtypes[tensor]));
      }
      pool->map_ahead(sizes, contents().bytes, plan.stream);
    }
  }

  /// It makes all of the arrays, or none.
  std::vector<void*> allocate(std::span<const std::size_t> tensors) {
    map_ahead(tensors);
    std::vector<Array> made;
    std::vector<void*> memory;
    made.reserve(tensors.size());
    for (const std::size_t tensor : tensors) {
      const TensorInfo& info = source.tensors()[tensor];
      Array array(info.shape, plan.dtypes[tensor], plan.device, plan.stream);
      memory.push_back(array.data());
      made.push_back(info.encoding().is_plain
                         ? std::move(array)
                         : Array(array, info.shape_of_numbers(), info.encoding()));
    }
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      arrays[tensors[at]] = std::move(made[at]);
    }
    return memory;
  }

  detail::Allocate allocator() {
    return [this](std::span<const std::size_t> tensors) { return allocate(tensors); };
  }

  Item take(std::size_t tensor) {
    return {source.tensors()[tensor].name, std::exchange(arrays[tensor], std::nullopt).value()};
  }

  std::vector<Item> take_all() {
    for (const auto& [tensor, first] : ties) {
      arrays[tensor] = arrays[first];
    }
    std::vector<Item> items;
    items.reserve(arrays.size());
    while (items.size() < arrays.size()) {
      items.push_back(take(items.size()));
    }
    return items;
  }

  Checkpoint source;
  LoadOptions options;
  detail::LoadPlan plan;
  std::vector<std::optional<Array>> arrays;
  std::map<std::size_t, std::size_t> ties;
};

}  // namespace checkpoint

using checkpoint::Loading;

namespace {

std::map<std::string, Array> by_name(std::vector<Item> items) {
  return {std::move_iterator(items.begin()), std::move_iterator(items.end())};
}

/// The options then lack what the open has done.
Checkpoint open_for(const std::filesystem::path& path, LoadOptions& options) {
  return Checkpoint(path,
                    {options.variant, options.on_warning, std::exchange(options.only, std::nullopt),
                     options.key, options.dequantize});
}

}  // namespace

std::vector<Item> CheckpointAccess::load_in_order(const Checkpoint& checkpoint,
                                                  const LoadOptions& options) {
  Loading loading(checkpoint, options);
  require_room(loading.source, loading.plan);
  load_planned(loading.source, loading.plan, loading.allocator(), options.progress,
               options.on_overflow);
  return loading.take_all();
}

std::map<std::string, Array> Checkpoint::load(const LoadOptions& options) const {
  return by_name(CheckpointAccess::load_in_order(*this, options));
}

LoadJob Checkpoint::load_async(const LoadOptions& options) const {
  const auto loading = std::make_shared<Loading>(*this, options);
  CheckpointAccess::require_room(loading->source, loading->plan);
  detail::Operands operands(options.stream, detail::Operands::Use::background);
  const auto reading =
      checkpoint::prepare_part(loading->source.contents_, loading->plan, loading->plan.tensors,
                               loading->allocator(), operands);
  const auto arrays = std::make_shared<std::map<std::string, Array>>();
  const auto read = [loading, reading, arrays](const transfer::Report& to_job) {
    const LoadOptions& given = loading->options;
    const transfer::Report report = transfer::report_to_both(to_job, given.progress);
    transfer::Meter meter(loading->contents().name + ": the read", report, reading->bytes());
    meter.start();
    reading->run({.is_detached = true}, &meter, given.direct_io);
    CheckpointAccess::check_losses(loading->source, loading->plan.dtypes, reading->losses(),
                                   given.on_overflow);
    meter.finish();
    *arrays = by_name(loading->take_all());
  };
  const Job job = transfer::start_job(
      {contents_->name + ": the load", std::move(operands.preparation), {0, reading->bytes()}},
      read);
  job.report_to(options.on_warning);
  return {job, arrays};
}

struct Items::State {
  State(const Checkpoint& checkpoint, const LoadOptions& options)
      : loading(checkpoint, options, Loading::Ties::copied),
        meter(loading.contents().name + ": the read", loading.options.progress,
              loading.contents().bytes),
        ahead(loading.source, loading.plan, loading.allocator()) {}

  Item next() {
    const std::size_t tensor = taken++;
    const std::span<const TensorInfo> info(&loading.source.tensors()[tensor], 1);
    if (const std::vector<std::size_t>& planned = loading.plan.tensors;
        std::binary_search(planned.begin(), planned.end(), tensor)) {
      const detail::ConversionLosses losses = ahead.next();
      checkpoint::check_losses(loading.contents().name, info, {&loading.plan.dtypes[tensor], 1},
                               {&losses, 1}, loading.options.on_overflow);
    }
    done += info[0].nbytes;
    return loading.take(tensor);
  }

  Loading loading;
  transfer::Meter meter;
  detail::ReadAhead ahead;  // It ends first, as its jobs write the arrays.
  std::size_t taken = 0;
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

LoadJob load_async(const std::filesystem::path& path, const LoadOptions& options) {
  std::vector<TensorInfo> tensors;
  return detail::load_async(path, options, tensors);
}

namespace detail {

LoadJob load_async(const std::filesystem::path& path, const LoadOptions& options,
                   std::vector<TensorInfo>& tensors) {
  const auto failed = [&] {
    const LoadJob job(failed_job(os::checked_name(path) + ": the load"), nullptr);
    job.report_to(options.on_warning);
    return job;
  };
  try {
    LoadOptions rest = options;
    const Checkpoint checkpoint = open_for(path, rest);
    tensors = checkpoint.tensors();
    return checkpoint.load_async(rest);
  } catch (const SystemError&) {
    return failed();
  } catch (const FormatError&) {
    return failed();
  }
}

std::vector<DType> CheckpointAccess::plan_dtypes(const Checkpoint& checkpoint,
                                                 std::optional<DType> dtype,
                                                 const std::vector<std::string>& keep) {
  return checkpoint::choose_dtypes(checkpoint.tensors(), dtype, keep,
                                   checkpoint.contents_->all_tensors());
}

// Tied tensors are the same view of the same storage.
std::map<std::size_t, std::size_t> CheckpointAccess::ties(const Checkpoint& checkpoint,
                                                          std::span<const DType> dtypes) {
  const checkpoint::Contents& contents = *checkpoint.contents_;
  std::map<std::size_t, std::size_t> ties;
  std::map<std::tuple<std::size_t, std::uint64_t, std::size_t>, std::size_t> first_at;
  for (std::size_t at = 0; at < dtypes.size(); ++at) {
    const formats::Place& place = contents.places[at];
    const TensorInfo& tensor = contents.tensors[at];
    if (!place.storage) {
      continue;
    }
    const std::size_t first =
        first_at.emplace(std::tuple(place.file, place.offset, tensor.nbytes), at).first->second;
    const TensorInfo& other = contents.tensors[first];
    if (first != at && place.layout == contents.places[first].layout &&
        tensor.shape == other.shape && &tensor.encoding() == &other.encoding() &&
        dtypes[at] == dtypes[first]) {
      ties.emplace(at, first);
    }
  }
  return ties;
}

void CheckpointAccess::check(const Checkpoint& checkpoint, std::span<const std::size_t> tensors) {
  check_tensors(*checkpoint.contents_, tensors);
}

// The host gives pages only as they are written, and answers a lack of them with a kill.
void CheckpointAccess::require_room(const Checkpoint& checkpoint, const LoadPlan& plan) {
  if (plan.device.is_cuda()) {
    return;
  }
  std::size_t bytes = 0;
  for (const std::size_t tensor : plan.tensors) {
    bytes = std::min(
        bytes + checkpoint::loaded_bytes(checkpoint.tensors()[tensor], plan.dtypes[tensor]),
        max_bytes);
  }
  memory::require_host_memory(bytes, checkpoint.contents_->name + ": the load");
}

void CheckpointAccess::check_losses(const Checkpoint& checkpoint, std::span<const DType> dtypes,
                                    std::span<const ConversionLosses> losses,
                                    const OverflowHandler& on_overflow) {
  checkpoint::check_losses(checkpoint.contents_->name, checkpoint.tensors(), dtypes, losses,
                           on_overflow);
}

}  // namespace detail
}  // namespace tonnage
