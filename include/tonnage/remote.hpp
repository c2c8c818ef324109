#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>

namespace tonnage {

/// Signs requests to S3. With no `access_key_id` they go unsigned.
struct Credentials {
  std::string access_key_id{};
  std::string secret_access_key{};
  std::string session_token{};

  bool operator==(const Credentials&) const = default;
};

/// How to reach a path that starts with https://, http://, s3:// or hf://. Other paths ignore it.
struct Remote {
  /// The server of s3://, such as "http://localhost:9000". By default it comes from
  /// AWS_ENDPOINT_URL_S3 or AWS_ENDPOINT_URL.
  std::string endpoint{};
  /// By default it comes from AWS_REGION or AWS_DEFAULT_REGION, or from the server.
  std::string region{};
  /// Asked before the first request, and again when the server refuses what it gave. Any thread may
  /// call it, one at a time. By default the credentials come from AWS's variables.
  std::function<Credentials()> credentials{};
  /// Sent with each request to the path's own host, and never to a host that it redirects to.
  std::map<std::string, std::string> headers{};
  /// The most requests at a time, from 1 to 256.
  std::size_t connections = 160;
  /// How many times in a row a request is tried again after a fault that may pass.
  std::size_t retries = 6;
  /// A connection that moves no byte for this long counts as dropped.
  std::chrono::milliseconds timeout = std::chrono::seconds(15);
  /// A read transfers at most this many times the bytes that it needs. Raise it to fetch a slice of
  /// columns as whole rows, which takes far fewer requests.
  double max_overread = 1.2;
};

}  // namespace tonnage
