// A file on an HTTP server, as a source.
//
// The first request gets the file's first bytes, its size and its version. Each later range names
// that version, and its reply is checked against it, so a file that changes gives an error and
// never a mixture. A range that breaks off goes on from the byte that it reached. Where the URL
// redirects to a link that expires, the link is kept, and renewed once it is refused.
//
// A server that has no ranges, or names no version, is read as one stream from the file's start. If
// a format would make that start again and again, the file is copied to a temporary one instead.
#pragma once

#include <filesystem>
#include <string>

#include "io/remote/client.hpp"
#include "io/source.hpp"

namespace tonnage::io {

struct ObjectAddress {
  std::filesystem::path path;
  /// As in Request.
  std::string url;
  /// Set if the URL itself names one version, as it does with a commit in it.
  std::string fixed_version{};
};

/// Throws a Fault if there is no such file.
SourcePtr open_object(ClientPtr client, ObjectAddress address);

}  // namespace tonnage::io
