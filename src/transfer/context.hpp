// What a running plan needs besides its moves.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "io/sink.hpp"
#include "io/source.hpp"
#include "os/workers.hpp"
#include "transfer/meter.hpp"
#include "transfer/order.hpp"
#include "transfer/plan.hpp"

namespace tonnage::transfer {

/// The sources that a job reads, by the `file` of the sides that name them.
using Sources = std::map<std::uint32_t, io::SourcePtr>;

struct Context {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Context(Ordering order = {}, Meter* counter = nullptr, Sources files = {})
      : ordering(std::move(order)), meter(counter), sources(std::move(files)) {}

  Ordering ordering;
  Meter* meter;
  Sources sources;
  /// The sinks that the moves' destinations name by number. All take any order, or none does.
  std::vector<io::Sink*> destinations;
  /// The most threads for each step.
  std::size_t max_threads = SIZE_MAX;

  /// Tells the meter, if there is one, of the sources' bytes that are done.
  void count(std::size_t bytes) const {
    if (meter != nullptr) {
      meter->add(bytes);
    }
  }
  void count(const Stage& stage, std::size_t chunk) const {
    count(stage.source_bytes(chunk, chunk + 1));
  }

  bool any_source(bool io::Pace::*is_so) const {
    return std::ranges::any_of(sources,
                               [&](const auto& each) { return each.second->pace().*is_so; });
  }

  /// Runs tasks that may read the sources, on at most `width` threads.
  void share_out(std::size_t count, std::size_t width,
                 const std::function<void(std::size_t)>& task) const {
    (any_source(&io::Pace::waits) ? os::parallel_for_disk : os::parallel_for)(
        count, any_source(&io::Pace::is_sequential) ? 1 : std::min(width, max_threads), task);
  }
};

/// A side that starts at an offset in the file that has that place in a context's list.
inline detail::Side in_file(std::size_t place, std::uint64_t offset, DType dtype) {
  return {.start = offset, .file = static_cast<std::uint32_t>(place + 1), .dtype = dtype};
}

}  // namespace tonnage::transfer
