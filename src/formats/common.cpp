#include "formats/common.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

namespace tonnage::formats {

std::string first_bytes(const io::Source& file, std::size_t most) {
  return file.read_text(0, std::min<std::uint64_t>(file.size(), most));
}

bool starts_as_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

void refuse_other_format(std::string_view start, std::string_view wanted) {
  constexpr std::string_view pickle = "a pickle that torch.save didn't write, not {}";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 11> signatures{{
      {"version https://git-lfs", "a Git LFS pointer, not {}; fetch the file with `git lfs pull`"},
      {"PK\x03\x04", "a zip archive, not {}"},
      {"\x80\x02", pickle},
      {"\x80\x03", pickle},
      {"\x80\x04", pickle},
      {"\x80\x05", pickle},
      {"GGUF", "a GGUF file, not {}"},
      {"\x89HDF", "an HDF5 file, not {}"},
      {"\x1F\x8B\x08", "compressed with gzip, not {}; unpack it first"},
      {"{", "JSON, not {}; the name of an index ends in .json"},
      {"<", "a web page, not {}; download the raw file"},
  }};
  for (const auto& [signature, what] : signatures) {
    if (start.starts_with(signature)) {
      throw FormatError("this is " + fmt::format(fmt::runtime(what), wanted));
    }
  }
}

bool has_form(std::string_view text, const char* pattern) {
  return fnmatch(pattern, std::string(text).c_str(), FNM_EXTMATCH) == 0;
}

bool is_foreign_name(const std::filesystem::path& path) {
  constexpr std::array endings{".bin",  ".ckpt", ".gguf", ".h5", ".npz",
                               ".onnx", ".pkl",  ".pt",   ".pth"};
  return std::count(endings.begin(), endings.end(), path.extension().native()) != 0;
}

void refuse_truncated(std::string_view what, std::uint64_t end, std::uint64_t file_size) {
  throw FormatError(fmt::format(
      "{} ends at byte {}, but the file has {}; is the download complete?", what, end, file_size));
}

TensorInfo describe_tensor(const std::string& name, const Encoding& encoding, const Shape& shape) {
  TensorInfo tensor{name, encoding.dtype, {}};
  try {
    tensor.shape = encoding.shape_in_memory(shape);
  } catch (const ValueError& error) {
    throw FormatError(fmt::format("tensor {}: {}", detail::quote(name), error.what()));
  }
  tensor.nbytes =
      detail::element_count(tensor.shape, tensor.dtype).value() * element_size(tensor.dtype);
  if (!encoding.is_plain) {
    tensor.carried = &encoding;
    tensor.numbers = shape;
  }
  return tensor;
}

void refuse_blocks(const TensorInfo& tensor, std::string_view format) {
  if (tensor.encoding().has_scales) {
    throw TypeError(fmt::format("tensor {} is {}, which {} can't hold{}",
                                detail::quote(tensor.name), tensor.encoding().name, format,
                                tensor.encoding().codec
                                    ? "; dequantize it (--dequantize in the command)"
                                    : ", and Tonnage can't decode"));
  }
}

std::string as_utf8(const std::string& text) {
  using Json = nlohmann::json;
  return detail::is_utf8(text)
             ? text
             : Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace))
                   .get<std::string>();
}

void UniqueNames::add(const std::string& name) {
  if (!detail::is_utf8(name)) {
    throw FormatError(fmt::format("the name {} is not UTF-8", detail::quote(name)));
  }
  if (!names_.insert(name).second) {
    throw FormatError(fmt::format("the file has the name {} twice", detail::quote(name)));
  }
}

}  // namespace tonnage::formats
