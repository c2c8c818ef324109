// The calls of a Residency.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/residency_access.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "residency/state.hpp"
#include "storage/dequantize.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace residency {
namespace {

std::vector<Weight> weights_of(const Checkpoint& checkpoint) {
  std::vector<Weight> weights;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    weights.push_back({tensor.name, checkpoint});
  }
  return weights;
}

/// Holds a weight for a scope.
class Holding : detail::Immovable {
 public:
  Holding(State& state, std::size_t weight, const Stream& stream)
      : order(state.order_for(stream)),
        stored(state.hold(weight, order)),
        home(state.home(weight)),
        state_(&state),
        weight_(weight) {}
  ~Holding() {
    stored.reset();  // The release may need its room.
    if (state_ != nullptr) {
      detail::attempt([&] { state_->let_go(weight_, order); });
    }
  }

  /// Leaves the release to the caller.
  void keep() { state_ = nullptr; }
  detail::PackedBlock block() const {
    return {*home.packing, detail::address(stored->data()), stored->device()};
  }
  /// Writes the numbers to contiguous memory on the device.
  void copy_to(const Span& dst) const {
    home.packing ? decode_in_place(block(), dst, {}, order)
                 : transfer::copy(
                       dst, Span(stored->data(), dst.size(), home.dtype, stored->device()), order);
  }
  Packed packed() const { return {stored.value(), home.packing}; }
  Array numbers() const { return {stored->view(home.dtype), home.shape}; }

  const Stream order;
  std::optional<Storage> stored;
  const Home& home;

 private:
  State* state_;
  std::size_t weight_;
};

}  // namespace
}  // namespace residency

using residency::Holding;

Residency::Residency(std::vector<Weight> weights, const ResidencyOptions& options)
    : state_(std::make_unique<residency::State>(std::move(weights), options)) {}

Residency::Residency(const Checkpoint& checkpoint, const ResidencyOptions& options)
    : Residency(residency::weights_of(checkpoint), options) {}

Residency::~Residency() = default;

// A weight that is decoded needs its stored form no longer, so only its numbers stay held.
Array Residency::acquire(std::size_t weight, const Stream& stream) {
  Holding held(*state_, weight, stream);
  const residency::Home& home = held.home;
  if (!home.packing) {
    Array numbers = held.numbers();
    transfer::wait_for(stream ? Stream() : held.order);
    held.keep();
    return numbers;
  }
  const Storage memory = state_->allocate_decoded(weight, held.order);
  try {
    held.copy_to(Span(memory.data(), memory.size(), home.dtype, state_->device));
    transfer::wait_for(stream ? Stream() : held.order);
    return {memory, home.shape};
  } catch (...) {
    state_->release_decoded(weight, held.order);
    throw;
  }
}

void Residency::release(std::size_t weight, const Stream& stream) {
  const Stream order = state_->order_for(stream);
  state_->home(weight).packing ? state_->release_decoded(weight, order)
                               : state_->let_go(weight, order);
}

void Residency::expect(std::span<const std::size_t> chosen, const Stream& stream) {
  state_->expect(chosen, state_->order_for(stream));
}

void Residency::read(std::size_t weight, const Operand& dst, const std::optional<Operand>& rows,
                     const Stream& stream) {
  const auto size_of = [](const auto& operand) { return operand.size(); };
  if (rows &&
      state_->reads_rows_at_home(weight, std::visit(size_of, *rows), state_->order_for(stream))) {
    state_->home(weight).read_rows(dst, *rows, stream);
    return;
  }
  const Holding held(*state_, weight, stream);
  transfer::wait_for(stream ? Stream() : held.order);
  if (held.home.packing) {
    dequantize_into(dst, held.packed(), rows, stream);
  } else {
    rows ? gather(dst, held.numbers(), *rows, stream) : copy(dst, held.numbers(), stream);
  }
}

ResidencyUsage Residency::usage() const { return state_->usage(); }

namespace detail {

void ResidencyAccess::decode(Residency& residency, std::size_t weight, const Span& dst,
                             const std::optional<Span>& rows, const Stream& stream) {
  const residency::Home& home = residency.state_->home(weight);
  if (rows && home.is_table) {
    residency.read(weight, dst, *rows, stream);
    return;
  }
  if (!home.packing) {
    throw TypeError(fmt::format("weight {} is not packed", quote(home.name)));
  }
  const Holding held(*residency.state_, weight, stream);
  decode_in_place(held.block(), dst, rows, held.order);
}

void ResidencyAccess::stack(Residency& residency, std::span<const std::size_t> weights,
                            const Span& dst, const Stream& stream) {
  std::vector<std::size_t> places(weights.size());
  std::iota(places.begin(), places.end(), std::size_t{0});
  std::ranges::stable_sort(places, {}, [&](std::size_t place) { return weights[place]; });
  std::optional<Holding> held;
  for (const std::size_t place : places) {
    const residency::Home& home = residency.state_->home(weights[place]);
    const std::size_t size = Layout::row_major(home.shape).size();
    if (size * weights.size() != dst.size()) {
      refuse_sizes(dst.size(), size * weights.size());
    }
    if (!held || &held->home != &home) {
      held.emplace(*residency.state_, weights[place], stream);
    }
    held->copy_to(dst.subspan(place * size, size));
  }
}

Packed ResidencyAccess::packed(Residency& residency, std::size_t weight, bool pins) {
  return residency.state_->packed(weight, pins);
}

void ResidencyAccess::watch(Residency& residency, std::size_t weight, const Stream& stream) {
  residency.state_->watch(weight, residency.state_->order_for(stream));
}

bool ResidencyAccess::was_written(Residency& residency, std::size_t weight) {
  return residency.state_->was_written(weight);
}

void ResidencyAccess::discard(Residency& residency, std::size_t weight) {
  residency.state_->discard(weight);
}

}  // namespace detail
}  // namespace tonnage
