#include "io/remote/fetcher.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>
#include <utility>

#include "core/fork.hpp"

namespace tonnage::io {

namespace {

using detail::kib;
using detail::mib;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t piece_bytes = detail::page_bytes;
/// A longer request pays the server's delay less often, but more of it waits for the readers.
constexpr std::size_t pieces_in_a_run = 2;
/// What all pieces may take. The second is for a piece that a reader is waiting for.
constexpr std::size_t ahead_budget_bytes = 132 * mib;
constexpr std::size_t urgent_budget_bytes = 144 * mib;
/// How long a reply waits for a buffer, which is less than servers wait for a client. The second is
/// for one that a reader is waiting for.
constexpr Clock::duration ahead_patience = 10s;
constexpr Clock::duration urgent_patience = 1s;
constexpr std::size_t most_spent_bytes = 4 * mib;
/// A request's own headers take this much, so a smaller gap is always cheaper to fetch than to
/// skip.
constexpr std::size_t free_gap_bytes = kib;
/// The rest of the allowance is for the headers of the file and of the requests.
constexpr double share_for_gaps = 0.5;

std::size_t buffer_bytes(ByteRange range) {
  return range.size() > piece_bytes / 2 ? piece_bytes : range.size();
}

/// Ends a request whose reply has waited too long for a buffer.
struct NoRoom : std::exception {};

}  // namespace

/// Pieces that follow one another in a file, and come with one request.
struct Fetcher::Run {
  /// The pieces that have yet to arrive whole, and the bytes that the first of them has.
  std::deque<Piece*> pieces;
  std::size_t filled = 0;
  /// Whether a reader is waiting for one of the pieces.
  bool is_urgent = false;
  /// Counts up as the process makes requests.
  std::uint64_t number = 0;
  std::condition_variable may_have_room{};
};

struct Fetcher::Buffers {
  bool has_room(const Piece& piece, std::size_t budget) const {
    return used_bytes + buffer_bytes(piece.range) <= budget;
  }

  void give_to(Piece& piece) {
    const std::size_t bytes = buffer_bytes(piece.range);
    if (bytes != piece_bytes) {
      piece.small = detail::scratch(bytes);
    } else if (spare.empty()) {
      piece.page = os::new_page();
    } else {
      piece.page = std::move(spare.back());
      spare.pop_back();
    }
    used_bytes += bytes;
    while (!spare.empty() && used_bytes + spare.size() * piece_bytes > urgent_budget_bytes) {
      spare.pop_back();
    }
  }

  /// Wakes the oldest run that waits, and the urgent ones.
  void offer_room() const {
    for (const auto& [number, run] : waiting) {
      if (run->is_urgent || number == waiting.begin()->first) {
        run->may_have_room.notify_one();
      }
    }
  }

  std::mutex mutex;
  std::size_t used_bytes = 0;
  /// What the pieces that are `fetching` or `ready` take, or will take.
  std::size_t asked_bytes = 0;
  std::uint64_t started_runs = 0;
  std::size_t open_runs = 0;
  /// The runs whose replies wait for a buffer, by their numbers.
  std::map<std::uint64_t, Run*> waiting;
  /// They are kept while any fetcher lives, since new pages are slow.
  std::vector<os::OwnedPages> spare;
  std::size_t fetchers = 0;
};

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
    is_ending_ = true;
    may_ask_.notify_all();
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
  if (!has_started_.exchange(true)) {
    for (std::size_t thread = 0; thread < thread_count(); ++thread) {
      crew_.start([this] { fetch_ahead(); });
    }
  }
  while (!dst.empty()) {
    Piece* const piece = piece_from(file, offset);
    const bool is_listed = piece != nullptr && piece->range.begin <= offset;
    const std::size_t bytes =
        piece == nullptr
            ? dst.size()
            : std::min(dst.size(), (is_listed ? piece->range.end : piece->range.begin) - offset);
    if (is_listed) {
      read_piece(*piece, dst.first(bytes), offset);
    } else {
      file({offset, offset + bytes}, copying_to(dst.data()));
    }
    dst = dst.subspan(bytes);
    offset += bytes;
  }
}

/// The reader fetches a lone piece itself. A connection is slow to open, so beyond the first few
/// each must have several pieces to bring.
std::size_t Fetcher::thread_count() const {
  return pieces_.size() < 2 ? 0 : std::min({connections_, pieces_.size(), 64 + pieces_.size() / 8});
}

void Fetcher::fetch_ahead() {
  Lock lock(buffers_.mutex);
  while (next_ < pieces_.size() && !error_ && !is_ending_) {
    if (pieces_[next_].state != Piece::State::listed) {
      ++next_;
      continue;
    }
    if (!may_ask(pieces_[next_])) {
      may_ask_.wait_for(lock, os::poll_interval);
      continue;
    }
    Run run{{&pieces_[next_]}};
    // The last pieces come one by one, so that every connection has some.
    for (std::size_t at = next_ + 1;
         run.pieces.size() < pieces_in_a_run && at + thread_count() < pieces_.size() &&
         pieces_[at].state == Piece::State::listed && pieces_[at].file == pieces_[at - 1].file &&
         pieces_[at].range.begin == pieces_[at - 1].range.end;
         ++at) {
      run.pieces.push_back(&pieces_[at]);
    }
    may_ask_.notify_one();
    fetch(run, lock);
  }
}

// A reply that waits for a buffer holds a connection. So overdrawing leaves one connection free,
// for the read that may have to come before any buffer is freed.
bool Fetcher::may_ask(const Piece& piece) const {
  return buffers_.asked_bytes + pieces_in_a_run * buffer_bytes(piece.range) <= ahead_budget_bytes ||
         (may_overdraw_ && buffers_.open_runs + 1 < connections_);
}

/// A failure is the job's, so that all its readers hear of it.
void Fetcher::fetch(Run& run, Lock& lock) {
  const Fetch& file = *run.pieces.front()->file;
  const ByteRange range{run.pieces.front()->range.begin, run.pieces.back()->range.end};
  for (Piece* const piece : run.pieces) {
    piece->state = Piece::State::fetching;
    piece->run = &run;
    buffers_.asked_bytes += buffer_bytes(piece->range);
  }
  run.number = buffers_.started_runs++;
  ++buffers_.open_runs;
  lock.unlock();
  try {
    file(range, [&](std::string_view bytes) { receive(run, bytes); });
    lock.lock();
  } catch (const NoRoom&) {
    lock.lock();
    may_overdraw_ = false;
    next_ = 0;
  } catch (...) {
    lock.lock();
    error_ = error_ ? error_ : std::current_exception();
  }
  --buffers_.open_runs;
  for (Piece* const piece : run.pieces) {
    drop(*piece);
    piece->state = Piece::State::listed;
    arrived_.notify_all();
  }
}

void Fetcher::receive(Run& run, std::string_view bytes) {
  while (!bytes.empty()) {
    Piece& piece = *run.pieces.front();
    if (piece.data() == nullptr) {
      Lock lock(buffers_.mutex);
      wait_for_buffer(run, lock);
    }
    const std::size_t count = bytes.copy(reinterpret_cast<char*>(piece.data()) + run.filled,
                                         piece.range.size() - run.filled);
    bytes.remove_prefix(count);
    run.filled += count;
    if (run.filled == piece.range.size()) {
      const std::lock_guard lock(buffers_.mutex);
      piece.state = Piece::State::ready;
      run.pieces.pop_front();
      run.filled = 0;
      arrived_.notify_all();
    }
  }
}

void Fetcher::wait_for_buffer(Run& run, Lock& lock) {
  Piece& piece = *run.pieces.front();
  const auto has_room = [&] {
    return run.is_urgent ? buffers_.has_room(piece, urgent_budget_bytes)
                         : buffers_.has_room(piece, ahead_budget_bytes) &&
                               buffers_.waiting.begin()->second == &run;
  };
  buffers_.waiting.emplace(run.number, &run);
  Clock::time_point deadline = Clock::now() + ahead_patience;
  while (!has_room() && !error_ && !is_ending_ && Clock::now() < deadline) {
    if (run.is_urgent) {  // Only the first of a job's requests to be given up holds its reader up.
      deadline = std::min(deadline, Clock::now() + (may_overdraw_ ? urgent_patience : 0s));
    }
    run.may_have_room.wait_until(lock, std::min(deadline, Clock::now() + os::poll_interval));
  }
  const bool gets_room = has_room();
  buffers_.waiting.erase(run.number);
  if (!gets_room) {
    throw NoRoom();
  }
  buffers_.give_to(piece);
  buffers_.offer_room();
}

/// Returns once the piece is `ready`, or `gone`, or the job has failed.
void Fetcher::wait_for_piece(Piece& piece, std::size_t wanted_bytes, Lock& lock) {
  using State = Piece::State;
  while (!error_ && (piece.state == State::listed || piece.state == State::fetching)) {
    if (piece.state == State::fetching) {
      piece.run->is_urgent = true;
      piece.run->may_have_room.notify_one();
      // A piece that is given up may be asked for again before this thread looks.
      os::wait_until(arrived_, lock, [&] {
        return piece.state != State::fetching || !piece.run->is_urgent || error_;
      });
    } else if (wanted_bytes < piece.unread && buffers_.has_room(piece, urgent_budget_bytes)) {
      Run run{{&piece}};
      buffers_.give_to(piece);
      fetch(run, lock);
    } else {
      piece.state = State::gone;
    }
  }
}

void Fetcher::read_piece(Piece& piece, std::span<std::byte> dst, std::uint64_t offset) {
  Lock lock(buffers_.mutex);
  wait_for_piece(piece, dst.size(), lock);
  if (error_) {
    std::rethrow_exception(error_);
  }
  if (piece.state == Piece::State::gone) {
    lock.unlock();
    (*piece.file)({offset, offset + dst.size()}, copying_to(dst.data()));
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
  if (piece.state == Piece::State::fetching || piece.state == Piece::State::ready) {
    buffers_.asked_bytes -= buffer_bytes(piece.range);
  }
  piece.state = Piece::State::gone;
  if (piece.data() != nullptr) {
    buffers_.used_bytes -= buffer_bytes(piece.range);
    if (piece.page) {
      detail::attempt([&] { buffers_.spare.push_back(std::move(piece.page)); });
    }
    piece.page.reset();
    piece.small.reset();
    buffers_.offer_room();
    may_ask_.notify_one();
  }
}

}  // namespace tonnage::io
