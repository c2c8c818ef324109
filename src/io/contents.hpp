// What a checkpoint holds, in terms that don't depend on its format.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "cpu/file.hpp"
#include "io/locate.hpp"

namespace tonnage::io {

/// Where and how a tensor's data lies.
struct Place {
  std::uint64_t offset = 0;
  bool big_endian = false;
  bool column_major = false;
  std::size_t file = 0;
};

/// Of one file.
struct Listing {
  std::vector<TensorInfo> tensors{};
  std::vector<Place> places{};
  Metadata metadata{};
};

/// Of all the files.
struct Contents : Listing {
  std::string name;  // The path, fit for a message.
  Location location;
  std::deque<cpu::File> files;
  std::map<std::string, std::size_t, std::less<>> numbers;

  /// Takes in the listing of the last file. Throws FormatError if a name is there already.
  void add(Listing listing);
  /// Throws ValueError if there is no such tensor.
  std::size_t number_of(std::string_view tensor) const;
};

}  // namespace tonnage::io
