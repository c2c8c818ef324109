// One HTTP request and its reply, with no redirect and no second try.
//
// The thread that makes an exchange drives it, and takes the body in pieces as it wants them. Its
// waits can be cancelled (os/waiting.hpp). Connections are kept for later exchanges of the process.
#pragma once

#include <array>
#include <chrono>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/remote.hpp>

#include "io/remote/curl.hpp"

namespace tonnage::io {

/// The names are in lower case.
using Headers = std::map<std::string, std::string>;

/// Gets a body's bytes in order, a few at a time. While it waits, the socket holds the next ones.
using Receiver = std::function<void(std::string_view bytes)>;

/// Puts the bytes one after another from `dst` on.
inline Receiver copying_to(void* dst) {
  return [next = static_cast<char*>(dst)](std::string_view bytes) mutable {
    next += bytes.copy(next, bytes.size());
  };
}

struct Request {
  /// What messages call the thing that it is about. It holds no secret, unlike the URL.
  std::string name;
  std::string url;
  std::string method = "GET";
  Headers headers{};
  std::string_view body{};
  /// Whether the server may work long before it answers.
  bool is_slow = false;

  // The client sets the rest.

  std::chrono::milliseconds timeout{};
  /// The file of trusted certificates, if that isn't the system's.
  std::string certificates{};
  /// With a key, the request is signed for S3 in that region.
  Credentials credentials{};
  std::string region{};
};

/// A request that has failed.
class Fault : public SystemError {
 public:
  using SystemError::SystemError;

  /// Whether the same request may work later.
  bool may_pass = false;
  /// Whether no server was reached.
  bool found_no_server = false;
  /// 0 if there was no reply.
  int status = 0;
  /// S3's or the hub's word for the error, such as "NoSuchKey".
  std::string reason{};
  std::chrono::seconds retry_after{};
};

/// Calls throw a Fault if the connection fails.
class Exchange : detail::Immovable {
 public:
  /// Returns once the reply's headers are there. The request's body must outlive the exchange.
  explicit Exchange(const Request& request);
  ~Exchange();

  const std::string& url() const { return url_; }
  int status() const { return status_; }
  /// Empty if the reply has no such header.
  std::string header(const std::string& name) const;
  /// How long ago the file was written, by the server's clock, if the reply says both.
  std::optional<std::chrono::seconds> age() const;

  /// Gives `receiver` the body's next `bytes`. False if the body ends before those.
  bool receive(std::size_t bytes, const Receiver& receiver);
  /// The rest of the body. Throws FormatError if it has more than `most_bytes`.
  std::string text(std::size_t most_bytes);

  struct Connection;

 private:
  struct GiveBack {
    void operator()(Connection* connection) const;
  };

  void configure(const Request& request);
  template <void (Exchange::*Take)(std::string_view)>
  static std::size_t pass_to(char* data, std::size_t one, std::size_t size, void* exchange);
  void take_header(std::string_view line);
  void take_body(std::string_view bytes);
  template <class IsReady>
  void run_until(const IsReady& is_ready);
  [[noreturn]] void fail(CURLcode code) const;

  std::string name_;
  std::string url_;
  std::chrono::milliseconds timeout_;
  int status_ = 0;
  bool has_headers_ = false;
  Headers headers_;
  /// It is only used while `wanted_bytes_` isn't 0.
  const Receiver* receiver_ = nullptr;
  std::size_t wanted_bytes_ = 0;
  /// What a callback has thrown, which can't pass through libcurl.
  std::exception_ptr thrown_;
  /// What has arrived and had no place to go.
  std::string surplus_;
  curl_off_t moved_bytes_ = 0;
  std::optional<CURLcode> result_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> header_lines_;
  std::unique_ptr<Connection, GiveBack> connection_;  // It ends first, as it points to the rest.
};

}  // namespace tonnage::io
