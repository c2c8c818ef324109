#include "formats/npy.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "formats/common.hpp"
#include "formats/npy_header.hpp"

namespace tonnage::formats {
namespace {

using detail::quote;

/// Such as "f4", or empty where NumPy has no such dtype.
std::string code_of(DType dtype) {
  const bool lacking =
      dtype == DType::bfloat16 || (detail::is_real_float(dtype) && element_size(dtype) == 1);
  return lacking ? "" : fmt::format("{}{}", name(dtype).front(), element_size(dtype));
}

/// "f4" for "f". C's `long` is left out, because its size depends on where the file was written.
std::string_view spelled_out(std::string_view code) {
  constexpr std::string_view letters = "?bBhHiIqQefdFD";
  constexpr std::array<std::string_view, letters.size()> codes{
      "b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"};
  const std::size_t at = code.size() == 1 ? letters.find(code) : std::string_view::npos;
  return at < codes.size() ? codes.at(at) : code;
}

/// The format allows whatever `numpy.dtype` takes: "<f4", but also "<f" and "float32".
DType dtype_of_descr(std::string_view descr) {
  const std::string_view code = spelled_out(descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0));
  for (const DType dtype : all_dtypes) {
    if (const std::string known = code_of(dtype);
        !known.empty() && (code == known || descr == name(dtype))) {
      return dtype;
    }
  }
  if (code.starts_with('O')) {
    throw NoNumbers("this is an object array, whose data is a pickle; save it with a numeric dtype",
                    "an object array");
  }
  if (code.starts_with('V')) {
    throw NoNumbers(fmt::format("the dtype {} is raw bytes, as NumPy stores bfloat16 and fp8; save "
                                "those as safetensors",
                                quote(descr)),
                    "an array of raw bytes");
  }
  throw NoNumbers(fmt::format("the dtype {} is not one of Tonnage's number types", quote(descr)),
                  code.starts_with('U') || code.starts_with('S')
                      ? "an array of text"
                      : "an array of a dtype that Tonnage lacks");
}

/// Where the header's text begins, and its length.
std::pair<std::size_t, std::size_t> find_header(const io::Source& file, std::size_t limit) {
  const std::string first = first_bytes(file);
  const std::string_view start = first;
  if (!start.starts_with(npy_magic) && !npy_magic.starts_with(start)) {
    refuse_other_format(start, "a .npy file");
    throw FormatError("this doesn't start as a .npy file does");
  }
  constexpr std::size_t length_at = npy_magic.size() + 2;
  const std::string_view version = start.substr(std::min(start.size(), npy_magic.size()), 2);
  const std::size_t begin = length_at + (version.starts_with('\1') ? 2 : 4);
  if (start.size() < begin) {
    refuse_truncated("the header's length", begin, file.size());
  }
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    throw FormatError(fmt::format("this is version {}.{} of .npy, and only 1.0 to 3.0 are known",
                                  static_cast<std::uint8_t>(version[0]),
                                  static_cast<std::uint8_t>(version[1])));
  }
  std::size_t length = 0;
  std::memcpy(&length, start.data() + length_at, begin - length_at);
  if (length > limit) {
    throw FormatError(fmt::format("the header claims {} bytes, over the limit of {} MB", length,
                                  limit / 1'000'000));
  }
  if (begin + length > file.size()) {
    refuse_truncated("the header", begin + length, file.size());
  }
  return {begin, length};
}

/// Bytes may follow the array, as NumPy allows.
Listing describe(const NpyHeader& header, const std::string& tensor, std::uint64_t offset,
                 std::uint64_t file_size) {
  const TensorInfo info =
      describe_tensor(tensor, Encoding::of(dtype_of_descr(header.descr)), header.shape);
  const std::size_t bytes = info.nbytes;
  if (offset + bytes > file_size) {
    refuse_truncated("the array", offset + bytes, file_size);
  }
  Layout in_fortran_order = Layout::row_major(Shape(info.shape.rbegin(), info.shape.rend()));
  std::reverse(in_fortran_order.begin(), in_fortran_order.end());
  const bool is_turned = header.fortran_order && bytes != 0 && !in_fortran_order.is_row_major();
  const std::uint64_t rest = file_size - (offset + bytes);
  return {.tensors = {info},
          .places = {{.offset = offset,
                      .big_endian = header.descr.starts_with('>'),
                      .layout = is_turned ? std::optional(in_fortran_order) : std::nullopt}},
          .unread = rest == 0 ? ""
                              : fmt::format("the {} that follow its array",
                                            detail::count_of(rest, "byte"))};
}

}  // namespace

Listing read_npy_as(const io::Source& file, const std::string& tensor, std::size_t header_limit) {
  const auto [begin, length] = find_header(file, header_limit);
  const std::uint64_t end = begin + length;
  const auto piece_at = [&](std::uint64_t at) {
    return file.read_text(at, std::min<std::uint64_t>(detail::mib, end - at));
  };
  // A dictionary that we can read is short, so all of a long header but its start is padding.
  const std::string text = piece_at(begin);
  const NpyHeader fields = parse_npy_header(text);
  for (std::uint64_t at = begin + detail::mib; at < end; at += detail::mib) {
    if (piece_at(at).find_first_not_of(" \t\r\n") != std::string::npos) {
      throw FormatError("the header goes on after its dictionary");
    }
  }
  return describe(fields, tensor, end, file.size());
}

Listing read_npy(const io::Source& file) {
  return read_npy_as(file, file.path().stem(), max_header_bytes);
}

FileLayout lay_out_npy(std::vector<const TensorInfo*> tensors, const Metadata* /*metadata*/) {
  if (tensors.size() != 1) {
    throw ValueError(fmt::format("a .npy file holds one array, and there are {}", tensors.size()));
  }
  const TensorInfo& tensor = *tensors.front();
  const std::string code = code_of(tensor.dtype);
  refuse_blocks(tensor, ".npy");
  if (code.empty() || !tensor.encoding().is_plain) {
    throw TypeError(fmt::format("tensor {} is {}, which .npy can't hold, but safetensors can",
                                quote(tensor.name), tensor.encoding().name));
  }
  // Version 1.0 has room for the text of any shape up to `max_axes`.
  constexpr std::size_t begin = npy_magic.size() + 4;
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  element_size(tensor.dtype) == 1 ? '|' : '<', code, fmt::join(tensor.shape, ", "),
                  tensor.shape.size() == 1 ? "," : "");
  const std::size_t length = detail::round_up(begin + text.size() + 1, 64) - begin;
  text.resize(length - 1, ' ');
  return {std::string(npy_magic) +
              std::string{1, 0, static_cast<char>(length % 256), static_cast<char>(length / 256)} +
              text + '\n',
          std::move(tensors)};
}

}  // namespace tonnage::formats
