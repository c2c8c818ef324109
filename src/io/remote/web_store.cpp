// The folder of an https:// or http:// URL, as a store. HTTP has no listing, so a folder holds
// those of the usual names that the server has.
#include <tonnage/interop/urls.hpp>

#include "io/remote/object.hpp"
#include "io/remote/remote_store.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

/// A URL in the parts that requests need. Only `path` may appear in a message.
struct WebAddress {
  explicit WebAddress(const std::string& given) : url(Url(given, detail::shown(given)).text) {
    url.resize(std::min(url.size(), url.find('#')));
    const std::size_t end = std::min(url.size(), url.find('?'));
    const std::size_t slash = url.rfind('/', end - 1);
    folder = url.substr(0, slash);
    query = url.substr(end);
    root = detail::shown(folder);
    root.erase(root.find_last_not_of('/') + 1);
    path = root + '/' + unescaped(url.substr(slash + 1, end - slash - 1));
  }

  std::string url;
  std::string folder;
  std::string query;
  std::string root;
  fs::path path;
};

class WebStore final : public RemoteStore {
 public:
  WebStore(const WebAddress& address, const Remote& remote, UsualNames usual)
      : RemoteStore(address.root, {}, std::move(usual)),
        address_(address),
        client_(std::make_shared<Client>(address.root, address.folder, remote)) {}

  bool is_folder(const fs::path& path) const override {
    return key_of(path).empty() || !path.has_filename();
  }

 private:
  // A signed link may depend on how its path is escaped. Its query may serve a whole folder.
  SourcePtr open_anew(const fs::path& path) const override {
    const std::string key = key_of(path);
    return open_object(
        client_,
        {path, path == address_.path ? address_.url : '/' + escaped_path(key) + address_.query});
  }

  // A bucket that can't be listed refuses a missing file. A link that is signed for one file is
  // refused for the config beside it, which may well exist.
  bool means_missing(const fs::path& path, const Fault& fault) const override {
    return fault.status == 404 || (fault.status == 403 && path != address_.path &&
                                   (address_.query.empty() || !address_.path.has_filename()));
  }

  Folder list_anew(const fs::path& path) const override { return try_usual_names(path); }

  WebAddress address_;
  ClientPtr client_;
};

}  // namespace

StoredPath in_web_store(const std::string& url, const Remote& remote, UsualNames usual) {
  const WebAddress address(url);
  return {std::make_shared<WebStore>(address, remote, std::move(usual)), address.path};
}

}  // namespace tonnage::io
