#include "formats/fp8_config.hpp"

#include <nlohmann/json.hpp>
#include <vector>

#include "formats/common.hpp"

namespace tonnage::formats {

std::string fp8_config(bool by_blocks, std::span<const std::string> ignored,
                       std::span<const std::string> patterns) {
  using Json = nlohmann::json;
  const Json names = std::vector(ignored.begin(), ignored.end());
  Json with_patterns = Json::array();
  for (const std::string& name : ignored) {
    // transformers tries each entry on each module, and the experts' own module stands for them.
    if (!by_blocks || !has_form(name, "*.experts.+([0-9]).*")) {
      with_patterns.push_back(name);
    }
  }
  for (const std::string& pattern : patterns) {
    with_patterns.push_back(by_blocks ? pattern : "re:" + pattern);
  }
  const auto in_fp8 = [](const char* strategy, bool is_dynamic) {
    return Json{{"type", "float"},
                {"num_bits", 8},
                {"symmetric", true},
                {"strategy", strategy},
                {"dynamic", is_dynamic}};
  };
  const Json group{{"targets", Json::array({"Linear"})},
                   {"format", "float-quantized"},
                   {"weights", in_fp8("channel", false)},
                   {"input_activations", in_fp8("token", true)}};
  const Json config = by_blocks ? Json{{"quant_method", "fp8"},
                                       {"fmt", "e4m3"},
                                       {"activation_scheme", "dynamic"},
                                       {"weight_block_size", {fp8_block_size, fp8_block_size}},
                                       {"modules_to_not_convert", with_patterns},
                                       {"ignored_layers", names}}
                                : Json{{"quant_method", "compressed-tensors"},
                                       {"format", "float-quantized"},
                                       {"quantization_status", "compressed"},
                                       {"config_groups", {{"group_0", group}}},
                                       {"ignore", with_patterns}};
  return config.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tonnage::formats
