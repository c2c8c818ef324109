#include "checkpoint/driver.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <set>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "core/stream_state.hpp"
#include "memory/host_budget.hpp"
#include "os/waiting.hpp"
#include "transfer/job.hpp"
#include "transfer/window_plan.hpp"

namespace tonnage::checkpoint {
namespace {

/// A smaller load is allocated before a job would have started.
constexpr std::size_t least_divided_bytes = 128 * detail::mib;
/// A tiny request counts as this much, so that a part has a bounded number of them.
constexpr std::size_t least_request_bytes = 16 * detail::kib;
/// The size of a read's parts, if the caller wants to hear of each request.
constexpr std::size_t reported_part_bytes = 64 * detail::mib;

/// Whether two tensors are views with gaps, such as columns, of the same range of a storage.
bool interleave(const Contents& contents, std::size_t first, std::size_t second) {
  const formats::Place& one = contents.places[first];
  const formats::Place& other = contents.places[second];
  if (!one.layout || !other.layout || !one.storage || one.storage != other.storage ||
      one.file != other.file) {
    return false;
  }
  const auto last_offset = [&](const formats::Place& place, std::size_t tensor) {
    std::uint64_t elements = 0;
    for (const auto& [length, stride] : *place.layout) {
      elements += (std::max<std::size_t>(length, 1) - 1) * static_cast<std::uint64_t>(stride);
    }
    return place.offset + elements * element_size(contents.tensors[tensor].dtype);
  };
  return one.offset <= last_offset(other, second) && other.offset <= last_offset(one, first);
}

std::size_t bytes_of_parts(const std::vector<std::unique_ptr<Part>>& parts) {
  std::size_t bytes = 0;
  for (const auto& part : parts) {
    bytes += part->batch.bytes();
  }
  return bytes;
}

}  // namespace

std::size_t loaded_bytes(const TensorInfo& tensor, DType dtype) {
  return detail::byte_size(tensor.nbytes / element_size(tensor.dtype), dtype);
}

// The host gives pages only as they are written, and answers a lack of them with a kill.
void require_room(const Contents& contents, std::span<const LoadRequest> requests, Device device) {
  if (device.is_cuda()) {
    return;
  }
  std::size_t bytes = 0;
  for (const auto& [tensor, dtype] : requests) {
    bytes = std::min(bytes + loaded_bytes(contents.tensors.at(tensor), dtype), detail::max_bytes);
  }
  memory::require_host_memory(bytes, contents.name + ": the load");
}

Part::Part(std::shared_ptr<const Contents> contents, RequestNumbers numbers, bool watches)
    : requests(numbers.begin(), numbers.end()),
      batch(std::move(contents), numbers.size(), watches) {}

Part::~Part() {
  if (job) {
    job->cancel();
    detail::attempt([&] { job->result(); });
  }
}

void Part::cancel() const {
  if (job) {
    job->cancel();
  }
}

Driver::Driver(std::shared_ptr<const Contents> contents, std::vector<LoadRequest> requests,
               Allocate allocate, LoaderOptions options)
    : contents_(std::move(contents)),
      what_(contents_->name + ": the read"),
      options_(std::move(options)),
      requests_(std::move(requests)),
      losses_(requests_.size()),
      allocate_(std::move(allocate)) {
  options_.device = detail::resolve(options_.device);
  detail::refuse_capture(options_.stream, "a load from a file");
  for (const LoadRequest& request : requests_) {
    if (request.tensor >= contents_->tensors.size()) {
      throw IndexError(fmt::format("{}: there is no tensor {} among its {}", contents_->name,
                                   request.tensor, contents_->tensors.size()));
    }
  }
}

Driver::Driver(std::shared_ptr<const Contents> contents, std::span<const ReadRequest> requests,
               const ReadOptions& options)
    : contents_(std::move(contents)),
      what_(contents_->name + ": the read"),
      options_{.stream = options.stream,
               .progress = options.progress,
               .on_overflow = options.on_overflow,
               .direct_io = options.direct_io},
      losses_(requests.size()),
      given_(requests),
      on_read_(options.on_read) {
  detail::refuse_capture(options_.stream, "a read from a file");
  requests_.reserve(requests.size());
  for (const ReadRequest& request : requests) {
    requests_.push_back({contents_->number_of(request.name),
                         std::visit([](const auto& dst) { return dst.dtype(); }, request.dst)});
  }
}

void Driver::run() {
  if (!allocate_) {
    const Parts parts = prepare_all(Use::blocking);
    transfer::Meter meter(what_, options_.progress, bytes_of_parts(parts));
    meter.start();
    finish(parts, {options_.stream}, meter);
    return;
  }
  require_room(*contents_, requests_, options_.device);
  std::size_t total = 0;
  for (const LoadRequest& request : requests_) {
    total += contents_->tensors[request.tensor].nbytes;
  }
  transfer::Meter meter(what_, options_.progress, total);
  meter.start();
  const std::vector<std::size_t> numbers = all_numbers();
  Parts parts;
  const RequestNumbers rest = launch_first_parts(numbers, total, parts);
  parts.emplace_back(prepare(rest, Use::blocking))->batch.plan();
  finish(parts, {options_.stream}, meter);
}

Job Driver::start(const std::shared_ptr<Driver>& driver, std::function<void()> then) {
  const bool is_load = static_cast<bool>(driver->allocate_);
  if (is_load) {
    require_room(*driver->contents_, driver->requests_, driver->options_.device);
  }
  const auto parts = std::make_shared<Parts>(driver->prepare_all(Use::background));
  driver->given_ = {};
  const std::size_t total = bytes_of_parts(*parts);
  return transfer::start_job(
      {driver->contents_->name + (is_load ? ": the load" : ": the read"),
       std::move(parts->front()->operands->preparation),
       {0, total}},
      [driver, parts, total, then = std::move(then)](const transfer::Report& to_job) {
        const transfer::Report report = transfer::report_to_both(to_job, driver->options_.progress);
        transfer::Meter meter(driver->what_, report, total);
        meter.start();
        driver->finish(*parts, {.is_detached = true}, meter);
        if (then) {
          then();
        }
      });
}

std::size_t Driver::weight_of(std::size_t request) const {
  const auto [tensor, dtype] = requests_[request];
  const auto size_of = [](const auto& dst) { return dst.size(); };
  return std::max(least_request_bytes,
                  allocate_ ? loaded_bytes(contents_->tensors[tensor], dtype)
                            : std::visit(size_of, given_[request].dst) * element_size(dtype));
}

RequestNumbers Driver::leading(RequestNumbers numbers, std::size_t bytes,
                               std::size_t most_bytes) const {
  std::size_t count = 1;
  for (std::size_t sum = weight_of(numbers[0]); count < numbers.size(); ++count) {
    sum += weight_of(numbers[count]);
    if (sum > bytes &&
        (sum > most_bytes || !interleave(*contents_, requests_[numbers[count - 1]].tensor,
                                         requests_[numbers[count]].tensor))) {
      break;
    }
  }
  return numbers.first(count);
}

std::unique_ptr<Part> Driver::launch(RequestNumbers numbers, Use use) {
  std::unique_ptr<Part> part = prepare(numbers, use);
  ReadBatch& batch = part->batch;
  if (use == Use::blocking) {
    batch.run({options_.stream}, nullptr, options_.direct_io);
    return part;
  }
  part->job = transfer::start_job(
      {what_, std::move(part->operands->preparation), {0, batch.bytes()}, {}, true},
      [&batch, what = what_, direct_io = options_.direct_io](const transfer::Report& report) {
        transfer::Meter meter(what, report, batch.bytes());
        batch.run({.is_detached = true}, &meter, direct_io);
      });
  return part;
}

void Driver::land(Part& part) {
  if (part.has_landed) {
    return;
  }
  if (part.job) {
    while (!part.job->wait_for(os::poll_interval)) {
      os::WaitHook::poll();
    }
    part.job->result();
  }
  const std::vector<detail::ConversionLosses> losses = part.batch.losses();
  part.has_landed = true;
  part.operands.reset();
  part.allocated.clear();
  for (std::size_t at = 0; at < part.requests.size(); ++at) {
    losses_[part.requests[at]] = losses[at];
    if (on_read_) {
      on_read_(part.requests[at]);
    }
  }
}

void Driver::check_losses_of(RequestNumbers numbers) const {
  // A read converts exactly as asked, and may take a tensor in many requests.
  std::set<std::size_t> overflowed;
  std::vector<DamagedTensor> damaged;
  for (const std::size_t number : numbers) {
    const auto [tensor, dtype] = requests_[number];
    if (allocate_ && is_damaged(losses_[number])) {
      damaged.push_back({contents_->tensors[tensor].name, dtype, losses_[number]});
    } else if (losses_[number].overflowed != 0) {
      overflowed.insert(tensor);
    }
  }
  report_damage(contents_->name, damaged, options_.on_overflow);
  for (const std::size_t tensor : overflowed) {
    options_.on_overflow(contents_->tensors[tensor].name);
  }
}

std::vector<std::size_t> Driver::all_numbers() const {
  std::vector<std::size_t> numbers(requests_.size());
  std::iota(numbers.begin(), numbers.end(), std::size_t{0});
  return numbers;
}

std::unique_ptr<Part> Driver::prepare(RequestNumbers numbers, Use use) {
  auto part = std::make_unique<Part>(contents_, numbers, allocate_ || options_.on_overflow);
  if (allocate_ && !numbers.empty()) {
    std::vector<LoadRequest> wanted;
    wanted.reserve(numbers.size());
    for (const std::size_t number : numbers) {
      wanted.push_back(requests_[number]);
    }
    part->allocated = allocate_(wanted);
    if (part->allocated.size() != wanted.size()) {
      throw ValueError(fmt::format("{}: allocate gave {} destinations for {} tensors",
                                   contents_->name, part->allocated.size(), wanted.size()));
    }
  }
  // This comes second, so that a job also follows the work that the callback has queued.
  part->operands.emplace(options_.stream, use);
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    allocate_ ? add_allocated(*part, at) : add_given(*part, at);
  }
  return part;
}

void Driver::add_allocated(Part& part, std::size_t at) const {
  const auto [tensor, dtype] = requests_[part.requests[at]];
  const detail::Elements dst = part.operands->elements_of(detail::refer_to(part.allocated[at]));
  const Device device = dst.side.device;
  const bool is_elsewhere =
      (device.is_cuda() || options_.device.is_cuda()) && device != options_.device;
  if (dst.side.dtype != dtype || (is_elsewhere && dst.size != 0)) {
    throw ValueError(fmt::format("{}: tensor {} is loaded as {} to {}, but allocate gave {} on {}",
                                 contents_->name, detail::quote(contents_->tensors[tensor].name),
                                 name(dtype), options_.device.name(), name(dst.side.dtype),
                                 device.name()));
  }
  const auto& packing = contents_->tensors[tensor].packing;
  packing ? part.batch.add_packed(dst, *packing)
          : part.batch.add(tensor, dst, elements_in_file(*contents_, tensor));
}

void Driver::add_given(Part& part, std::size_t at) const {
  const ReadRequest& request = given_[part.requests[at]];
  const std::size_t tensor = requests_[part.requests[at]].tensor;
  detail::Elements src = elements_in_file(*contents_, tensor, request.slice);
  narrow_to_box(src, request.box, contents_->name);
  part.batch.add(
      tensor, part.operands->elements_of(detail::refer_to(request.dst)), src,
      request.rows ? std::optional(part.operands->read_indices(*request.rows)) : std::nullopt);
}

// The first part's preparation covers the memory of all of them.
Driver::Parts Driver::prepare_all(Use use) {
  const std::vector<std::size_t> numbers = all_numbers();
  Parts parts;
  parts.push_back(prepare(numbers, use));
  if (!allocate_) {
    parts[0]->batch.plan();  // It refuses destinations that overlap, even in different parts.
  }
  if (!on_read_ || numbers.empty()) {
    return parts;
  }
  const std::unique_ptr<Part> whole = std::move(parts[0]);
  parts.clear();
  for (RequestNumbers rest = numbers; !rest.empty();) {
    parts.push_back(prepare(leading(rest, reported_part_bytes, SIZE_MAX), use));
    rest = rest.subspan(parts.back()->requests.size());
  }
  parts[0]->operands->preparation = std::move(whole->operands->preparation);
  return parts;
}

// Allocating is mostly over four times as fast as the link, so each part covers the allocation of
// the next. Where it is slower, the parts stop growing, and little is left to read at the end. A
// load that is likely to pin stays whole, since a job never pins. So does one from a server, which
// is slow beside allocating, and whose parts would vie for the connections.
RequestNumbers Driver::launch_first_parts(RequestNumbers numbers, std::size_t total,
                                          Parts& launched) {
  const bool divides = options_.device.is_cuda() && total >= least_divided_bytes &&
                       !transfer::SpeedEstimates(detail::thread_count()).favour_pinning() &&
                       std::ranges::none_of(contents_->files(), [](const io::SourcePtr& file) {
                         return file->pace().is_remote;
                       });
  for (std::size_t bytes = total / 64; divides && bytes < total / 2;) {
    const RequestNumbers next = leading(numbers, bytes, SIZE_MAX);
    if (next.size() == numbers.size()) {
      break;
    }
    const Part* const earlier = launched.empty() ? nullptr : launched.back().get();
    launched.push_back(launch(next, Use::background));
    numbers = numbers.subspan(next.size());
    bytes *= earlier != nullptr && earlier->job->done() ? 1 : 4;
  }
  return numbers;
}

/// Waits for a part's job, and tells the meter of its bytes meanwhile.
void Driver::follow(const Part& part, transfer::Meter& meter) {
  std::size_t told = 0;
  while (!part.job->wait_for(std::chrono::milliseconds(10))) {
    const std::size_t done = part.job->progress().done;
    meter.add(done - std::exchange(told, done));
  }
  part.job->result();
  meter.add(part.batch.bytes() - told);
}

/// Follows the parts that have jobs, and reads the others in this thread.
void Driver::finish(const Parts& parts, const transfer::Ordering& ordering,
                    transfer::Meter& meter) {
  for (const auto& part : parts) {
    part->job ? follow(*part, meter) : part->batch.run(ordering, &meter, options_.direct_io);
    land(*part);
  }
  check_losses_of(all_numbers());
  meter.finish();
}

}  // namespace tonnage::checkpoint
