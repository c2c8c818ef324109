#include "checkpoint/parts.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/stream_state.hpp"
#include "transfer/job.hpp"
#include "transfer/window_plan.hpp"

namespace tonnage::checkpoint {
namespace {

using detail::ConversionLosses;
using detail::LoadPlan;
using detail::Operands;
using TensorNumbers = std::span<const std::size_t>;

/// A smaller load is allocated before a job would have started.
constexpr std::size_t least_divided_bytes = 128 * detail::mib;
constexpr std::size_t least_bytes_ahead = 8 * detail::mib;
constexpr std::size_t max_bytes_ahead = 256 * detail::mib;
/// With several parts in flight, the link works while one of them starts or ends.
constexpr std::size_t parts_ahead = 4;
/// A tiny tensor counts as this much, so that a part has a bounded number of them.
constexpr std::size_t least_tensor_bytes = 16 * detail::kib;

}  // namespace

/// Some tensors of a load, which are allocated, and are being read or have been.
class Part {
 public:
  /// With `Use::blocking` it reads them before it returns, and otherwise starts a job.
  Part(const std::shared_ptr<const Contents>& contents, const LoadPlan& plan, TensorNumbers tensors,
       const detail::Allocate& allocate, Operands::Use use) {
    Operands operands(plan.stream, use);
    reading_ = prepare_part(contents, plan, tensors, allocate, operands);
    if (use == Operands::Use::blocking) {
      reading_->run({plan.stream}, nullptr, plan.direct_io);
      return;
    }
    const std::string what = contents->name + ": the read";
    job_ = transfer::start_job(
        {what, std::move(operands.preparation), {0, reading_->bytes()}, {}, true},
        [reading = reading_, what, direct_io = plan.direct_io](const transfer::Report& report) {
          transfer::Meter meter(what, report, reading->bytes());
          reading->run({.is_detached = true}, &meter, direct_io);
        });
  }
  Part(const Part&) = delete;
  Part& operator=(const Part&) = delete;
  ~Part() {
    cancel();
    detail::attempt([&] { wait(); });
  }

  void cancel() const {
    if (job_) {
      job_->cancel();
    }
  }

  /// Waits, and tells the meter of its bytes meanwhile.
  void follow(transfer::Meter& meter) const {
    std::size_t told = 0;
    while (job_ && !job_->wait_for(std::chrono::milliseconds(10))) {
      const std::size_t done = job_->progress().done;
      meter.add(done - std::exchange(told, done));
    }
    wait();
    meter.add(reading_->bytes() - told);
  }

  /// Waits, and throws the job's error.
  const std::vector<ConversionLosses>& losses() {
    if (!losses_) {
      wait();
      losses_ = reading_->losses();
    }
    return *losses_;
  }

 private:
  void wait() const {
    if (job_) {
      job_->result();
    }
  }

  std::shared_ptr<ReadBatch> reading_;
  std::optional<Job> job_;
  std::optional<std::vector<ConversionLosses>> losses_;
};

namespace {

std::size_t weight_of(const Contents& contents, const LoadPlan& plan, std::size_t tensor) {
  return std::max(least_tensor_bytes, loaded_bytes(contents.tensors[tensor], plan.dtypes[tensor]));
}

/// The first tensors that fit in `bytes`, and at least one.
TensorNumbers leading(const Contents& contents, const LoadPlan& plan, TensorNumbers tensors,
                      std::size_t bytes) {
  std::size_t count = 1;
  for (std::size_t sum = weight_of(contents, plan, tensors[0]);
       count < tensors.size() && (sum += weight_of(contents, plan, tensors[count])) <= bytes;) {
    ++count;
  }
  return tensors.first(count);
}

}  // namespace

std::size_t loaded_bytes(const TensorInfo& tensor, DType dtype) {
  return detail::byte_size(tensor.nbytes / element_size(tensor.dtype), dtype);
}

std::shared_ptr<ReadBatch> prepare_part(const std::shared_ptr<const Contents>& contents,
                                        const LoadPlan& plan, TensorNumbers tensors,
                                        const detail::Allocate& allocate, Operands& operands) {
  const std::vector<void*> memory = allocate(tensors);
  const auto reading = std::make_shared<ReadBatch>(contents, tensors.size(), true);
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const detail::Elements src = elements_in_file(*contents, tensors[at]);
    const Span dst(memory.at(at), src.size, plan.dtypes[tensors[at]], plan.device);
    reading->add(tensors[at], operands.elements_of(dst), src);
  }
  return reading;
}

}  // namespace tonnage::checkpoint

namespace tonnage::detail {

using checkpoint::Contents;

// Allocating is over four times as fast as the link, so each part covers the allocation of the
// next. A load that is likely to pin stays whole, since a job never pins.
void load_planned(const Checkpoint& checkpoint, const LoadPlan& plan, const Allocate& allocate,
                  const Progress& progress, const OverflowHandler& on_overflow) {
  refuse_capture(plan.stream, "a load from a file");
  const std::shared_ptr<const Contents>& contents = CheckpointAccess::contents_of(checkpoint);
  std::size_t total = 0;
  for (const std::size_t tensor : plan.tensors) {
    total += contents->tensors[tensor].nbytes;
  }
  transfer::Meter meter(contents->name + ": the read", progress, total);
  meter.start();

  std::span<const std::size_t> rest = plan.tensors;
  std::deque<checkpoint::Part> early;
  const bool divides = plan.device.is_cuda() && total >= checkpoint::least_divided_bytes &&
                       !transfer::SpeedEstimates(thread_count()).favour_pinning();
  for (std::size_t bytes = total / 64; divides && rest.size() > 1 && early.size() < 3; bytes *= 4) {
    const auto tensors = checkpoint::leading(*contents, plan, rest, bytes);
    early.emplace_back(contents, plan, tensors, allocate, Operands::Use::background);
    rest = rest.subspan(tensors.size());
  }
  Operands operands(plan.stream);
  const auto last = checkpoint::prepare_part(contents, plan, rest, allocate, operands);
  last->plan();
  for (const checkpoint::Part& part : early) {
    part.follow(meter);
  }
  last->run({plan.stream}, &meter, plan.direct_io);

  std::vector<ConversionLosses> losses = last->losses();
  for (checkpoint::Part& part : early) {
    for (std::size_t tensor = 0; tensor < losses.size(); ++tensor) {
      losses[tensor] |= part.losses()[tensor];
    }
  }
  CheckpointAccess::check_losses(checkpoint, plan.dtypes, losses, on_overflow);
  meter.finish();
}

struct ReadAhead::State {
  std::size_t weight_at(std::size_t place) const {
    return checkpoint::weight_of(*contents, plan, plan.tensors[place]);
  }

  /// False if the next tensors don't fit beside those that are held.
  bool start_part(std::size_t bytes) {
    const auto tensors =
        checkpoint::leading(*contents, plan, std::span(plan.tensors).subspan(started), bytes);
    std::size_t weight = 0;
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      weight += weight_at(started + at);
    }
    if (!parts.empty() && held + weight > room) {
      return false;
    }
    parts.emplace_back(std::piecewise_construct, std::tuple(started + tensors.size()),
                       std::tie(contents, plan, tensors, allocate, use));
    started += tensors.size();
    held += weight;
    return true;
  }

  /// A lack of memory is an error only for the tensor that is needed now.
  void start_parts(bool is_needed) {
    const std::size_t bytes =
        use == Operands::Use::blocking ? room : room / checkpoint::parts_ahead;
    try {
      while (started < plan.tensors.size() && held + bytes <= room && start_part(bytes)) {
      }
    } catch (const OutOfMemoryError&) {
      room = 0;
      if (is_needed && parts.empty()) {
        start_part(0);
      }
    }
  }

  std::shared_ptr<const Contents> contents;
  LoadPlan plan;
  Allocate allocate;
  pid_t process = getpid();
  /// One or two cores have no time for a job beside the caller, and do better by pinning.
  Operands::Use use = plan.device.is_cuda() && thread_count() <= 2 ? Operands::Use::blocking
                                                                   : Operands::Use::background;
  /// It grows as tensors are taken, so that a caller who stops early has wasted little.
  std::size_t room = checkpoint::least_bytes_ahead;
  std::size_t held = 0;
  // Places in the plan.
  std::size_t taken = 0;
  std::size_t started = 0;
  /// Each with the place after its last tensor.
  std::deque<std::pair<std::size_t, checkpoint::Part>> parts{};
};

ReadAhead::ReadAhead(const Checkpoint& checkpoint, LoadPlan plan, Allocate allocate)
    : state_(new State{CheckpointAccess::contents_of(checkpoint), std::move(plan),
                       std::move(allocate)}) {}

ReadAhead::~ReadAhead() {
  for (const auto& [end, part] : state_->parts) {
    part.cancel();
  }
}

ConversionLosses ReadAhead::next() {
  State& state = *state_;
  const std::size_t tensor = state.plan.tensors.at(state.taken);
  if (state.process != getpid()) {
    throw StateError(
        state.contents->name +
        ": the process that this one was forked from is reading these tensors; ask for them again");
  }
  state.start_parts(true);
  auto& [end, part] = state.parts.front();
  const ConversionLosses losses = part.losses()[tensor];
  const std::size_t weight = state.weight_at(state.taken);
  state.held -= weight;
  state.room = std::min(checkpoint::max_bytes_ahead,
                        state.room + 2 * std::min(weight, checkpoint::max_bytes_ahead));
  if (++state.taken == end) {
    state.parts.pop_front();
  }
  // Only now is there room beside a large tensor.
  if (state.use == Operands::Use::background && state.room == checkpoint::max_bytes_ahead) {
    state.start_parts(false);
  }
  return losses;
}

}  // namespace tonnage::detail
