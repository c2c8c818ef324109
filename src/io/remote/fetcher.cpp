#include "io/remote/fetcher.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>
#include <utility>

#include "core/fork.hpp"

namespace tonnage::io {

struct Fetcher::Buffers {
  std::mutex mutex;
  std::condition_variable freed;
  std::size_t used_bytes = 0;
  /// They are kept while any fetcher lives, since new pages are slow.
  std::vector<os::Page> spare;
  std::size_t fetchers = 0;
};

namespace {

using detail::kib;
using detail::mib;

/// A piece holds its memory while its request waits, so small ones move the most within a budget.
constexpr std::size_t piece_bytes = detail::page_bytes;
/// What all pieces may take. The second is for a piece that a reader is waiting for.
constexpr std::size_t ahead_budget_bytes = 200 * mib;
constexpr std::size_t urgent_budget_bytes = 216 * mib;
constexpr std::size_t most_spent_bytes = 4 * mib;
/// A request's own headers take this much, so a smaller gap is always cheaper to fetch than to
/// skip.
constexpr std::size_t free_gap_bytes = kib;
/// The rest of the allowance is for the headers of the file and of the requests.
constexpr double share_for_gaps = 0.5;

std::size_t buffer_bytes(ByteRange range) {
  return range.size() > piece_bytes / 2 ? piece_bytes : range.size();
}

}  // namespace

Fetcher::Fetcher(const Remote& remote)
    : connections_(remote.connections),
      overread_((remote.max_overread - 1) * (remote.max_overread < 2 ? share_for_gaps : 1)),
      buffers_(detail::of_this_process<Buffers>()) {
  const std::lock_guard lock(buffers_.mutex);
  ++buffers_.fetchers;
}

Fetcher::~Fetcher() {
  {
    const std::lock_guard lock(buffers_.mutex);
    next_ = pieces_.size();
    buffers_.freed.notify_all();
  }
  crew_.stop();
  const std::lock_guard lock(buffers_.mutex);
  for (Piece& piece : pieces_) {
    drop(piece);
  }
  if (--buffers_.fetchers == 0) {
    buffers_.spare.clear();
  }
}

void Fetcher::expect(const Fetch& file, ByteRange range) {
  while (!has_started_ && range.begin < range.end) {
    Piece* const next = piece_from(file, range.begin);
    if (next != nullptr && next->range.begin <= range.begin) {  // Views may share bytes.
      const std::uint64_t end = std::min(range.end, next->range.end);
      next->unread += end - range.begin;
      range.begin = end;
      continue;
    }
    const std::uint64_t end = next != nullptr ? std::min(range.end, next->range.begin) : range.end;
    add(file, {range.begin, end});
    range.begin = end;
  }
}

/// The file's first piece that ends after `offset`, or null.
Fetcher::Piece* Fetcher::piece_from(const Fetch& file, std::uint64_t offset) const {
  const auto later = by_end_.upper_bound({&file, offset});
  return later != by_end_.end() && later->first.first == &file ? later->second : nullptr;
}

/// No piece has any of the range's bytes.
void Fetcher::add(const Fetch& file, ByteRange range) {
  allowance_ += overread_ * static_cast<double>(range.size());
  if (const auto later = by_end_.upper_bound({&file, range.begin}); later != by_end_.begin()) {
    // Only a recent piece grows, or bytes would wait long in its buffer.
    constexpr std::size_t recent = 8;
    Piece& before = *std::prev(later)->second;
    const std::uint64_t gap = range.begin - before.range.end;
    const std::uint64_t end = std::min(range.end, before.range.begin + piece_bytes);
    if (before.file == &file && end > range.begin &&
        (gap <= free_gap_bytes || static_cast<double>(gap) <= allowance_) &&
        std::any_of(pieces_.end() - static_cast<std::ptrdiff_t>(std::min(recent, pieces_.size())),
                    pieces_.end(), [&](const Piece& piece) { return &piece == &before; })) {
      allowance_ -= static_cast<double>(gap);
      auto node = by_end_.extract(std::prev(later));
      node.key().second = before.range.end = end;
      by_end_.insert(std::move(node));
      before.unread += end - std::exchange(range.begin, end);
    }
  }
  for (; range.begin < range.end; range.begin += piece_bytes) {
    const ByteRange part{range.begin, std::min(range.end, range.begin + piece_bytes)};
    by_end_[{&file, part.end}] = &pieces_.emplace_back(Piece{&file, part, part.size()});
  }
}

void Fetcher::read(const Fetch& file, std::span<std::byte> dst, std::uint64_t offset) {
  Lock lock(buffers_.mutex);
  if (!std::exchange(has_started_, true)) {
    lock.unlock();
    start();
  }
  while (!dst.empty()) {
    if (lock.owns_lock()) {
      lock.unlock();
    }
    Piece* const piece = piece_from(file, offset);
    const bool is_listed = piece != nullptr && piece->range.begin <= offset;
    const std::size_t bytes =
        piece == nullptr
            ? dst.size()
            : std::min(dst.size(), (is_listed ? piece->range.end : piece->range.begin) - offset);
    if (is_listed) {
      lock.lock();
      read_piece(*piece, dst.first(bytes), offset, lock);
    } else {
      file(dst.first(bytes), offset);
    }
    dst = dst.subspan(bytes);
    offset += bytes;
  }
}

/// The reader fetches a lone piece itself.
void Fetcher::start() {
  for (std::size_t thread = 0;
       pieces_.size() > 1 && thread < std::min(connections_, pieces_.size()); ++thread) {
    crew_.start([this] { fetch_ahead(); });
  }
}

void Fetcher::fetch_ahead() {
  Lock lock(buffers_.mutex);
  while (next_ < pieces_.size() && !error_) {
    if (Piece& piece = pieces_[next_]; piece.state != Piece::State::listed) {
      ++next_;
    } else if (has_room(piece, ahead_budget_bytes)) {
      fetch(piece, lock);
    } else {
      buffers_.freed.wait_for(lock, os::poll_interval);
    }
  }
}

bool Fetcher::has_room(const Piece& piece, std::size_t budget) const {
  return buffers_.used_bytes + buffer_bytes(piece.range) <= budget;
}

/// A failure is the job's, so that all its readers hear of it.
void Fetcher::fetch(Piece& piece, Lock& lock) {
  const std::size_t bytes = buffer_bytes(piece.range);
  piece.state = Piece::State::fetching;
  try {
    if (bytes != piece_bytes) {
      piece.small = detail::scratch(bytes);
    } else if (buffers_.spare.empty()) {
      piece.page = os::new_page();
    } else {
      piece.page = std::move(buffers_.spare.back());
      buffers_.spare.pop_back();
    }
    buffers_.used_bytes += bytes;
    while (!buffers_.spare.empty() &&
           buffers_.used_bytes + buffers_.spare.size() * piece_bytes > urgent_budget_bytes) {
      buffers_.spare.pop_back();
    }
    lock.unlock();
    (*piece.file)({piece.data(), piece.range.size()}, piece.range.begin);
    lock.lock();
    piece.state = Piece::State::ready;
  } catch (...) {
    if (!lock.owns_lock()) {
      lock.lock();
    }
    error_ = error_ ? error_ : std::current_exception();
  }
  arrived_.notify_all();
}

void Fetcher::read_piece(Piece& piece, std::span<std::byte> dst, std::uint64_t offset, Lock& lock) {
  using State = Piece::State;
  if (piece.state == State::listed) {
    if (dst.size() < piece.unread && has_room(piece, urgent_budget_bytes)) {
      fetch(piece, lock);
    } else {
      piece.state = State::gone;
    }
  }
  os::wait_until(arrived_, lock, [&] { return piece.state != State::fetching || error_; });
  if (error_) {
    std::rethrow_exception(error_);
  }
  if (piece.state == State::gone) {
    lock.unlock();
    (*piece.file)(dst, offset);
    return;
  }
  ++piece.readers;
  lock.unlock();
  std::memcpy(dst.data(), piece.data() + (offset - piece.range.begin), dst.size());
  lock.lock();
  --piece.readers;
  const std::size_t taken = std::min(piece.unread, dst.size());
  piece.unread -= taken;
  if (taken != 0 && piece.unread == 0) {
    spent_.push_back(&piece);
    spent_bytes_ += buffer_bytes(piece.range);
  }
  drop_old_pieces();
}

void Fetcher::drop_old_pieces() {
  while (spent_bytes_ > most_spent_bytes && spent_.front()->readers == 0) {
    spent_bytes_ -= buffer_bytes(spent_.front()->range);
    drop(*spent_.front());
    spent_.pop_front();
  }
}

void Fetcher::drop(Piece& piece) {
  piece.state = Piece::State::gone;
  if (piece.data() != nullptr) {
    buffers_.used_bytes -= buffer_bytes(piece.range);
    if (piece.page) {
      detail::attempt([&] { buffers_.spare.push_back(std::move(piece.page)); });
    }
    piece.page.reset();
    piece.small.reset();
    buffers_.freed.notify_one();
  }
}

}  // namespace tonnage::io
