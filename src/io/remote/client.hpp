// Makes requests to one server, and sees them through.
//
// The client follows redirects itself, so that the caller's headers and credentials go only to the
// server that they are for. It turns a refusal into an error that names the likely cause, and tries
// again after a fault that may pass. A subclass adds a protocol's own ways to sign and to recover.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <string>
#include <tonnage/interop/sizes.hpp>

#include "io/remote/exchange.hpp"
#include "os/kernel_text.hpp"

namespace tonnage::io {

/// No reply is held in memory that is longer: a listing, or a file that doesn't state its size.
inline constexpr std::size_t most_text_bytes = 64 * detail::mib;

using os::variable;

struct Answer {
  std::unique_ptr<Exchange> reply;
  std::string text;
};

/// Calls are safe from any thread.
class Client : detail::Immovable {
 public:
  /// A request's URL that starts with a slash follows `base`. Throws a ValueError, which starts
  /// with `name`, for options that can't work.
  Client(const std::string& name, const std::string& base, Remote remote);
  virtual ~Client() = default;

  const Remote& remote() const { return remote_; }

  /// One try. Throws a Fault unless the reply is a success.
  std::unique_ptr<Exchange> send(const Request& request) const;
  /// Runs `attempt` until it returns, once one of the connections is free. A Fault that may pass
  /// gets `retries` more tries, which are counted anew whenever `progress` has grown.
  void persist(const std::function<void()>& attempt, const std::uint64_t* progress = nullptr) const;
  /// Sends a request until it gets a whole reply.
  Answer ask(const Request& request) const;

 protected:
  virtual std::string base() const { return base_; }
  /// Comes before each request to the client's own server.
  virtual void sign(Request& /*request*/) const {}
  /// Hears that the own server has refused or redirected a request, and says whether to repeat it.
  virtual bool recovers(const Request& /*sent*/, const Exchange& /*reply*/,
                        const std::string& /*text*/) const {
    return false;
  }
  /// The protocol's word for an error in a reply. Empty if there is none.
  virtual std::string reason_in(const Exchange& reply, const std::string& text) const;
  virtual std::string likely_cause(const Request& sent, int status,
                                   const std::string& reason) const;

 private:
  /// Counts the connections in use.
  struct Gate {
    std::mutex mutex;
    std::condition_variable opened;
    std::size_t in_use = 0;
    pid_t process = 0;
  };
  void in_turn(const std::function<void()>& attempt) const;
  Fault refusal(const Request& sent, const Exchange& reply, const std::string& text) const;

  std::string base_;
  Remote remote_;
  std::string certificates_ = variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  mutable Gate gate_;
  /// Until then, a server that can't be reached is more likely a wrong address than a passing
  /// fault.
  mutable std::atomic<bool> has_had_reply_ = false;
};

using ClientPtr = std::shared_ptr<const Client>;

}  // namespace tonnage::io
