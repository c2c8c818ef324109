// What a model's config declares of its quantisation, in each tool's own words.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::formats {

/// Files that declare it where config.json doesn't: ModelOpt's, AutoGPTQ's and AutoAWQ's.
inline constexpr std::array<std::string_view, 3> quantization_entries{
    "hf_quant_config.json", "quantize_config.json", "quant_config.json"};

/// One way in which some of a model's weights have their scales.
struct Scaling {
  bool is_float;
  std::size_t bits;
  // The numbers that share a scale. 0 stands for all.
  std::size_t rows;
  std::size_t columns;
  bool is_symmetric = true;
};

struct Scheme {
  enum class Method {
    none,
    by_tensors,  // The tensors' names and dtypes say all that `scalings` doesn't.
    gptq,        // Its zero points are stored less 1.
    gptq_v2,
    awq,
  };

  Method method = Method::none;
  /// Those that are declared. Without any, only a scale that can't be mistaken is taken.
  std::vector<Scaling> scalings{};
};

/// `json` is a quantization_config, or one of `quantization_entries`. Throws a FormatError, which
/// doesn't name the file, for a scheme that Tonnage can't decode.
Scheme parse_scheme(std::string_view json);

}  // namespace tonnage::formats
