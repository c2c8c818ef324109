// Brings a job's bytes from a server before the engine asks for them.
//
// A request waits long for its first byte, and one connection is slow. So the job first lists the
// ranges that it will read, in order. The fetcher joins those that lie close into **pieces** of up
// to 2 MiB, and many threads fetch the next pieces into buffers. The engine's threads only copy
// from there, so every route works as it does for a cached file.
//
// All the process's jobs share one budget for buffers. A piece takes its buffer when its first byte
// arrives, and frees it once it has been read, so a request that waits for the server costs
// nothing. The threads therefore **overdraw**: they ask for more pieces
// than the budget has room for. A reply that then finds no buffer waits in its socket, and the
// oldest gets the next free one. If that takes long, its request is given up, and the job overdraws
// no more.
//
// The list is only advice: a read that it didn't foresee gets a request of its own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <tonnage/remote.hpp>

#include "core/scratch.hpp"
#include "io/remote/exchange.hpp"
#include "io/source.hpp"
#include "os/pages.hpp"
#include "os/waiting.hpp"

namespace tonnage::io {

class Fetcher : detail::Immovable {
 public:
  /// Reads a range of one file with one request. Many threads call it at once.
  using Fetch = std::function<void(ByteRange range, const Receiver& receiver)>;

  explicit Fetcher(const Remote& remote);
  /// Ends the requests that are under way.
  ~Fetcher();

  // `file` must outlive the fetcher, and its address stands for the file.

  /// Adds to the list. Once a read has begun, it does nothing.
  void expect(const Fetch& file, ByteRange range);
  /// Safe from any thread.
  void read(const Fetch& file, std::span<std::byte> dst, std::uint64_t offset);

  struct Buffers;

 private:
  struct Run;

  struct Piece {
    enum class State : std::uint8_t { listed, fetching, ready, gone };

    const Fetch* file;
    ByteRange range;
    /// The bytes that reads have yet to take. The gaps that were joined over don't count.
    std::size_t unread;
    State state = State::listed;
    /// What brings it, while it is `fetching`.
    Run* run = nullptr;
    std::size_t readers = 0;
    /// A large piece has a page, and a small one a buffer of its own size.
    os::OwnedPages page{};
    detail::Scratch small{};

    std::byte* data() const { return page ? page.get() : small.get(); }
  };
  using Lock = std::unique_lock<std::mutex>;

  Piece* piece_from(const Fetch& file, std::uint64_t offset) const;
  std::size_t thread_count() const;
  void add(const Fetch& file, ByteRange range);
  void fetch_ahead();
  bool may_ask(const Piece& piece) const;
  void fetch(Run& run, Lock& lock);
  void receive(Run& run, std::string_view bytes);
  void wait_for_buffer(Run& run, Lock& lock);
  void wait_for_piece(Piece& piece, std::size_t wanted_bytes, Lock& lock);
  void read_piece(Piece& piece, std::span<std::byte> dst, std::uint64_t offset);
  void drop_old_pieces();
  void drop(Piece& piece);

  std::size_t connections_;
  double overread_;
  std::atomic<bool> has_started_ = false;
  /// The process's. Its mutex guards all the members below.
  Buffers& buffers_;
  std::deque<Piece> pieces_;
  /// By their files and their ends.
  std::map<std::pair<const Fetch*, std::uint64_t>, Piece*> by_end_;
  /// The bytes of gaps that pieces may still take in.
  double allowance_ = 0;
  bool is_ending_ = false;
  bool may_overdraw_ = true;
  /// No piece before this one is still only listed.
  std::size_t next_ = 0;
  /// The latest pieces to have been read, which stay a while, as tiles may share a row of scales.
  std::deque<Piece*> spent_;
  std::size_t spent_bytes_ = 0;
  std::exception_ptr error_;
  std::condition_variable arrived_;
  /// Wakes a thread that has no request.
  std::condition_variable may_ask_;
  os::Crew crew_;
};

}  // namespace tonnage::io
