#include "io/remote/bucket_writer.hpp"

#include <fmt/format.h>
#include <libdeflate.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <sstream>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/urls.hpp>
#include <utility>
#include <vector>

#include "os/waiting.hpp"

namespace tonnage::io {
namespace {

using detail::mib;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// S3's limits.
constexpr std::uint64_t least_part_bytes = 5 * mib;
constexpr std::uint64_t most_parts = 10'000;
constexpr std::uint64_t most_object_bytes = std::uint64_t{5} << 40;
/// What a writer's parts take in all, while they go up.
constexpr std::size_t upload_budget_bytes = 170 * mib;
/// What a writer's small files take in all, while they wait for their commits.
constexpr std::size_t most_held_bytes = 8 * mib;
/// A cancelled save waits this long for its aborts, which then go on without it.
constexpr std::chrono::milliseconds abort_patience = 600ms;

constexpr const char* lease_name = ".tonnage-lock";
constexpr std::chrono::seconds lease_time = 10s;
constexpr const char* mark_header = "x-amz-meta-tonnage-upload";

std::string random_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

/// The CRC's four bytes, in base 64.
std::string checksum_of(std::string_view bytes) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::uint64_t bits = std::uint64_t{libdeflate_crc32(0, bytes.data(), bytes.size())} << 4;
  std::string text;
  for (int shift = 30; shift >= 0; shift -= 6) {
    text += digits[(bits >> shift) % 64];
  }
  return text + "==";
}

/// One object's name and URL, from which its requests are made.
struct Key {
  Request request(const char* method, const std::string& query = {},
                  std::string_view body = {}) const {
    Request made{.name = name, .url = url + query, .method = method, .body = body};
    if (made.method == "PUT" || made.method == "POST") {
      made.headers["content-type"] = "application/octet-stream";
    }
    if (made.method == "PUT") {
      made.headers["x-amz-checksum-crc32"] = checksum_of(body);
    }
    return made;
  }

  std::string name;
  std::string url;
};

/// Nothing if the server answers with that status.
std::optional<Answer> ask_unless(const Client& client, const Request& request, int status) {
  try {
    return client.ask(request);
  } catch (const Fault& fault) {
    if (fault.status != status) {
      throw;
    }
    return std::nullopt;
  }
}

/// The threads and buffers that a writer's uploads share.
class Uploader : detail::Immovable {
 public:
  explicit Uploader(std::shared_ptr<const BucketClient> given) : client(std::move(given)) {}
  ~Uploader() {
    parts.stop();
    aborts.release_after(abort_patience);
  }

  /// Waits until one more part of that size fits the budget.
  std::string take_buffer(std::size_t part_bytes) {
    const os::WaitHook hook([&] { parts.check(); });
    std::unique_lock lock(mutex_);
    os::wait_until(given_back_, lock, [&] {
      return sending_buffers_ < std::max<std::size_t>(upload_budget_bytes / part_bytes, 2);
    });
    std::string buffer;
    if (!spare_.empty()) {
      buffer = std::move(spare_.back());
      spare_.pop_back();
    }
    buffer.clear();
    buffer.reserve(part_bytes);
    return buffer;
  }

  /// Sends a part on a thread of its own, once a connection is free. Its bytes are `lent`, or else
  /// in `buffer`, which a later part gets.
  void start(std::function<void(std::string_view)> send, std::string_view lent,
             std::string buffer) {
    parts.wait_for_at_most(client->remote().connections - 1);
    if (!lent.empty()) {
      parts.start([send = std::move(send), lent] { send(lent); });
      return;
    }
    ++sending_buffers_;
    parts.start([this, send = std::move(send), buffer = std::move(buffer)]() mutable {
      send(buffer);
      const std::lock_guard lock(mutex_);
      spare_.push_back(std::move(buffer));
      --sending_buffers_;
      given_back_.notify_one();
    });
  }

  /// For a destructor: a cancel doesn't stop the request, and its failure is no error.
  void remove_soon(const Request& request) noexcept {
    detail::attempt([&] {
      aborts.start([client = client, request] { detail::attempt([&] { client->ask(request); }); });
    });
  }

  std::shared_ptr<const BucketClient> client;
  os::Crew parts;
  os::Crew aborts;

 private:
  std::mutex mutex_;
  std::condition_variable given_back_;
  std::vector<std::string> spare_;
  std::atomic<std::size_t> sending_buffers_ = 0;
};

class Upload final : public Sink {
 public:
  Upload(Uploader& uploader, Key key, std::uint64_t size, bool is_held)
      : uploader_(uploader),
        key_(std::move(key)),
        size_(size),
        part_bytes_(std::max(least_part_bytes, detail::divide_up(size, most_parts))),
        parts_(is_held ? 0 : detail::divide_up(size, part_bytes_)) {}

  ~Upload() override {
    if (is_committed_) {
      return;
    }
    uploader_.parts.stop();  // The save has failed, so its other files go too.
    if (!query_.empty()) {
      uploader_.remove_soon(key_.request("DELETE", "?" + query_));
    }
  }

  bool takes_any_order() const override { return false; }
  bool is_seen_at_once() const override { return false; }

  bool borrows() const override { return !parts_.empty(); }

  void write(std::uint64_t offset, std::string_view bytes) override {
    check_place(offset, bytes.size());
    copy_in(std::exchange(lent_, {}));
    copy_in(bytes);
  }

  // Only a part that lies in one piece goes up from where it is.
  void lend(std::uint64_t offset, std::string_view bytes) override {
    check_place(offset, bytes.size());
    if (lent_.data() + lent_.size() != bytes.data()) {
      copy_in(std::exchange(lent_, bytes.substr(0, 0)));
    }
    lent_ = {lent_.data(), lent_.size() + bytes.size()};
    while (!lent_.empty() && (!filling_.empty() || lent_.size() >= rest_of_part())) {
      const std::string_view some = lent_.substr(0, rest_of_part());
      lent_.remove_prefix(some.size());
      if (filling_.empty()) {
        taken_ += some.size();
        start_part(some);
      } else {
        copy_in(some);
      }
    }
  }

  void end_loans(bool has_failed) override {
    if (has_failed) {
      uploader_.parts.stop();
    } else {
      copy_in(std::exchange(lent_, {}));
      uploader_.parts.wait_for_at_most(0);
    }
  }

  void finish() override {
    if (taken_ != size_) {
      throw StateError(fmt::format("{}: only {} of {} bytes came", key_.name, taken_, size_));
    }
    uploader_.parts.wait_for_at_most(0);
  }

  void commit() {
    if (parts_.empty()) {
      uploader_.client->ask(key_.request("PUT", {}, filling_));
    } else {
      complete();
    }
    is_committed_ = true;
  }

 private:
  struct Part {
    std::string etag;
    std::string checksum;
  };

  void check_place(std::uint64_t offset, std::size_t bytes) const {
    if (offset != taken_ + lent_.size() || bytes > size_ - offset) {
      throw StateError(fmt::format("{}: byte {} would be written after {} of {} bytes", key_.name,
                                   offset, taken_ + lent_.size(), size_));
    }
  }

  std::size_t rest_of_part() const {
    return parts_.empty() ? size_ - taken_
                          : std::min(part_bytes_ - filling_.size(), size_ - taken_);
  }

  // All the shards get their headers first, so a file takes no buffer for its first write.
  void copy_in(std::string_view bytes) {
    while (!bytes.empty()) {
      if (!parts_.empty() && taken_ != 0 && filling_.capacity() < part_bytes_) {
        const std::string start = std::exchange(filling_, uploader_.take_buffer(part_bytes_));
        filling_ += start;
      }
      const std::string_view some = bytes.substr(0, rest_of_part());
      filling_ += some;
      taken_ += some.size();
      bytes.remove_prefix(some.size());
      if (!parts_.empty() && rest_of_part() == 0) {
        start_part({});
      }
    }
  }

  /// Starts the part that ends at `taken_`.
  void start_part(std::string_view lent) {
    uploader_.start([this, number = (taken_ - 1) / part_bytes_](
                        std::string_view bytes) { send_part(number, bytes); },
                    lent, std::exchange(filling_, {}));
  }

  /// The first part to go begins the upload.
  std::string upload_query() {
    const std::lock_guard lock(mutex_);
    if (query_.empty()) {
      Request request = key_.request("POST", "?uploads=");
      request.headers["x-amz-checksum-algorithm"] = "CRC32";
      request.headers[mark_header] = mark_;
      const std::string id = Xml(uploader_.client->ask(request).text).value_of("UploadId");
      if (id.empty()) {
        throw FormatError(key_.name + ": the reply names no upload; is this a server of S3?");
      }
      query_ = "uploadId=" + escaped(id);
    }
    return query_;
  }

  void send_part(std::size_t number, std::string_view bytes) {
    const Request request =
        key_.request("PUT", fmt::format("?partNumber={}&{}", number + 1, upload_query()), bytes);
    parts_[number] = {uploader_.client->ask(request).reply->header("etag"),
                      request.headers.at("x-amz-checksum-crc32")};
  }

  void complete() const {
    pugi::xml_document list;
    pugi::xml_node root = list.append_child("CompleteMultipartUpload");
    for (std::size_t number = 0; number < parts_.size(); ++number) {
      pugi::xml_node part = root.append_child("Part");
      part.append_child("ChecksumCRC32").text() = parts_[number].checksum.c_str();
      part.append_child("ETag").text() = parts_[number].etag.c_str();
      part.append_child("PartNumber").text() = number + 1;
    }
    std::ostringstream stream;
    list.save(stream, "", pugi::format_raw);
    const std::string body = stream.str();
    Request request = key_.request("POST", "?" + query_, body);
    request.is_slow = true;
    try {
      if (!Xml(uploader_.client->ask(request).text).child("CompleteMultipartUploadResult")) {
        throw Fault(key_.name + ": the server hasn't confirmed the upload", EIO, key_.name);
      }
    } catch (const Fault&) {
      // A try whose reply was lost may have worked, and the next one then finds no upload.
      Request probe = key_.request("GET");
      probe.headers["range"] = "bytes=0-0";
      std::string mark;
      detail::attempt([&] { mark = uploader_.client->send(probe)->header(mark_header); });
      if (mark != mark_) {
        throw;
      }
    }
  }

  Uploader& uploader_;
  Key key_;
  std::uint64_t size_;
  std::size_t part_bytes_;
  /// None for a file that waits in memory.
  std::vector<Part> parts_;
  std::string filling_;
  /// The bytes in parts that have started, and in `filling_`. Those in `lent_` come next.
  std::uint64_t taken_ = 0;
  std::string_view lent_;
  std::string mark_ = random_word();
  bool is_committed_ = false;
  std::mutex mutex_;
  /// Names the upload, once it has begun.
  std::string query_;
};

class Lease : detail::Immovable {
 public:
  Lease(Uploader& uploader, Key key, const std::function<void()>& waiting)
      : uploader_(uploader), key_(std::move(key)) {
    wait_for_turn(waiting);
    renewer_.start([this] { keep_renewing(); });
  }
  ~Lease() {
    renewer_.stop();
    if (is_held()) {
      uploader_.remove_soon(key_.request("DELETE"));
    }
  }

  /// Comes before each request of the turn, on any thread.
  void check() const {
    if (!is_held()) {
      throw StateError(key_.name + ": the save lost its turn, as the server was out of reach");
    }
  }

 private:
  /// It ends a while before another save would take it over.
  bool is_held() const { return Clock::now() - lease_time * 3 / 4 < written_at_.load(); }

  void wait_for_turn(const std::function<void()>& waiting) {
    std::string seen;
    for (Clock::time_point since = Clock::now(); !take("if-none-match", "*");
         waiting(), os::pause_for(2 * os::poll_interval)) {
      const std::optional<Answer> held = ask_unless(*uploader_.client, key_.request("GET"), 404);
      const std::string etag = held ? held->reply->header("etag") : "";
      since = std::exchange(seen, etag) == etag ? since : Clock::now();
      // The lease is this one's own if the reply to its request was lost.
      if (held && (held->text.starts_with(owner_) || Clock::now() - since > lease_time) &&
          take("if-match", etag)) {
        return;
      }
    }
  }

  /// It needs none of the client's connections, which the turn may all be using.
  void keep_renewing() {
    for (os::pause_for(lease_time / 5); is_held(); os::pause_for(lease_time / 5)) {
      detail::attempt([&] {
        if (!write("if-match", etag_)) {
          written_at_ = Clock::time_point::min();
        }
      });
    }
  }

  /// False if the condition doesn't hold. A server that knows no conditions has no turns.
  bool write(const char* condition, const std::string& value) {
    const std::string text = owner_ + random_word();
    Request request = key_.request("PUT", {}, text);
    request.headers[condition] = value;
    const Clock::time_point start = Clock::now();
    try {
      etag_ = uploader_.client->send(request)->header("etag");
    } catch (const Fault& fault) {
      if (fault.status == 412 || fault.status == 409 || (fault.status == 404 && value != "*")) {
        return false;
      }
      if (fault.status != 501) {
        throw;
      }
    }
    written_at_ = start;
    return true;
  }

  bool take(const char* condition, const std::string& value) {
    bool is_taken = false;
    uploader_.client->persist([&] { is_taken = write(condition, value); });
    return is_taken;
  }

  Uploader& uploader_;
  Key key_;
  std::string owner_ = random_word();
  std::string etag_;
  std::atomic<Clock::time_point> written_at_;
  os::Crew renewer_;
};

class BucketWriter final : public FolderWriter {
 public:
  BucketWriter(std::shared_ptr<const BucketClient> client, std::filesystem::path folder,
               std::string prefix)
      : uploader_(std::move(client)), folder_(std::move(folder)), prefix_(std::move(prefix)) {}

  Way way() const override { return Way::uploads; }

  std::unique_ptr<Sink> create(const NewFile& file) override {
    if (file.size > most_object_bytes) {
      throw ValueError(key_of(file.name).name + ": an object can have at most 5 TiB; save shards");
    }
    const bool is_held = file.size <= most_held_bytes - held_bytes_;
    held_bytes_ += is_held ? file.size : 0;
    return std::make_unique<Upload>(uploader_, key_of(file.name), file.size, is_held);
  }

  void commit(Sink& file, const std::string& /*name*/) override {
    const os::WaitHook hook(check_turn_);
    dynamic_cast<Upload&>(file).commit();
  }

  void remove(const std::string& name) override {
    const os::WaitHook hook(check_turn_);
    ask_unless(*uploader_.client, key_of(name).request("DELETE"), 404);
  }

  void sync() override {}

  void take_turn(const std::function<void()>& waiting,
                 const std::function<void()>& action) override {
    lease_.emplace(uploader_, key_of(lease_name), waiting);
    action();
    lease_.reset();
  }

 private:
  Key key_of(const std::string& name) const {
    return {detail::shown(folder_ / name), BucketClient::url_of(prefix_ + name)};
  }

  Uploader uploader_;
  std::filesystem::path folder_;
  std::string prefix_;
  std::size_t held_bytes_ = 0;
  std::optional<Lease> lease_;
  std::function<void()> check_turn_ = [this] {
    if (lease_) {
      lease_->check();
    }
  };
};

}  // namespace

std::unique_ptr<FolderWriter> bucket_writer(std::shared_ptr<const BucketClient> client,
                                            std::filesystem::path folder, std::string prefix) {
  return std::make_unique<BucketWriter>(std::move(client), std::move(folder), std::move(prefix));
}

}  // namespace tonnage::io
