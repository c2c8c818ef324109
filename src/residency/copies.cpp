#include "residency/copies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/text.hpp>

#include "storage/body.hpp"

namespace tonnage::residency {

Copies::Copies(std::span<const Home> homes, std::shared_ptr<Pool> pool, Watches& watches)
    : homes_(homes),
      pool_(std::move(pool)),
      uploads_(pool_->device().is_cuda() ? Stream(pool_->device()) : Stream()),
      copies_(homes.size()),
      watches_(watches) {}

Copies::~Copies() {
  for (const std::optional<Copy>& copy : copies_) {
    if (copy && copy->staged) {
      copy->staged->is_cancelled = true;
    }
  }
  for (const std::optional<Copy>& copy : copies_) {
    if (copy && copy->staged) {
      detail::attempt([&] { lanes_.cancel(copy->staged); });
    }
  }
  detail::attempt([&] { transfer::wait_for(uploads_); });
}

void Copies::fetch(std::size_t weight) {
  const Home& home = homes_[weight];
  Copy copy{Storage(home.bytes, DType::uint8, pool_, stream_), stream_};
  const Event allocated = stream_ ? stream_.record() : Event();
  if (home.is_queued(pool_->device())) {
    uploads_.wait(allocated);
    try {
      home.fetch(detail::bytes_of(copy.memory), {uploads_}, nullptr);
      copy.arrived = uploads_.record();
    } catch (...) {
      // A part of the copy may be queued.
      if (!detail::attempt([&] { copy.memory.record_stream(uploads_); })) {
        uploads_.synchronize();
      }
      throw;
    }
  } else {
    copy.staged = lanes_.add([&home, memory = copy.memory, allocated](transfer::Meter& meter) {
      allocated.synchronize();
      home.fetch(detail::bytes_of(memory), {.is_detached = true}, &meter);
    });
  }
  copies_[weight] = std::move(copy);
  fetched_bytes_ += home.link_bytes;
}

void Copies::drop(std::size_t weight) {
  Copy& copy = copies_[weight].value();
  if (copy.stream && std::ranges::count(copy.readers, copy.stream) == 0) {
    copy.stream.accepts_work() ? copy.stream.wait(copy.arrived) : copy.arrived.synchronize();
  }
  if (copy.is_watched) {
    const Stream& last = copy.readers.back();
    const bool is_gone = last && !last.accepts_work();
    if (is_gone) {
      last.synchronize();
      copy.memory.record_stream(stream_);
    }
    watches_.end(weight, copy.memory, is_gone ? stream_ : last);
  }
  if (stream_.accepts_work() && !is_in_use(weight)) {
    detail::Lease::body_of(copy.memory).block->move_home(stream_);
  }
  if (copy.staged) {  // This comes last, as it can't be undone.
    lanes_.cancel(copy.staged);
  }
  copies_[weight].reset();
}

// A copy is only ever lent as a view, which holds a lease.
bool Copies::is_in_use(std::size_t weight) const {
  return detail::Lease::body_of(copies_[weight].value().memory).leases > 0;
}

Storage Copies::take(std::size_t weight, const Stream& stream) {
  if (!copies_[weight]) {
    throw StateError(fmt::format("another thread has discarded the copy of weight {}",
                                 detail::quote(homes_[weight].name)));
  }
  Copy& copy = *copies_[weight];
  copy.staged.reset();
  if (const auto reader = std::ranges::find(copy.readers, stream); reader != copy.readers.end()) {
    std::iter_swap(reader, copy.readers.end() - 1);
    return copy.memory.view(DType::uint8);
  }
  if (stream) {
    stream.wait(copy.arrived);
    if (stream != copy.stream) {
      copy.memory.record_stream(stream);
    }
  }
  copy.readers.push_back(stream);
  return copy.memory.view(DType::uint8);
}

void Copies::watch(std::size_t weight, const Stream& stream) {
  watches_.begin(weight, take(weight, stream), stream);
  copies_[weight].value().is_watched = true;
}

}  // namespace tonnage::residency
