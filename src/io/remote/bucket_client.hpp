// Speaks S3 to one bucket: finds its server, signs requests, and renews credentials.
#pragma once

#include <mutex>
#include <optional>
#include <pugixml.hpp>
#include <string>

#include "io/remote/client.hpp"

namespace tonnage::io {

/// A request's URL is "/" and a key, and its query has sorted names that each have a "=". libcurl
/// 7.88 signs a URL as it is given, and S3 checks the signature of that form.
class BucketClient final : public Client {
 public:
  /// `name` starts the message if the bucket or the options can't work.
  BucketClient(const std::string& name, std::string bucket, const Remote& remote);

  /// Empty for AWS's own.
  const std::string& endpoint() const { return endpoint_; }
  static std::string url_of(std::string_view key) { return '/' + escaped_path(key); }

 private:
  std::string base() const override;
  void sign(Request& request) const override;
  bool recovers(const Request& sent, const Exchange& reply, const std::string& text) const override;
  std::string reason_in(const Exchange& reply, const std::string& text) const override;
  std::string likely_cause(const Request& sent, int status,
                           const std::string& reason) const override;

  /// Asks for new ones if there are none yet, or if they are still those that were `refused`.
  Credentials credentials(const Credentials* refused = nullptr) const;

  std::string bucket_;
  std::string endpoint_;
  std::string certificates_ = variable({"AWS_CA_BUNDLE"});
  mutable std::mutex mutex_;
  mutable std::string region_;
  mutable std::mutex credentials_mutex_;
  mutable std::optional<Credentials> credentials_;
};

/// A reply of S3's. One that is no XML has no elements.
struct Xml : pugi::xml_document {
  explicit Xml(const std::string& text) { load_buffer(text.data(), text.size()); }

  /// The text of one of the root's children. Empty if there is none.
  std::string value_of(const char* name) const { return document_element().child_value(name); }
};

}  // namespace tonnage::io
