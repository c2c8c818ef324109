#include "io/remote/exchange.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>
#include <vector>

#include "core/fork.hpp"
#include "os/waiting.hpp"

namespace tonnage::io {

/// libcurl's handles, which keep a few sockets open.
struct Exchange::Connection {
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi{curl().multi_init(),
                                                              curl().multi_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy{curl().easy_init(), curl().easy_cleanup};
  /// A forked child shares the sockets, and must neither use them nor end their TLS.
  pid_t process = getpid();
  /// libcurl may refuse options on a handle whose transfer failed early.
  bool has_failed = false;
};

namespace {

/// Each takes three or four descriptors.
constexpr std::size_t most_idle_connections = 160;
constexpr std::size_t most_reply_headers = 256;
constexpr long socket_step_bytes = 128 * detail::kib;

/// The addresses of hosts. If every connection asked for itself, a name server would drop some of
/// the questions, and each of those would cost five seconds.
struct KnownHosts {
  KnownHosts() {
    const auto lock = +[](CURL*, curl_lock_data data, curl_lock_access, void* hosts) {
      static_cast<KnownHosts*>(hosts)->mutexes[data].lock();
    };
    const auto unlock = +[](CURL*, curl_lock_data data, void* hosts) {
      static_cast<KnownHosts*>(hosts)->mutexes[data].unlock();
    };
    const auto sets = [&](CURLSHoption option, auto value) {
      return curl().share_setopt(share.get(), option, value) == CURLSHE_OK;
    };
    if (!sets(CURLSHOPT_USERDATA, this) || !sets(CURLSHOPT_LOCKFUNC, lock) ||
        !sets(CURLSHOPT_UNLOCKFUNC, unlock) || !sets(CURLSHOPT_SHARE, CURL_LOCK_DATA_DNS)) {
      throw std::bad_alloc();
    }
  }

  std::array<std::mutex, CURL_LOCK_DATA_LAST> mutexes;
  std::unique_ptr<CURLSH, decltype(&curl_share_cleanup)> share{curl().share_init(),
                                                               curl().share_cleanup};
};

struct IdleConnections {
  std::mutex mutex;
  std::vector<std::unique_ptr<Exchange::Connection>> all;
};

std::unique_ptr<Exchange::Connection> take_connection() {
  auto& idle = detail::of_this_process<IdleConnections>();
  if (const std::lock_guard lock(idle.mutex); !idle.all.empty()) {
    std::unique_ptr<Exchange::Connection> latest = std::move(idle.all.back());
    idle.all.pop_back();
    return latest;
  }
  return std::make_unique<Exchange::Connection>();
}

}  // namespace

/// A callback of libcurl's that gives its bytes to a member. A short count fails the transfer.
template <void (Exchange::*Take)(std::string_view)>
std::size_t Exchange::pass_to(char* data, std::size_t /*one*/, std::size_t size, void* exchange) {
  Exchange& self = *static_cast<Exchange*>(exchange);
  try {
    (self.*Take)({data, size});
    return size;
  } catch (...) {
    self.thrown_ = std::current_exception();
    return 0;
  }
}

void Exchange::GiveBack::operator()(Connection* connection) const {
  if (connection->process != getpid()) {
    return;
  }
  std::unique_ptr<Connection> owned(connection);
  // This closes the socket of a reply that hasn't ended.
  if (curl().multi_remove_handle(owned->multi.get(), owned->easy.get()) == CURLM_OK &&
      !owned->has_failed) {
    curl().easy_reset(owned->easy.get());
    detail::attempt([&] {
      auto& idle = detail::of_this_process<IdleConnections>();
      if (const std::lock_guard lock(idle.mutex); idle.all.size() < most_idle_connections) {
        idle.all.push_back(std::move(owned));
      }
    });
  }
}

template <class IsReady>
void Exchange::run_until(const IsReady& is_ready) {
  using Clock = std::chrono::steady_clock;
  CURLM* const multi = connection_->multi.get();
  Clock::time_point last_move = Clock::now();
  for (Clock::time_point last_poll = last_move; !is_ready() && !result_;) {
    const curl_off_t moved_before = moved_bytes_;
    int count = 0;
    if (curl().multi_perform(multi, &count) != CURLM_OK) {
      fail(CURLE_OUT_OF_MEMORY);
    }
    if (thrown_) {
      connection_->has_failed = true;
      std::rethrow_exception(thrown_);
    }
    if (const CURLMsg* const message = curl().multi_info_read(multi, &count)) {
      result_ = message->data.result;
    }
    if (is_ready() || result_) {
      break;
    }
    const Clock::time_point now = Clock::now();
    last_move = moved_bytes_ != moved_before ? now : last_move;
    if (now - last_move > timeout_) {
      fail(CURLE_OPERATION_TIMEDOUT);
    }
    if (now - last_poll >= os::poll_interval) {
      os::WaitHook::poll();
      last_poll = now;
    }
    if (curl().multi_poll(multi, nullptr, 0, os::poll_interval.count() / 2, nullptr) != CURLM_OK) {
      fail(CURLE_RECV_ERROR);
    }
  }
  if (!is_ready() && result_ != CURLE_OK) {
    fail(result_.value_or(CURLE_RECV_ERROR));
  }
}

Exchange::Exchange(const Request& request)
    : name_(request.name),
      url_(request.url),
      timeout_(request.timeout),
      header_lines_(nullptr, curl().slist_free_all),
      connection_(take_connection().release()) {
  if (connection_->easy == nullptr || connection_->multi == nullptr) {
    throw SystemError(name_ + ": can't make a connection", EMFILE, name_);
  }
  configure(request);
  if (curl().multi_add_handle(connection_->multi.get(), connection_->easy.get()) != CURLM_OK) {
    throw std::bad_alloc();
  }
  run_until([&] { return has_headers_; });
  if (!has_headers_) {
    fail(CURLE_GOT_NOTHING);
  }
}

Exchange::~Exchange() = default;

void Exchange::configure(const Request& request) {
  const auto set = [&](CURLoption option, auto value) {
    if (const CURLcode code = curl().easy_setopt(connection_->easy.get(), option, value);
        code != CURLE_OK) {
      throw StateError(fmt::format("{}: libcurl refuses its option {}: {}", name_,
                                   static_cast<int>(option), curl().easy_strerror(code)));
    }
  };
  for (const auto& [name, value] : request.headers) {
    const std::string line = fmt::format("{}: {}", name, value);
    if (std::ranges::any_of(line, [](unsigned char letter) { return letter < ' '; })) {
      throw ValueError(fmt::format("{}: the header {} holds a line break or a control character",
                                   name_, detail::quote(name)));
    }
    curl_slist* const first = curl().slist_append(header_lines_.get(), line.c_str());
    if (first == nullptr) {
      throw std::bad_alloc();
    }
    if (!header_lines_) {
      header_lines_.reset(first);
    }
  }
  set(CURLOPT_URL, url_.c_str());
  set(CURLOPT_SHARE, detail::of_this_process<KnownHosts>().share.get());
  set(CURLOPT_HTTPHEADER, header_lines_.get());
  set(CURLOPT_USERAGENT, "tonnage");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_ERRORBUFFER, error_.data());
  // HTTP/2 would send all the ranges through one connection's window.
  set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_HEADERFUNCTION, pass_to<&Exchange::take_header>);
  set(CURLOPT_HEADERDATA, this);
  set(CURLOPT_WRITEFUNCTION, pass_to<&Exchange::take_body>);
  set(CURLOPT_WRITEDATA, this);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFODATA, &moved_bytes_);
  set(
      CURLOPT_XFERINFOFUNCTION, +[](void* moved, curl_off_t /*to_get*/, curl_off_t got,
                                    curl_off_t /*to_send*/, curl_off_t sent) {
        *static_cast<curl_off_t*>(moved) = got + sent;
        return 0;
      });
  if (!request.certificates.empty()) {
    set(CURLOPT_CAINFO, request.certificates.c_str());
  }
  if (request.method == "GET") {
    set(CURLOPT_BUFFERSIZE, socket_step_bytes);
  } else {
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  }
  if (request.method == "PUT" || request.method == "POST") {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
    set(CURLOPT_UPLOAD_BUFFERSIZE, socket_step_bytes);
    // libcurl 7.88 would sign the empty header that turns "Expect" off.
    set(CURLOPT_EXPECT_100_TIMEOUT_MS, 1L);
  }
  if (!request.credentials.access_key_id.empty()) {
    if (!curl().signs) {
      throw StateError(name_ + ": signing a request needs libcurl 7.88 or later");
    }
    set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", request.region).c_str());
    set(CURLOPT_USERNAME, request.credentials.access_key_id.c_str());
    set(CURLOPT_PASSWORD, request.credentials.secret_access_key.c_str());
  }
}

void Exchange::take_header(std::string_view line) {
  if (has_headers_) {  // It follows the body.
    return;
  }
  line = line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
  if (line.starts_with("HTTP/")) {
    headers_.clear();
    line.remove_prefix(std::min(line.find(' ') + 1, line.size()));
    std::from_chars(line.begin(), line.end(), status_);
  } else if (line.empty()) {
    has_headers_ = status_ >= 200;
  } else if (const std::size_t colon = line.find(':');
             colon != std::string_view::npos && headers_.size() < most_reply_headers) {
    headers_[detail::lower_case(std::string(line.substr(0, colon)))] =
        line.substr(std::min(line.find_first_not_of(" \t", colon + 1), line.size()));
  }
}

void Exchange::take_body(std::string_view bytes) {
  const std::size_t count = std::min(bytes.size(), wanted_bytes_);
  if (count != 0) {
    (*receiver_)(bytes.substr(0, count));
    wanted_bytes_ -= count;
  }
  surplus_ += bytes.substr(count);
}

std::string Exchange::header(const std::string& name) const {
  const auto found = headers_.find(name);
  return found != headers_.end() ? found->second : std::string();
}

std::optional<std::chrono::seconds> Exchange::age() const {
  const time_t now = curl().getdate(header("date").c_str(), nullptr);
  const time_t then = curl().getdate(header("last-modified").c_str(), nullptr);
  return now < 0 || then < 0 ? std::nullopt : std::optional(std::chrono::seconds(now - then));
}

bool Exchange::receive(std::size_t bytes, const Receiver& receiver) {
  receiver_ = &receiver;
  wanted_bytes_ = bytes;
  take_body(std::exchange(surplus_, {}));
  run_until([&] { return wanted_bytes_ == 0; });
  return std::exchange(wanted_bytes_, 0) == 0;
}

std::string Exchange::text(std::size_t most_bytes) {
  const auto is_too_long = [&] { return surplus_.size() > most_bytes; };
  run_until(is_too_long);
  if (is_too_long()) {
    throw FormatError(fmt::format("{}: the server's reply is over the limit of {}", name_,
                                  detail::format_bytes(most_bytes)));
  }
  return std::exchange(surplus_, {});
}

void Exchange::fail(CURLcode code) const {
  connection_->has_failed = true;
  // libcurl's details may repeat a proxy's URL, with its password.
  const std::string_view details = error_.data();
  const bool can_tell = !details.empty() && details.find('@') == std::string_view::npos &&
                        code != CURLE_COULDNT_RESOLVE_PROXY;
  const bool is_stalled = code == CURLE_OPERATION_TIMEDOUT;
  const bool found_no_server = code == CURLE_COULDNT_CONNECT ||
                               code == CURLE_COULDNT_RESOLVE_HOST ||
                               code == CURLE_COULDNT_RESOLVE_PROXY;
  const bool is_untrusted =
      code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  const std::string cause =
      is_stalled
          ? fmt::format("nothing moved for {} s", static_cast<double>(timeout_.count()) / 1e3)
          : detail::printable(can_tell ? details : curl().easy_strerror(code));
  Fault fault(fmt::format("{}: {}{}", name_, cause,
                          is_untrusted ? "; CURL_CA_BUNDLE or AWS_CA_BUNDLE can name the "
                                         "certificates to trust"
                                       : ""),
              is_stalled                      ? ETIMEDOUT
              : code == CURLE_COULDNT_CONNECT ? ECONNREFUSED
              : found_no_server               ? EHOSTUNREACH
                                              : EIO,
              name_);
  fault.found_no_server = found_no_server;
  fault.may_pass = is_stalled || found_no_server || code == CURLE_PARTIAL_FILE ||
                   code == CURLE_GOT_NOTHING || code == CURLE_SEND_ERROR ||
                   code == CURLE_RECV_ERROR || code == CURLE_SEND_FAIL_REWIND ||
                   code == CURLE_SSL_CONNECT_ERROR;
  throw Fault(std::move(fault));
}

}  // namespace tonnage::io
