// A local file as a source. A job reads it in one of three ways:
//
// - a cached file is read in small steps, or its pages are pinned where they lie;
// - a cold one is brought into the page cache in huge pages, by many threads;
// - or, if the job asks for that, it is read past the cache.
//
// All copy with `pread`, so a file that has been cut is an error and not a signal.
#pragma once

#include <filesystem>

#include "io/source.hpp"

namespace tonnage::io {

/// Throws SystemError, or ValueError for a pipe or a device.
SourcePtr open_local(const std::filesystem::path& path);
SourcePtr local_source(os::File file);

}  // namespace tonnage::io
