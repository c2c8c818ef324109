#include "io/store.hpp"

#include <tonnage/interop/urls.hpp>

#include "io/remote/remote_store.hpp"
#include "os/file.hpp"

namespace tonnage {

namespace fs = std::filesystem;

io::StoredPath io::find_store(const fs::path& path, const Remote& remote, UsualNames usual) {
  if (!detail::is_url(path)) {
    return {local_store(), path};
  }
  const std::string name = os::checked_name(path);
  const std::string& url = path.native();
  if (url.compare(url.find(':'), 3, "://") != 0) {
    throw ValueError(name + ": a URL needs two slashes, and Python's Path drops one");
  }
  if (url.starts_with("https://") || url.starts_with("http://")) {
    return in_web_store(url, remote, std::move(usual));
  }
  if (url.starts_with("s3://")) {
    return in_bucket(url, remote, std::move(usual));
  }
  if (url.starts_with("hf://")) {
    return in_hub_store(url, remote);
  }
  throw ValueError(name +
                   ": a URL must start with https://, http://, s3:// or hf://; for another cloud, "
                   "use its S3 interface or a file object");
}

io::StoredPath io::find_store_to_save(const fs::path& path, const Remote& remote) {
  if (detail::is_url(path) && !path.native().starts_with("s3:")) {
    throw ValueError(os::checked_name(path) + ": a save needs a local path or an s3:// URL");
  }
  return find_store(path, remote);
}

std::vector<std::string> detail::list_folder(const fs::path& folder, const Remote& remote) {
  const auto [store, path] = io::find_store(folder, remote);
  if (!store->is_folder(path)) {
    return {};
  }
  const std::set<std::string> names = store->list_if(path, [](auto /*name*/) { return true; });
  return {names.begin(), names.end()};
}

Source detail::open_file(const fs::path& path, const Remote& remote) {
  const auto [store, within] = io::find_store(path, remote);
  const io::SourcePtr file = store->open(within);
  return {.name = file->name(),
          .size = file->size(),
          .read =
              [file](std::uint64_t offset, std::span<std::byte> dst) {
                file->read(dst.data(), dst.size(), offset);
                file->check_unchanged();
              },
          .is_thread_safe = true};
}

}  // namespace tonnage
