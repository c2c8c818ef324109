#include "io/remote/object.hpp"

#include <fmt/format.h>
#include <libdeflate.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <mutex>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>

#include "io/remote/fetcher.hpp"
#include "os/spill_file.hpp"

namespace tonnage::io {
namespace {

using detail::kib;
using detail::mib;
using namespace std::chrono_literals;
using Bytes = std::span<std::byte>;

constexpr std::size_t first_request_bytes = 16 * kib;
// A parser's small reads are widened to windows, of which the latest are kept.
constexpr std::size_t window_alignment = 4 * kib;
constexpr std::size_t largest_window_bytes = 8 * mib;
constexpr std::size_t most_windows = 32;
/// What the streams for a file's unforeseen reads may skip in all, before the file is copied.
constexpr std::uint64_t most_skipped_bytes = 64 * mib;
constexpr std::size_t stream_step_bytes = 256 * kib;

Bytes bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

/// The size of the whole file, if the reply states it.
std::optional<std::uint64_t> size_in(const Exchange& reply) {
  const std::string range = reply.header("content-range");
  const auto size = detail::to_number(reply.status() == 206 ? range.substr(range.find('/') + 1)
                                                            : reply.header("content-length"));
  return size <= max_source_bytes ? size : std::nullopt;
}

std::string range_header(std::uint64_t offset, std::size_t bytes) {
  return fmt::format("bytes={}-{}", offset, offset + bytes - 1);
}

class Object final : public Source {
 public:
  Object(ClientPtr client, ObjectAddress address)
      : client_(std::move(client)),
        address_(std::move(address)),
        name_(detail::shown(address_.path)) {
    try {
      client_->persist([&] { read_start(); });
    } catch (const Fault& fault) {
      if (fault.status != 416) {  // An empty file has no first byte.
        throw;
      }
    }
  }

  const std::string& name() const override { return name_; }
  const std::filesystem::path& path() const override { return address_.path; }
  std::uint64_t size() const override { return size_; }
  std::string version() const override {
    return fmt::format("{} {} {}", size_, address_.fixed_version, etag_ + modified_);
  }
  /// Each reply has been checked.
  void check_unchanged() const override {}
  Pace pace() const override { return {.is_remote = true}; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override;
  SourcePtr will_need(const Demand& demand, const ReadMode& mode) const override;

  const Client& client() const { return *client_; }
  const Fetcher::Fetch& fetch_function() const { return fetch_; }
  /// Sends one request for this version of the file.
  std::unique_ptr<Exchange> send(Request request) const;
  Request whole_request() const {
    return {.name = name_, .url = address_.url, .headers = {{"accept-encoding", "identity"}}};
  }
  /// Throws if the file's first bytes, as a new reply has them, are no longer the same.
  void check_start(Bytes bytes, std::uint64_t offset) const {
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    if (offset < start_.size() &&
        !text.starts_with(std::string_view(start_).substr(offset, text.size()))) {
      refuse_change();
    }
  }
  [[noreturn]] void refuse_change() const {
    throw FormatError(name_ + ": the file changed after it was opened; open it again");
  }
  /// Throws unless the reply has that many more bytes.
  void receive(Exchange& reply, std::size_t bytes, const Receiver& receiver) const {
    if (!reply.receive(bytes, receiver)) {
      Fault fault(name_ + ": the server's reply ends too soon", EIO, name_);
      fault.may_pass = true;
      throw Fault(std::move(fault));
    }
  }

 private:
  struct Window {
    std::uint64_t offset;
    std::string bytes;
    /// Where the reads that led up to it, one after another, began.
    std::uint64_t run_start;
  };

  void read_start();
  void check_encoding(const Exchange& reply) const;
  void check_range(const Exchange& reply, std::uint64_t offset, std::size_t bytes) const;
  void fetch(Bytes dst, std::uint64_t offset) const;
  void fetch_range(ByteRange range, const Receiver& receiver) const;
  void fetch_from_stream(Bytes dst, std::uint64_t offset) const;

  ClientPtr client_;
  ObjectAddress address_;
  std::string name_;
  std::uint64_t size_ = 0;
  std::string etag_;
  std::string modified_;
  bool has_ranges_ = true;
  std::string start_;
  Fetcher::Fetch fetch_ = std::bind_front(&Object::fetch_range, this);

  mutable std::mutex mutex_;
  mutable std::string link_;
  mutable std::deque<Window> windows_;

  mutable std::mutex copy_mutex_;
  mutable std::uint64_t skipped_bytes_ = 0;
  mutable std::optional<os::File> copy_;
};

/// One pass over a file, from its start. After a fault it starts again, and checks that the bytes
/// which it skips are those that it has given.
class Pass {
 public:
  explicit Pass(const Object& object) : object_(object) {}

  std::uint64_t position() const { return position_; }

  /// `offset` is not before `position()`.
  void read(Bytes dst, std::uint64_t offset) {
    object_.client().persist(
        [&] {
          std::unique_ptr<Exchange> reply = reply_ ? std::move(reply_) : catch_up();
          skip_to(*reply, offset);
          while (position_ < offset + dst.size()) {
            const Bytes rest = dst.subspan(position_ - offset);
            advance(*reply, rest.first(std::min(stream_step_bytes, rest.size())));
          }
          reply_ = std::move(reply);
        },
        &position_);
  }

  void close() { reply_.reset(); }

 private:
  void advance(Exchange& reply, Bytes dst) {
    object_.receive(reply, dst.size(), copying_to(dst.data()));
    object_.check_start(dst, position_);
    crc_ = libdeflate_crc32(crc_, dst.data(), dst.size());
    position_ += dst.size();
  }

  void skip_to(Exchange& reply, std::uint64_t offset) {
    for (std::string skipped; position_ < offset;) {
      skipped.resize(std::min(stream_step_bytes, offset - position_));
      advance(reply, bytes_of(skipped));
    }
  }

  std::unique_ptr<Exchange> catch_up() const {
    std::unique_ptr<Exchange> reply = object_.send(object_.whole_request());
    Pass again(object_);
    again.skip_to(*reply, position_);
    if (again.crc_ != crc_) {
      object_.refuse_change();
    }
    return reply;
  }

  const Object& object_;
  std::unique_ptr<Exchange> reply_;
  std::uint64_t position_ = 0;
  std::uint32_t crc_ = 0;
};

/// A job's source, where the server has no ranges.
class StreamedObject final : public Wrapper {
 public:
  StreamedObject(const Object& object, std::uint64_t end)
      : Wrapper(borrowed(object)), end_(end), pass_(object) {}

  Pace pace() const override { return {.is_sequential = true, .is_remote = true}; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    const std::lock_guard lock(mutex_);
    if (has_gone_back_ || offset < pass_.position()) {
      has_gone_back_ = true;
      pass_.close();
      inner().read(dst, bytes, offset);
      return;
    }
    pass_.read({static_cast<std::byte*>(dst), bytes}, offset);
    if (pass_.position() >= end_) {  // A simple server sends the next file only after this one.
      pass_.close();
    }
  }

 private:
  std::uint64_t end_;
  mutable std::mutex mutex_;
  mutable Pass pass_;
  mutable bool has_gone_back_ = false;
};

/// A job's source, where the server has ranges.
class FetchedObject final : public Wrapper {
 public:
  FetchedObject(const Object& object, std::shared_ptr<Fetcher> fetcher)
      : Wrapper(borrowed(object)), file_(object.fetch_function()), fetcher_(std::move(fetcher)) {}

  /// The fetcher joins the ranges, so reads skip every gap.
  Pace pace() const override { return {.step_bytes = mib, .gap_bytes = 0, .is_remote = true}; }
  void expect(ByteRange range) const override { fetcher_->expect(file_, range); }
  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    fetcher_->read(file_, {static_cast<std::byte*>(dst), bytes}, offset);
  }

 private:
  const Fetcher::Fetch& file_;
  std::shared_ptr<Fetcher> fetcher_;
};

// A signed link allows one method, so this is a GET and not a HEAD.
void Object::read_start() {
  Request request = whole_request();
  request.headers["range"] = range_header(0, first_request_bytes);
  const std::unique_ptr<Exchange> reply = client_->send(request);
  check_encoding(*reply);
  link_ = reply->url();
  etag_ = reply->header("etag");
  modified_ = reply->header("last-modified");
  // A date in seconds doesn't tell apart two versions that were written in this second.
  const bool is_dated = !modified_.empty() && (!etag_.empty() || reply->age().value_or(1s) != 0s);
  has_ranges_ = reply->status() == 206 &&
                (etag_.starts_with('"') || is_dated || !address_.fixed_version.empty());
  const std::optional<std::uint64_t> size = size_in(*reply);
  if (!size && reply->status() != 206) {
    start_ = reply->text(most_text_bytes);
    size_ = start_.size();
    return;
  }
  size_ = size.value_or(0);
  start_.resize(std::min<std::uint64_t>(size_, first_request_bytes));
  if (reply->status() == 206) {
    check_range(*reply, 0, start_.size());
  }
  receive(*reply, start_.size(), copying_to(start_.data()));
}

void Object::check_encoding(const Exchange& reply) const {
  if (const std::string encoding = reply.header("content-encoding");
      !encoding.empty() && encoding != "identity" && encoding != "aws-chunked") {
    throw FormatError(fmt::format("{}: the server sends it compressed, as {}; store it as it is",
                                  name_, detail::quote(encoding)));
  }
}

void Object::check_range(const Exchange& reply, std::uint64_t offset, std::size_t bytes) const {
  const std::string wanted = fmt::format("bytes {}-{}/{}", offset, offset + bytes - 1, size_);
  const std::string length = reply.header("content-length");
  if (reply.status() != 206 || reply.header("content-range") != wanted ||
      (!length.empty() && detail::to_number(length) != bytes)) {
    throw FormatError(
        fmt::format("{}: the server was asked for {}, and answers HTTP {} with others", name_,
                    wanted, reply.status()));
  }
}

std::unique_ptr<Exchange> Object::send(Request request) const {
  if (etag_.starts_with('"')) {
    request.headers["if-match"] = etag_;
  } else if (!modified_.empty()) {
    request.headers["if-unmodified-since"] = modified_;
  }
  const auto send_to = [&](std::string url, bool may_have_expired) -> std::unique_ptr<Exchange> {
    request.url = std::move(url);
    try {
      return client_->send(request);
    } catch (const Fault& fault) {
      if (fault.status == 412 || fault.status == 416 ||
          (fault.status == 404 && !may_have_expired)) {
        refuse_change();
      }
      if (!may_have_expired || fault.may_pass || fault.status == 0) {
        throw;
      }
      return nullptr;
    }
  };
  std::unique_lock lock(mutex_);
  std::string link = link_;
  lock.unlock();
  const bool is_redirected = !link.ends_with(address_.url);
  std::unique_ptr<Exchange> reply = is_redirected ? send_to(std::move(link), true) : nullptr;
  reply = reply ? std::move(reply) : send_to(address_.url, false);

  // A server may ignore the condition. Copies of a file on several servers differ in their dates.
  const std::optional<std::uint64_t> size = size_in(*reply);
  if ((size && *size != size_) ||
      (!etag_.empty() && !reply->header("etag").empty()
           ? reply->header("etag") != etag_
           : address_.fixed_version.empty() && (reply->header("last-modified") != modified_ ||
                                                (has_ranges_ && modified_.empty())))) {
    refuse_change();
  }
  check_encoding(*reply);
  lock.lock();
  link_ = reply->url();
  return reply;
}

void Object::fetch(Bytes dst, std::uint64_t offset) const {
  if (has_ranges_ || offset + dst.size() <= start_.size()) {
    fetch_range({offset, offset + dst.size()}, copying_to(dst.data()));
  } else {
    fetch_from_stream(dst, offset);
  }
}

void Object::fetch_range(ByteRange range, const Receiver& receiver) const {
  if (range.end <= start_.size()) {
    receiver(std::string_view(start_).substr(range.begin, range.size()));
    return;
  }
  client_->persist(
      [&] {
        Request request = whole_request();
        request.headers["range"] = range_header(range.begin, range.size());
        const std::unique_ptr<Exchange> reply = send(request);
        check_range(*reply, range.begin, range.size());
        receive(*reply, range.size(), [&](std::string_view bytes) {
          receiver(bytes);
          range.begin += bytes.size();
        });
      },
      &range.begin);
}

void Object::fetch_from_stream(Bytes dst, std::uint64_t offset) const {
  const std::lock_guard lock(copy_mutex_);
  skipped_bytes_ += offset;
  if (!copy_ && skipped_bytes_ > most_skipped_bytes) {
    Pass pass(*this);
    copy_ = os::spill(size_, std::bind_front(&Pass::read, &pass));
  }
  copy_ ? copy_->read(dst.data(), dst.size(), offset) : Pass(*this).read(dst, offset);
}

// A window grows with the reads that have led up to it, so a long header takes few requests.
void Object::read(void* dst, std::size_t bytes, std::uint64_t offset) const {
  check_within(offset, bytes);
  char* rest = static_cast<char*>(dst);
  const auto take = [&](const std::string& known, std::uint64_t start) {
    const std::size_t count = known.copy(rest, bytes, offset - start);
    rest += count;
    offset += count;
    bytes -= count;
  };
  std::uint64_t run_start = offset;
  if (offset <= start_.size()) {
    take(start_, run_start = 0);
  }
  std::unique_lock lock(mutex_);
  for (const Window& window : windows_) {
    if (offset >= window.offset && offset <= window.offset + window.bytes.size()) {
      take(window.bytes, window.offset);
      run_start = window.run_start;
    }
  }
  lock.unlock();
  if (bytes == 0 || bytes >= largest_window_bytes) {
    fetch({reinterpret_cast<std::byte*>(rest), bytes}, bytes == 0 ? 0 : offset);
    return;
  }
  const std::uint64_t ahead =
      std::min<std::uint64_t>((offset - run_start) / 2, largest_window_bytes);
  const std::uint64_t end = detail::round_up(offset + std::max(bytes, ahead), window_alignment);
  Window window{offset - offset % window_alignment, {}, run_start};
  window.bytes.resize(std::min(end, size_) - window.offset);
  fetch(bytes_of(window.bytes), window.offset);
  take(window.bytes, window.offset);
  lock.lock();
  std::erase_if(windows_, [&](const Window& old) {
    return old.bytes.size() > first_request_bytes && window.bytes.size() > first_request_bytes;
  });
  if (windows_.size() == most_windows) {
    windows_.pop_front();
  }
  windows_.push_back(std::move(window));
}

SourcePtr Object::will_need(const Demand& demand, const ReadMode& mode) const {
  if (!has_ranges_) {
    const std::lock_guard lock(copy_mutex_);
    return copy_ || size_ == start_.size()
               ? borrowed(*this)
               : std::make_shared<StreamedObject>(*this, demand.range.end);
  }
  if (!mode.fetcher) {
    mode.fetcher = std::make_shared<Fetcher>(client_->remote());
  }
  return std::make_shared<FetchedObject>(*this, mode.fetcher);
}

}  // namespace

SourcePtr open_object(ClientPtr client, ObjectAddress address) {
  return std::make_shared<Object>(std::move(client), std::move(address));
}

}  // namespace tonnage::io
