// An archive's deflated entries, each as a source of the bytes that it inflates to.
//
// A deflated stream can only be read from its start, so one thread reads it, in order. Readers that
// go back, or that take a large entry in several jobs, would inflate it over and over. For them it
// is inflated once into a temporary file. Every job checks the entry's size and CRC, unless an
// earlier one has.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/source.hpp"

namespace tonnage::io {

struct Deflated {
  std::string name;
  /// Where the deflated bytes lie in the archive.
  ByteRange stored;
  /// The number of bytes that they inflate to.
  std::uint64_t size;
  std::uint32_t crc;
};

/// One source for each entry. `archive` must outlive them. A read outside a job inflates from the
/// entry's start, and checks the entry if it reaches the end. Errors name the archive and the
/// entry.
std::vector<SourcePtr> inflated(const Source& archive, std::vector<Deflated> entries);

}  // namespace tonnage::io
