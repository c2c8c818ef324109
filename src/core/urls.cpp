#include <algorithm>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/urls.hpp>

namespace tonnage::detail {

bool is_url(const std::filesystem::path& path) noexcept {
  const std::string_view text = path.native();
  const std::size_t end =
      text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+");
  const std::string_view scheme = text.substr(0, end);
  const bool is_known = scheme == "s3" || scheme == "hf" || scheme == "http" || scheme == "https";
  return !scheme.empty() && text.substr(scheme.size()).starts_with(is_known ? ":/" : "://");
}

std::string shown(const std::filesystem::path& path) {
  std::string text = path.native();
  if (!is_url(path) || text.starts_with("hf:")) {
    return printable(text);
  }
  const std::size_t host = std::min(text.size(), text.find_first_not_of('/', text.find(':') + 1));
  if (!text.starts_with("s3:")) {
    text.resize(std::min(text.size(), text.find_first_of("?#")));
  }
  std::size_t end = std::min(text.size(), text.find('/', host));
  // What follows a colon and is no port is a password, which may hold a slash.
  if (const std::size_t colon = text.find(':', host);
      colon < end && text[host] != '[' && text.find_first_not_of("0123456789", colon + 1) < end) {
    const std::size_t at = text.find('@', colon);
    if (at == std::string::npos) {
      return printable(text.substr(0, host) + "...");
    }
    end = std::max(end, at);
  }
  if (const std::size_t at = text.rfind('@', end); at != std::string::npos) {
    text.erase(host, at + 1 - host);
  }
  return printable(text);
}

}  // namespace tonnage::detail
