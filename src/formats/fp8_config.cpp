#include "formats/fp8_config.hpp"

#include <nlohmann/json.hpp>

namespace tonnage::formats {
namespace {

std::string config_text(const nlohmann::json& config) {
  return config.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string fp8_block_config(const std::vector<std::string>& ignored,
                             const std::vector<std::string>& entries) {
  return config_text({{"quant_method", "fp8"},
                      {"fmt", "e4m3"},
                      {"activation_scheme", "dynamic"},
                      {"weight_block_size", {fp8_block_size, fp8_block_size}},
                      {"modules_to_not_convert", entries},
                      {"ignored_layers", ignored}});
}

std::string fp8_channel_config(std::vector<std::string> ignored,
                               const std::vector<std::string>& patterns) {
  using Json = nlohmann::json;
  for (const std::string& pattern : patterns) {
    ignored.push_back("re:" + pattern);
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
  return config_text({{"quant_method", "compressed-tensors"},
                      {"format", "float-quantized"},
                      {"quantization_status", "compressed"},
                      {"config_groups", {{"group_0", group}}},
                      {"ignore", ignored}});
}

bool is_own_fp8_config(std::string_view json) {
  return json.starts_with(R"({"activation_scheme":"dynamic","fmt":"e4m3","ignored_layers":)") ||
         json.starts_with(R"({"config_groups":{"group_0":{"format":"float-quantized",)");
}

}  // namespace tonnage::formats
