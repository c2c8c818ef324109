#include "io/remote/curl.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <memory>
#include <tonnage/error.hpp>

namespace tonnage::io {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

CurlText owned_by_curl(char* text) {
  if (text == nullptr) {
    throw std::bad_alloc();
  }
  return {text, curl().free};
}

}  // namespace

Curl::Curl() {
  void* const library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = library != nullptr ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
    if (function == nullptr) {
      throw StateError(fmt::format("a URL needs libcurl, which Debian calls libcurl4: {}",
                                   dlerror()));  // NOLINT(*-mt-unsafe): glibc's is safe.
    }
  };
  find(easy_cleanup, "curl_easy_cleanup");
  find(easy_escape, "curl_easy_escape");
  find(easy_init, "curl_easy_init");
  find(easy_reset, "curl_easy_reset");
  find(easy_setopt, "curl_easy_setopt");
  find(easy_strerror, "curl_easy_strerror");
  find(easy_unescape, "curl_easy_unescape");
  find(free, "curl_free");
  find(getdate, "curl_getdate");
  find(multi_add_handle, "curl_multi_add_handle");
  find(multi_cleanup, "curl_multi_cleanup");
  find(multi_info_read, "curl_multi_info_read");
  find(multi_init, "curl_multi_init");
  find(multi_perform, "curl_multi_perform");
  find(multi_poll, "curl_multi_poll");
  find(multi_remove_handle, "curl_multi_remove_handle");
  find(share_cleanup, "curl_share_cleanup");
  find(share_init, "curl_share_init");
  find(share_setopt, "curl_share_setopt");
  find(slist_append, "curl_slist_append");
  find(slist_free_all, "curl_slist_free_all");
  find(url, "curl_url");
  find(url_cleanup, "curl_url_cleanup");
  find(url_get, "curl_url_get");
  find(url_set, "curl_url_set");

  decltype(&curl_global_init) global_init = nullptr;
  decltype(&curl_version_info) version_info = nullptr;
  find(global_init, "curl_global_init");
  find(version_info, "curl_version_info");
  if (const CURLcode code = global_init(CURL_GLOBAL_DEFAULT); code != CURLE_OK) {
    throw StateError(fmt::format("libcurl can't start: {}", easy_strerror(code)));
  }
  signs = version_info(CURLVERSION_FIRST)->version_num >= CURL_VERSION_BITS(7, 88, 0);
}

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

std::string escaped(std::string_view text) {
  return owned_by_curl(curl().easy_escape(nullptr, std::string(text).c_str(), 0)).get();
}

std::string escaped_path(std::string_view path) {
  std::string text;
  for (std::size_t slash = 0; (slash = path.find('/')) != std::string_view::npos;
       path.remove_prefix(slash + 1)) {
    text += escaped(path.substr(0, slash)) + '/';
  }
  return text + escaped(path);
}

std::string unescaped(std::string_view text) {
  int size = 0;
  const CurlText result =
      owned_by_curl(curl().easy_unescape(nullptr, std::string(text).c_str(), 0, &size));
  return {result.get(), static_cast<std::size_t>(size)};
}

Url::Url(const std::string& given, const std::string& name, const std::string& base) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl().url(), curl().url_cleanup);
  const auto check = [&](bool is_well_formed) {
    if (!is_well_formed) {
      throw ValueError(name + " is no URL that starts with https:// or http://");
    }
  };
  for (const std::string* const step : {&base, &given}) {
    check(step->empty() || curl().url_set(url.get(), CURLUPART_URL, step->c_str(),
                                          CURLU_URLENCODE | CURLU_ALLOW_SPACE) == CURLUE_OK);
  }
  const auto part = [&](CURLUPart which, unsigned flags) {
    char* value = nullptr;
    check(curl().url_get(url.get(), which, &value, flags) == CURLUE_OK);
    return std::string(owned_by_curl(value).get());
  };
  text = part(CURLUPART_URL, 0);
  check(text.starts_with("https://") || text.starts_with("http://"));
  origin = fmt::format("{}://{}:{}", part(CURLUPART_SCHEME, 0), part(CURLUPART_HOST, 0),
                       part(CURLUPART_PORT, CURLU_DEFAULT_PORT));
}

}  // namespace tonnage::io
