#include "io/remote/client.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <random>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "os/waiting.hpp"

namespace tonnage::io {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t most_connections = 256;
constexpr int most_redirects = 10;
constexpr int most_recoveries = 2;
constexpr int slow_timeout_factor = 8;
constexpr milliseconds first_back_off(100);
constexpr milliseconds longest_back_off(30'000);

/// Connections that fail together must not all come back together.
milliseconds back_off(std::size_t failures, milliseconds asked) {
  std::random_device random;
  const milliseconds least = first_back_off * (1 << std::min<std::size_t>(failures - 1, 10));
  return std::min(std::max(least, asked) + least * (random() % 64) / 128, longest_back_off);
}

/// An error's body is only a help in naming the cause.
std::string text_of_refusal(Exchange& reply) {
  try {
    return reply.text(64 * detail::kib);
  } catch (const Fault&) {
    return {};
  } catch (const FormatError&) {
    return {};
  }
}

}  // namespace

/// Runs `attempt` on one of the connections. A forked child doesn't count its own, since it has the
/// parent's count and none of the threads that would lower it.
void Client::in_turn(const std::function<void()>& attempt) const {
  if (gate_.process != getpid()) {
    attempt();
    return;
  }
  std::unique_lock lock(gate_.mutex);
  os::wait_until(gate_.opened, lock, [&] { return gate_.in_use < remote_.connections; });
  ++gate_.in_use;
  lock.unlock();
  const detail::OnExit leaving([&] {
    lock.lock();
    --gate_.in_use;
    gate_.opened.notify_one();
  });
  attempt();
}

Client::Client(const std::string& name, const std::string& base, Remote remote)
    : base_(Url(base, name).text), remote_(std::move(remote)) {
  base_.erase(base_.find_last_not_of('/') + 1);
  gate_.process = getpid();
  if (remote_.connections == 0 || remote_.connections > most_connections) {
    throw ValueError(fmt::format("connections must be from 1 to {}, and not {}", most_connections,
                                 remote_.connections));
  }
  if (remote_.timeout.count() <= 0 || !(remote_.max_overread >= 1)) {
    throw ValueError("timeout must be above 0, and max_overread at least 1");
  }
  remote_.timeout = std::min<milliseconds>(remote_.timeout, std::chrono::days(1));
  for (const auto& [header, value] : std::exchange(remote_.headers, {})) {
    if (!value.empty()) {
      remote_.headers[detail::lower_case(header)] = value;
    }
  }
}

std::unique_ptr<Exchange> Client::send(const Request& request) const {
  std::string url = request.url;
  for (int redirects = 0, recoveries = 0;;) {
    os::WaitHook::poll();
    Request sent = request;
    const std::string home = base();
    const bool is_relative = url.starts_with('/');
    sent.url = is_relative ? home + url : url;
    sent.timeout = remote_.timeout * (request.is_slow ? slow_timeout_factor : 1);
    sent.certificates = certificates_;
    const bool is_own = is_relative || Url(url, sent.name).origin == Url(home, sent.name).origin;
    if (is_own) {
      sent.headers.insert(remote_.headers.begin(), remote_.headers.end());
      sign(sent);
    }
    auto reply = std::make_unique<Exchange>(sent);
    has_had_reply_ = true;
    if (reply->status() < 300) {
      return reply;
    }
    const std::string text = text_of_refusal(*reply);
    if (is_own && recoveries < most_recoveries && recovers(sent, *reply, text)) {
      ++recoveries;
      continue;
    }
    const std::string location = reply->header("location");
    if (reply->status() >= 400 || location.empty() || sent.method != "GET" ||
        ++redirects > most_redirects) {
      throw refusal(sent, *reply, text);
    }
    url = Url(location, sent.name + ": what the server redirects to", sent.url).text;
    if (sent.url.starts_with("https:") && !url.starts_with("https:")) {
      throw Fault(sent.name + ": the server redirects from https to http, which anyone could forge",
                  EIO, sent.name);
    }
  }
}

void Client::persist(const std::function<void()>& attempt, const std::uint64_t* progress) const {
  for (std::size_t failures = 0;;) {
    const std::uint64_t before = progress != nullptr ? *progress : 0;
    milliseconds asked{};
    try {
      in_turn(attempt);
      return;
    } catch (const Fault& fault) {
      failures = progress != nullptr && *progress > before ? 1 : failures + 1;
      if (!fault.may_pass || failures > remote_.retries ||
          (fault.found_no_server && !has_had_reply_)) {
        throw;
      }
      asked = fault.retry_after;
    }
    os::pause_for(back_off(failures, asked));
  }
}

Answer Client::ask(const Request& request) const {
  Answer answer;
  persist([&] {
    answer.reply = send(request);
    answer.text = answer.reply->text(most_text_bytes);
    // S3 says "OK" before a long piece of work, and reports a failure in the body.
    if (request.method != "GET" && !reason_in(*answer.reply, answer.text).empty()) {
      throw refusal(request, *answer.reply, answer.text);
    }
  });
  return answer;
}

std::string Client::reason_in(const Exchange& /*reply*/, const std::string& /*text*/) const {
  return {};
}

std::string Client::likely_cause(const Request& /*sent*/, int status,
                                 const std::string& /*reason*/) const {
  return status == 401 || status == 403   ? "the link may have expired, or need other credentials"
         : status == 404 || status == 410 ? "there is no such file; a folder's URL ends in /"
         : status == 429 || status == 503 ? "the server is busy; try fewer connections"
         : status >= 500 || status < 300  ? "the server has failed"
         : status < 400                   ? "the server's redirects lead nowhere"
                                          : "the server refuses the request";
}

// A reply's body may repeat the request's secrets, so a message takes only one word from it.
Fault Client::refusal(const Request& sent, const Exchange& reply, const std::string& text) const {
  const int status = reply.status();
  std::string reason = reason_in(reply, text);
  if (reason.size() > 48 || detail::lower_case(reason).find_first_not_of(
                                "abcdefghijklmnopqrstuvwxyz") != std::string::npos) {
    reason.clear();
  }
  const bool may_pass = status == 408 || status == 429 || (status >= 500 && status != 501) ||
                        reason == "InternalError" || reason == "SlowDown" ||
                        reason == "RequestTimeout" || reason == "BadDigest" ||
                        reason == "InvalidDigest" || reason == "XAmzContentChecksumMismatch";
  Fault fault(fmt::format("{}: HTTP {}{}{}: {}", sent.name, status,
                          reason.empty() ? "" : " (" + reason + ')',
                          may_pass ? fmt::format(" after {} retries", remote_.retries) : "",
                          likely_cause(sent, status, reason)),
              status == 401 || status == 403   ? EACCES
              : status == 404 || status == 410 ? ENOENT
                                               : EIO,
              sent.name);
  fault.may_pass = may_pass;
  fault.status = status;
  fault.reason = reason;
  const std::string retry_after = reply.header("retry-after");
  std::uint16_t seconds = 0;
  std::from_chars(retry_after.data(), retry_after.data() + retry_after.size(), seconds);
  fault.retry_after = std::chrono::seconds(seconds);
  return fault;
}

}  // namespace tonnage::io
