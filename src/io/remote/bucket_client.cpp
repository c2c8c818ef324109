#include "io/remote/bucket_client.hpp"

#include <fmt/format.h>

#include <tonnage/interop/text.hpp>

namespace tonnage::io {
namespace {

std::string endpoint_for_s3(const Remote& remote) {
  return remote.endpoint.empty() ? variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"})
                                 : remote.endpoint;
}

/// Whether it can be a part of a host's name, and no more than that.
bool is_plain_name(const std::string& text) {
  return !text.empty() && text.size() <= 255 && !text.starts_with('.') && escaped(text) == text;
}

bool is_region(const std::string& text) {
  return is_plain_name(text) && text.find('.') == std::string::npos;
}

}  // namespace

BucketClient::BucketClient(const std::string& name, std::string bucket, const Remote& remote)
    : Client(name + ": the endpoint",
             endpoint_for_s3(remote).empty() ? "https://s3.amazonaws.com" : endpoint_for_s3(remote),
             remote),
      bucket_(std::move(bucket)),
      endpoint_(endpoint_for_s3(remote).empty() ? "" : Client::base()),
      region_(remote.region.empty() ? variable({"AWS_REGION", "AWS_DEFAULT_REGION"})
                                    : remote.region) {
  region_ = region_.empty() ? "us-east-1" : region_;
  if (!is_plain_name(bucket_) || !is_region(region_)) {
    throw ValueError(
        fmt::format("{}: that is no {}'s name", name, is_region(region_) ? "bucket" : "region"));
  }
}

// AWS's certificate doesn't cover a host whose bucket has a dot in its name.
std::string BucketClient::base() const {
  if (!endpoint_.empty()) {
    return endpoint_ + '/' + bucket_;
  }
  const std::lock_guard lock(mutex_);
  const std::string host =
      fmt::format("s3.{}.amazonaws.com{}", region_, region_.starts_with("cn-") ? ".cn" : "");
  return bucket_.find_first_of("._") != std::string::npos || bucket_ != detail::lower_case(bucket_)
             ? fmt::format("https://{}/{}", host, bucket_)
             : fmt::format("https://{}.{}", bucket_, host);
}

Credentials BucketClient::credentials(const Credentials* refused) const {
  const std::lock_guard lock(credentials_mutex_);
  if (!credentials_ || (refused != nullptr && *refused == *credentials_)) {
    const Credentials given =
        remote().credentials
            ? remote().credentials()
            : Credentials{variable({"AWS_ACCESS_KEY_ID"}), variable({"AWS_SECRET_ACCESS_KEY"}),
                          variable({"AWS_SESSION_TOKEN"})};
    if (given.access_key_id.empty() != given.secret_access_key.empty()) {
      throw ValueError("credentials for S3 need both an access key and its secret");
    }
    credentials_ = given;
  }
  return *credentials_;
}

// A body has a checksum of its own, which is much quicker to take than this hash.
void BucketClient::sign(Request& request) const {
  request.certificates = certificates_.empty() ? request.certificates : certificates_;
  request.credentials = credentials();
  if (request.credentials.access_key_id.empty()) {
    return;
  }
  request.headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD";
  if (!request.credentials.session_token.empty()) {
    request.headers["x-amz-security-token"] = request.credentials.session_token;
  }
  const std::lock_guard lock(mutex_);
  request.region = region_;
}

bool BucketClient::recovers(const Request& sent, const Exchange& reply,
                            const std::string& text) const {
  std::string region = reply.header("x-amz-bucket-region");
  region = region.empty() ? Xml(text).value_of("Region") : region;
  if (reply.status() <= 400 && is_region(region)) {
    const std::lock_guard lock(mutex_);
    const bool is_news = region != (sent.region.empty() ? region_ : sent.region);
    region_ = region;
    if (is_news) {
      return true;
    }
  }
  const bool may_have_expired =
      reply.status() == 401 || reply.status() == 403 ||
      (reply.status() == 400 && reason_in(reply, text).find("Token") != std::string::npos);
  return may_have_expired && credentials(&sent.credentials) != sent.credentials;
}

std::string BucketClient::reason_in(const Exchange& /*reply*/, const std::string& text) const {
  return Xml(text).child("Error").child_value("Code");
}

std::string BucketClient::likely_cause(const Request& sent, int status,
                                       const std::string& reason) const {
  if (reason == "InvalidAccessKeyId" || reason == "SignatureDoesNotMatch") {
    return "the access key or its secret is wrong for this server";
  }
  if (reason.find("Token") != std::string::npos) {
    return "the credentials have expired, or their token is wrong";
  }
  if (reason == "RequestTimeTooSkewed") {
    return "this machine's clock is wrong";
  }
  if (status == 401 || status == 403) {
    return fmt::format(
        "{}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or for a cloud machine's own role "
        "give Remote(credentials=\"instance\") in Python",
        sent.credentials.access_key_id.empty()
            ? "no credentials were found"
            : "these credentials may not do that, or may not list the bucket");
  }
  if (status == 404) {
    return reason == "NoSuchBucket"   ? "there is no such bucket"
           : reason == "NoSuchUpload" ? "something else has aborted the upload"
                                      : "there is no such object";
  }
  return status == 301 || reason == "AuthorizationHeaderMalformed"
             ? "the bucket is in another region; set AWS_REGION"
             : Client::likely_cause(sent, status, reason);
}

}  // namespace tonnage::io
