#include "io/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tonnage/error.hpp>

#include "core/dtype_traits.hpp"
#include "core/sizes.hpp"
#include "core/text.hpp"
#include "io/safetensors_header.hpp"

namespace tonnage::io {
namespace {

using detail::quote;

constexpr std::size_t length_bytes = 8;
constexpr std::uint64_t max_header_bytes = 100'000'000;  // The format's own limit.

/// Names the files that people most often have in place of a safetensors file.
void refuse_other_format(std::string_view start) {
  constexpr std::string_view pickle =
      "a zip archive or a pickle, such as torch.save writes; convert it to safetensors first";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> signatures{{
      {"version https://git-lfs", "a Git LFS pointer; fetch the weights with `git lfs pull`"},
      {"PK\x03\x04", pickle},
      {"\x80\x02", pickle},
      {"\x80\x04", pickle},
      {"GGUF", "a GGUF file, not safetensors"},
      {"\x93NUMPY", "a .npy file, not safetensors"},
      {"{", "JSON, such as an index or a configuration, not safetensors"},
      {"<", "a web page, not safetensors; download the raw file"},
  }};
  for (const auto& [signature, what] : signatures) {
    if (start.starts_with(signature)) {
      throw FormatError(fmt::format("this is {}", what));
    }
  }
}

/// `start` is the file's first bytes.
std::size_t header_length(std::string_view start, std::uint64_t file_size) {
  if (start.size() < length_bytes) {
    throw FormatError(fmt::format(
        "the file has {} bytes, too few for a safetensors header; is the download complete?",
        file_size));
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > max_header_bytes) {
    if (start.substr(length_bytes, 1) != "{") {
      refuse_other_format(start);
    }
    throw FormatError(fmt::format(
        "the header claims {} bytes, over the limit of 100 MB; is this a safetensors file?",
        length));
  }
  if (length > file_size - length_bytes) {
    throw FormatError(
        fmt::format("the header ends at byte {}, but the file has {}; is the download complete?",
                    length + length_bytes, file_size));
  }
  return length;
}

DType dtype_of_entry(const HeaderEntry& entry) {
  constexpr auto names = detail::dtype_column([](auto row) { return row.safetensors_name; });
  for (const DType dtype : all_dtypes) {
    if (!entry.dtype->empty() && *entry.dtype == names.at(detail::row(dtype))) {
      return dtype;
    }
  }
  throw FormatError(
      fmt::format("tensor {} has the unknown dtype {}", quote(entry.name), quote(*entry.dtype)));
}

/// Checks an entry by itself.
TensorInfo describe(const HeaderEntry& entry) {
  for (const auto& [present, field] :
       {std::pair{entry.dtype.has_value(), "dtype"}, std::pair{entry.shape.has_value(), "shape"},
        std::pair{entry.data_offsets.has_value(), "data_offsets"}}) {
    if (!present) {
      throw FormatError(fmt::format("tensor {} has no \"{}\"", quote(entry.name), field));
    }
  }
  const DType dtype = dtype_of_entry(entry);
  const auto& offsets = *entry.data_offsets;
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > detail::max_bytes) {
    throw FormatError(fmt::format("tensor {}: data_offsets {} is not a range of a file",
                                  quote(entry.name), offsets));
  }
  const auto count = detail::element_count(*entry.shape, dtype);
  if (!count) {
    throw FormatError(fmt::format("tensor {}: shape {} overflows the limit of 2^63 - 1 bytes",
                                  quote(entry.name), *entry.shape));
  }
  const std::size_t nbytes = *count * element_size(dtype);
  if (nbytes != offsets[1] - offsets[0]) {
    throw FormatError(
        fmt::format("tensor {}: shape {} of {} needs {} bytes, but its offsets hold {}",
                    quote(entry.name), *entry.shape, name(dtype), nbytes, offsets[1] - offsets[0]));
  }
  return {entry.name, dtype, *entry.shape, nbytes};
}

/// Puts the tensors in file order, and checks that each byte of data belongs to exactly one.
Contents lay_out(Header header, std::uint64_t data_start, std::uint64_t file_size) {
  std::stable_sort(header.entries.begin(), header.entries.end(),
                   [](const auto& a, const auto& b) { return a.data_offsets < b.data_offsets; });
  Contents contents{.tensors = {}, .offsets = {}, .metadata = std::move(header.metadata)};
  std::uint64_t covered = data_start;
  for (const HeaderEntry& entry : header.entries) {
    TensorInfo tensor = describe(entry);
    const std::uint64_t begin = data_start + entry.data_offsets->front();
    const std::uint64_t end = begin + tensor.nbytes;
    if (end > file_size) {
      throw FormatError(
          fmt::format("tensor {} ends at byte {}, but the file has {}; is the download complete?",
                      quote(tensor.name), end, file_size));
    }
    if (begin < covered) {
      throw FormatError(fmt::format("tensors {} and {} overlap at byte {}",
                                    quote(contents.tensors.back().name), quote(tensor.name),
                                    begin));
    }
    if (begin > covered) {
      throw FormatError(fmt::format("bytes {} to {}, before tensor {}, belong to no tensor",
                                    covered, begin, quote(tensor.name)));
    }
    covered = end;
    contents.tensors.push_back(std::move(tensor));
    contents.offsets.push_back(begin);
  }
  if (covered != file_size) {
    throw FormatError(
        fmt::format("the tensors end at byte {}, but the file goes on to {}", covered, file_size));
  }
  return contents;
}

/// Runs `step`, and puts the file's name before any FormatError from it.
template <class Step>
auto naming(const cpu::File& file, const Step& step) {
  try {
    return step();
  } catch (const FormatError& error) {
    throw FormatError(fmt::format("{}: {}", file.name(), error.what()));
  }
}

std::string read_text(const cpu::File& file, std::uint64_t offset, std::size_t bytes) {
  std::string text(bytes, '\0');
  file.read(text.data(), bytes, offset);
  return text;
}

}  // namespace

Contents read_safetensors(const cpu::File& file) {
  const std::string start = read_text(file, 0, std::min<std::uint64_t>(file.size(), 32));
  const std::size_t length = naming(file, [&] { return header_length(start, file.size()); });
  const std::string json = read_text(file, length_bytes, length);
  return naming(file,
                [&] { return lay_out(parse_header(json), length_bytes + length, file.size()); });
}

}  // namespace tonnage::io
