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
    {starts_as_safetensors, read_safetensors, ".safetensors", lay_out_safetensors},
    {[](std::string_view start) { return start.starts_with(npy_magic); }, read_npy, ".npy",
     lay_out_npy},
    {[](std::string_view start) { return start.starts_with(gguf_magic); }, read_gguf, ".gguf"},
    {starts_as_zip, read_archive, ".npz"},
    {starts_as_old_pytorch, read_old_pytorch_file, ".pt .pth .bin .ckpt"},
    {starts_as_distributed_index, refuse_lone_index, ".metadata"},
}};

}  // namespace

const Format& default_format() { return format_table.front(); }

const Format* format_to_write(std::string_view name) {
  const auto* const found = std::ranges::find_if(format_table, [&](const Format& format) {
    return format.lay_out != nullptr && name.ends_with(format.endings);
  });
  return found != format_table.end() ? found : nullptr;
}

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
  return found != format_table.end() ? *found : default_format();
}

Listing read_listing(const io::Source& file) {
  return naming(file.name(), [&] {
    Listing listing = format_of(file).read(file);
    file.check_unchanged();
    return listing;
  });
}

}  // namespace tonnage::formats
