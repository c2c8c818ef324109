#include "formats/model_config.hpp"

#include <gtest/gtest.h>

namespace tonnage::formats {
namespace {

TEST(ModelConfig, AQuantizationConfigGoesWithOneCommaAndNothingElse) {
  for (const auto& [before, after] : {
           std::pair{R"({"quantization_config": {"a": "}"}})", "{}"},
           {R"({"quantization_config": null, "x": Infinity})", R"({ "x": Infinity})"},
           {R"({"x": 1, "quantization_config": {"a": [1, {}]}, "y": 2})", R"({"x": 1, "y": 2})"},
           {R"({"text": {"x": 1, "quantization_config": {}}})", R"({"text": {"x": 1}})"},
           {R"({"note": "quantization_config"})", R"({"note": "quantization_config"})"},
       }) {
    EXPECT_EQ(config_with_quantization(before, {}), after);
  }
  EXPECT_EQ(quantization_in_config(config_with_quantization("{}", "[1]")), "[1]");
}

TEST(ModelConfig, ASchemeIsFoundAndRemovedUnderItsEarlyNameAndInAPart) {
  const std::string scheme = R"({"config_groups": {}})";
  for (const std::string key : {R"("quantization_config": )", R"("compression_config": )"}) {
    const std::string part = std::string("{").append(key).append(scheme).append("}");
    const std::string whole = R"({"quantization_config": null, "text_config": )" + part + '}';
    EXPECT_EQ(quantization_in_config(part), scheme);
    EXPECT_EQ(quantization_in_config(whole), scheme);
    EXPECT_EQ(config_with_quantization(whole, {}), R"({ "text_config": {}})");
  }
  const std::string other = R"({"compression_config": {"ratio": 4}})";
  EXPECT_EQ(quantization_in_config(other), "");
  EXPECT_EQ(config_with_quantization(other, {}), other);
}

TEST(ModelConfig, TheModelsOwnMembersWinOverThoseOfItsParts) {
  constexpr std::string_view config = R"({"vision": {"dtype": "float32", "quantization_config": 1},
      "quantization_config": {"dtype": "float64"}, "torch_dtype": "float16"})";
  EXPECT_EQ(dtype_in_config(config), DType::float16);
  EXPECT_EQ(quantization_in_config(config), R"({"dtype": "float64"})");
}

}  // namespace
}  // namespace tonnage::formats
