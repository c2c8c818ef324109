// A bucket of S3 as a store. A folder is the start that some keys share, up to a slash.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <tonnage/interop/urls.hpp>

#include "io/remote/bucket_writer.hpp"
#include "io/remote/object.hpp"
#include "io/remote/remote_store.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t most_listed_names = 1'000'000;
constexpr std::size_t most_pages = 10'000;

class BucketStore final : public RemoteStore {
 public:
  BucketStore(std::string root, std::shared_ptr<const BucketClient> client, UsualNames usual)
      : RemoteStore(std::move(root), client->endpoint(), std::move(usual)),
        client_(std::move(client)) {}

  std::chrono::seconds age_of(const fs::path& path) const override {
    try {
      const Answer answer = client_->ask({.name = detail::shown(path),
                                          .url = BucketClient::url_of(key_of(path)),
                                          .headers = {{"range", "bytes=0-0"}}});
      return answer.reply->age().value_or(std::chrono::seconds());
    } catch (const Fault&) {
      return {};
    }
  }

  std::unique_ptr<FolderWriter> write_to(const fs::path& folder,
                                         MissingFolder /*missing*/) const override {
    return bucket_writer(client_, folder, prefix_of(folder));
  }

 private:
  std::string prefix_of(const fs::path& folder) const {
    const std::string key = key_of(folder);
    return key.empty() ? key : key + '/';
  }

  SourcePtr open_anew(const fs::path& path) const override {
    return open_object(client_, {path, BucketClient::url_of(key_of(path))});
  }

  // S3 tells only those who may list a bucket that a file is missing.
  bool means_missing(const fs::path& path, const Fault& fault) const override {
    return RemoteStore::means_missing(path, fault) ||
           (refuses_listing_ && fault.reason == "AccessDenied");
  }

  // A public bucket often allows only reads of its files. A save knows no usual names, as it must
  // see all that it could replace.
  Folder list_anew(const fs::path& path) const override {
    try {
      return ask_for_listing(path);
    } catch (const Fault& fault) {
      if (fault.reason != "AccessDenied" || !knows_usual_names()) {
        throw;
      }
    }
    refuses_listing_ = true;
    return try_usual_names(path);
  }

  Folder ask_for_listing(const fs::path& path) const {
    const std::string name = detail::shown(path);
    const std::string prefix = prefix_of(path);
    Folder folder;
    std::string token;
    for (std::size_t pages = 1;; ++pages) {
      const Xml page(
          client_
              ->ask({name, fmt::format("/?{}delimiter=%2F&encoding-type=url&list-type=2&prefix={}",
                                       token.empty() ? "" : "continuation-token=" + token + '&',
                                       escaped(prefix))})
              .text);
      if (!page.child("ListBucketResult")) {
        throw FormatError(name + ": the reply is no listing; is the endpoint a server of S3?");
      }
      add_names(page, prefix, folder);
      token = escaped(page.value_of("NextContinuationToken"));
      if (page.value_of("IsTruncated") != "true") {
        return folder;
      }
      if (token.empty() || pages == most_pages ||
          folder.files.size() + folder.folders.size() > most_listed_names) {
        throw FormatError(fmt::format("{}: the listing has no end within the limit of {} names",
                                      name, most_listed_names));
      }
    }
  }

  static void add_names(const Xml& page, const std::string& prefix, Folder& folder) {
    const bool is_escaped = page.value_of("EncodingType") == "url";
    for (const pugi::xml_node item : page.document_element()) {
      const bool is_file = std::string_view(item.name()) == "Contents";
      std::string key = item.child_value(is_file ? "Key" : "Prefix");
      if (is_escaped) {
        std::ranges::replace(key, '+', ' ');
        key = unescaped(key);
      }
      if (key.empty() || !key.starts_with(prefix)) {
        continue;
      }
      folder.exists = true;
      // Some tools mark a folder with an empty object, whose key ends in a slash.
      const std::size_t slash = key.find('/', prefix.size());
      if (const std::string name = key.substr(prefix.size(), slash - prefix.size());
          !name.empty() && name != "." && name != "..") {
        (slash == std::string::npos ? folder.files : folder.folders).insert(name);
      }
    }
  }

  std::shared_ptr<const BucketClient> client_;
  mutable std::atomic<bool> refuses_listing_ = false;
};

}  // namespace

StoredPath in_bucket(const std::string& url, const Remote& remote, UsualNames usual) {
  constexpr std::size_t start = std::size("s3://") - 1;
  const std::string root = url.substr(0, url.find('/', start));
  return {std::make_shared<BucketStore>(
              root, std::make_shared<BucketClient>(detail::shown(url), root.substr(start), remote),
              std::move(usual)),
          url};
}

}  // namespace tonnage::io
