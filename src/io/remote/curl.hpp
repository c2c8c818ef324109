// libcurl, which is loaded at the first URL. So a program that reads only local files neither needs
// it nor pays for it.
#pragma once

#include <curl/curl.h>

#include <string>
#include <string_view>

namespace tonnage::io {

/// Its functions, without the "curl_" of their names.
class Curl {
  /// A function's address, which takes the type of the member that it is given to.
  struct Symbol {
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };
  static Symbol find(const char* name);

 public:
  Curl();

  decltype(&curl_easy_cleanup) easy_cleanup = find("curl_easy_cleanup");
  decltype(&curl_easy_escape) easy_escape = find("curl_easy_escape");
  decltype(&curl_easy_init) easy_init = find("curl_easy_init");
  decltype(&curl_easy_reset) easy_reset = find("curl_easy_reset");
  decltype(&curl_easy_setopt) easy_setopt = find("curl_easy_setopt");
  decltype(&curl_easy_strerror) easy_strerror = find("curl_easy_strerror");
  decltype(&curl_easy_unescape) easy_unescape = find("curl_easy_unescape");
  decltype(&curl_free) free = find("curl_free");
  decltype(&curl_getdate) getdate = find("curl_getdate");
  decltype(&curl_multi_add_handle) multi_add_handle = find("curl_multi_add_handle");
  decltype(&curl_multi_cleanup) multi_cleanup = find("curl_multi_cleanup");
  decltype(&curl_multi_info_read) multi_info_read = find("curl_multi_info_read");
  decltype(&curl_multi_init) multi_init = find("curl_multi_init");
  decltype(&curl_multi_perform) multi_perform = find("curl_multi_perform");
  decltype(&curl_multi_poll) multi_poll = find("curl_multi_poll");
  decltype(&curl_multi_remove_handle) multi_remove_handle = find("curl_multi_remove_handle");
  decltype(&curl_share_cleanup) share_cleanup = find("curl_share_cleanup");
  decltype(&curl_share_init) share_init = find("curl_share_init");
  decltype(&curl_share_setopt) share_setopt = find("curl_share_setopt");
  decltype(&curl_slist_append) slist_append = find("curl_slist_append");
  decltype(&curl_slist_free_all) slist_free_all = find("curl_slist_free_all");
  decltype(&curl_url) url = find("curl_url");
  decltype(&curl_url_cleanup) url_cleanup = find("curl_url_cleanup");
  decltype(&curl_url_get) url_get = find("curl_url_get");
  decltype(&curl_url_set) url_set = find("curl_url_set");

  /// Whether it is new enough to sign requests to S3.
  bool signs = false;
};

/// Throws StateError if libcurl isn't installed.
const Curl& curl();

/// Escapes all but letters, digits and "-._~", as S3's signatures need.
std::string escaped(std::string_view text);
/// The same, but leaves the slashes.
std::string escaped_path(std::string_view path);
std::string unescaped(std::string_view text);

struct Url {
  /// Resolves `given` against `base`, if there is one. Throws a ValueError, which starts with
  /// `name`, unless the result is a URL of http or https.
  Url(const std::string& given, const std::string& name, const std::string& base = {});

  /// With escapes for spaces and for other scripts.
  std::string text;
  /// The scheme, the host and the port.
  std::string origin;
};

}  // namespace tonnage::io
