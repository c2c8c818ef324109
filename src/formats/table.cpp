#include "formats/table.hpp"

#include <algorithm>
#include <array>

#include "formats/common.hpp"
#include "formats/distributed_index.hpp"
#include "formats/gguf.hpp"
#include "formats/npy.hpp"
#include "formats/npz.hpp"
#include "formats/pytorch.hpp"
#include "formats/safetensors.hpp"

namespace tonnage::formats {
namespace {

Listing read_archive(const io::Source& file) {
  const Zip zip(file);
  return is_pytorch(zip) ? list_tensors(read_pytorch(zip)) : read_npz(zip);
}

Listing read_old_pytorch_file(const io::Source& file) {
  return list_tensors(read_old_pytorch(file));
}

Listing refuse_lone_index(const io::Source& /*file*/) {
  throw FormatError("this is the index of a distributed checkpoint; open its folder");
}

// A safetensors file starts with a length, which can look like any signature. So it is asked first.
constexpr std::array<Format, 6> format_table{{
    {starts_as_safetensors, read_safetensors, ".safetensors", true},
    {[](std::string_view start) { return start.starts_with(npy_magic); }, read_npy, ".npy", true},
    {[](std::string_view start) { return start.starts_with(gguf_magic); }, read_gguf, ".gguf",
     false},
    {starts_as_zip, read_archive, ".npz", false},
    {starts_as_old_pytorch, read_old_pytorch_file, ".pt .pth .bin .ckpt", false},
    {starts_as_distributed_index, refuse_lone_index, ".metadata", false},
}};

}  // namespace

const Format& format_of(const io::Source& file) {
  const std::string start = first_bytes(file);
  const std::string ending = file.path().extension().native() + ' ';
  const auto* found = std::ranges::find_if(
      format_table, [&](const Format& format) { return format.starts(start); });
  if (found == format_table.end() && ending.size() > 1) {
    found = std::ranges::find_if(format_table, [&](const Format& format) {
      return (std::string(format.endings) + ' ').find(ending) != std::string::npos;
    });
  }
  return found != format_table.end() ? *found : format_table.front();
}

Listing read_listing(const io::Source& file) {
  return naming(file.name(), [&] {
    Listing listing = format_of(file).read(file);
    file.check_unchanged();
    return listing;
  });
}

}  // namespace tonnage::formats
