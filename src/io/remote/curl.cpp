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

Curl::Symbol Curl::find(const char* name) {
  void* const library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* const address = library != nullptr ? dlsym(library, name) : nullptr;
  if (address == nullptr) {
    throw StateError(fmt::format("a URL needs libcurl, which Debian calls libcurl4: {}",
                                 dlerror()));  // NOLINT(*-mt-unsafe): glibc's is safe.
  }
  return {address};
}

Curl::Curl() {
  const decltype(&curl_global_init) global_init = find("curl_global_init");
  const decltype(&curl_version_info) version_info = find("curl_version_info");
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
