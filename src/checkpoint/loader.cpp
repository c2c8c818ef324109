// The public loads into memory that the caller allocates.
#include <fmt/format.h>

#include <tonnage/interop/checkpoint_access.hpp>
#include <tonnage/interop/malloc_pages.hpp>
#include <tonnage/loader.hpp>

#include "checkpoint/read_ahead.hpp"

namespace tonnage {
namespace {

/// The caller's host memory is new, and likely to come from malloc.
Allocate with_huge_pages(Allocate allocate) {
  if (!allocate) {
    throw ValueError("a load into the caller's memory needs a function that allocates");
  }
  return [allocate = std::move(allocate)](std::span<const LoadRequest> requests) {
    std::vector<Operand> made = allocate(requests);
    std::vector<Span> blocks;
    for (const Operand& dst : made) {
      const View* const view = std::get_if<View>(&dst);
      if (const Span* const span = std::get_if<Span>(&dst)) {
        blocks.push_back(*span);
      } else if (view != nullptr && !view->storage() && view->layout().is_dense()) {
        blocks.push_back(view->extent());
      }
    }
    detail::use_huge_pages(blocks);
    return made;
  };
}

}  // namespace

struct Loader::State {
  checkpoint::Driver driver;
  std::optional<checkpoint::ReadAhead> ahead{};
};

Loader::Loader(const Checkpoint& checkpoint, std::vector<LoadRequest> requests, Allocate allocate,
               LoaderOptions options)
    : state_(new State{{detail::CheckpointAccess::contents_of(checkpoint), std::move(requests),
                        with_huge_pages(std::move(allocate)), std::move(options)}}) {}
Loader::Loader(Loader&&) noexcept = default;
Loader& Loader::operator=(Loader&&) noexcept = default;
Loader::~Loader() = default;

// A call holds the state itself, so that an error ends the jobs.
std::unique_ptr<Loader::State> Loader::take_state() {
  if (!state_) {
    throw StateError("this loader has loaded all its requests, has failed, or is in use");
  }
  return std::move(state_);
}

void Loader::load() {
  const std::unique_ptr<State> state = take_state();
  state->ahead.reset();
  state->driver.run();
}

void Loader::take(std::size_t request) {
  std::unique_ptr<State> state = take_state();
  if (const std::size_t count = state->driver.requests().size(); request >= count) {
    throw IndexError(fmt::format("{}: there is no request {} among the loader's {}",
                                 state->driver.contents().name, request, count));
  }
  if (!state->ahead) {
    state->ahead.emplace(state->driver, checkpoint::ReadAhead::Orders::of_requests_or_names);
  }
  state->ahead->take(request);
  state_ = std::move(state);
}

}  // namespace tonnage
