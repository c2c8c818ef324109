// What the readers and writers of all formats share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tonnage/checkpoint.hpp>
#include <tonnage/error.hpp>
#include <unordered_set>

#include "io/source.hpp"

namespace tonnage::formats {

/// The limit of safetensors, which serves for an index too.
inline constexpr std::size_t max_header_bytes = 100'000'000;

/// Up to `most` bytes of a file's start. The default is enough to tell its format by.
std::string first_bytes(const io::Source& file, std::size_t most = 32);

/// Whether a file's first bytes are a header's length and its brace, as no text's are.
bool starts_as_safetensors(std::string_view start);

/// Throws a FormatError if the file starts like one that people often have in place of `wanted`.
void refuse_other_format(std::string_view start, std::string_view wanted);

/// Whether all of the text fits a shell pattern, which may hold groups such as "@(a|b)".
bool has_form(std::string_view text, const char* pattern);

/// Whether the name ends as those of other formats for weights do.
bool is_foreign_name(const std::filesystem::path& path);

/// Throws a FormatError that asks about the download.
[[noreturn]] void refuse_truncated(std::string_view what, std::uint64_t end,
                                   std::uint64_t file_size);

/// A tensor of numbers in that encoding and shape. Throws FormatError if the shape can't be stored.
TensorInfo describe_tensor(const std::string& name, const Encoding& encoding, const Shape& shape);

/// Throws a TypeError if the tensor has one of GGUF's encodings, which `format` lacks.
void refuse_blocks(const TensorInfo& tensor, std::string_view format);

/// The text with U+FFFD in place of any bytes that aren't UTF-8.
std::string as_utf8(const std::string& text);

/// The names that one file has given so far.
class UniqueNames {
 public:
  /// Throws FormatError if the name isn't UTF-8, or isn't new.
  void add(const std::string& name);

 private:
  std::unordered_set<std::string> names_;
};

/// Runs `step`, and puts a file's name before any `Kind` of error from it.
template <class Kind = FormatError, class Step>
auto naming(const std::string& file, const Step& step) {
  try {
    return step();
  } catch (const Kind& error) {
    const std::string start = file + ": ";  // The file's own reads name it already.
    throw Kind(std::string_view(error.what()).starts_with(start) ? error.what()
                                                                 : start + error.what());
  }
}

}  // namespace tonnage::formats
