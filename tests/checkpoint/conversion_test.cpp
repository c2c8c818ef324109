// Which tensors the option `dtype` applies to.
#include "checkpoint/conversion.hpp"

#include "support/storages.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;

TensorInfo matrix(const std::string& name, DType dtype = DType::float32) {
  return {name, dtype, {4, 4}};
}

std::vector<std::string> converted_names(const std::vector<TensorInfo>& tensors, DType to) {
  const std::vector<DType> dtypes = checkpoint::choose_dtypes(tensors, to, {}, tensors);
  std::vector<std::string> names;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    if (dtypes[at] != tensors[at].dtype) {
      names.push_back(tensors[at].name);
    }
  }
  return names;
}

TEST(DtypeOption, LeavesScalarsAndForFp8VectorsToo) {
  const std::vector<TensorInfo> tensors{
      {"step", DType::float32, {}}, {"bias", DType::float32, {1}}, matrix("weight")};
  EXPECT_THAT(converted_names(tensors, DType::bfloat16), ElementsAre("bias", "weight"));
  EXPECT_THAT(converted_names(tensors, DType::float64), ElementsAre("bias", "weight"));
  EXPECT_THAT(converted_names(tensors, DType::float8_e4m3fn), ElementsAre("weight"));
}

TEST(DtypeOption, LeavesAllThatBelongsToAQuantisedWeight) {
  using enum DType;
  const std::vector<std::vector<TensorInfo>> schemes{
      {matrix("m.weight", float8_e4m3fn), matrix("m.weight_scale_inv"), matrix("m.input_scale")},
      {matrix("m.weight", int8), matrix("m.weight_scale"), matrix("m.weight_zero_point")},
      {matrix("m.weight", float8_e4m3fn), matrix("m.scale"), matrix("attention.k_scale")},
      {matrix("m.weight", uint8), matrix("m.weight_scale_2"), matrix("m.pre_quant_scale")},
      {matrix("m.weight_packed", int32), matrix("m.weight_global_scale"), matrix("m.weight_scale")},
      {matrix("m.qweight", int32), matrix("m.scales", float16), matrix("m.zeros", float16)},
      {matrix("m.weight", uint32), matrix("m.scales", float16), matrix("m.biases", float16)},
      {matrix("m.weight", int8), matrix("m.SCB")},
      {matrix("m.up", float8_e4m3fn), matrix("m.up_scale_inv")},
      {matrix("m.weight"), matrix("m.weight.absmax"), matrix("m.weight.quant_map"),
       matrix("m.weight.nested_absmax"), matrix("m.weight.nested_quant_map")},
      {matrix("m.weight", float16), matrix("m.weight.quant_state.bitsandbytes__nf4", uint8)},
      {matrix("m.weight", uint8), matrix("m.weight_quantizer._scale"),
       matrix("m.input_quantizer._amax")},
      // Shards whose weights lie in other ones.
      {matrix("m.weight_scale_inv")},
      {matrix("m.scales", float16)},
  };
  for (std::vector<TensorInfo> tensors : schemes) {
    tensors.insert(tensors.end(), {matrix("m.bias"), matrix("norm.weight"), matrix("norm.scale")});
    EXPECT_THAT(converted_names(tensors, bfloat16),
                ElementsAre("m.bias", "norm.weight", "norm.scale"))
        << tensors[1].name;
  }
}

TEST(DtypeOption, ConvertsFloatsThatOnlySoundLikeScales) {
  const std::vector<TensorInfo> tensors{matrix("scales"),
                                        matrix("a.layer_scale"),
                                        matrix("a.position_ids", DType::int64),
                                        matrix("b.weight"),
                                        matrix("b.weight_scale"),
                                        matrix("c.logit_scale"),
                                        matrix("c.mask", DType::bool_)};
  EXPECT_THAT(
      converted_names(tensors, DType::float16),
      ElementsAre("scales", "a.layer_scale", "b.weight", "b.weight_scale", "c.logit_scale"));
}

/// The dtype that a save gives a float32 vector beside 1,024 bytes of another tensor.
DType saved_bias(const std::string& name, DType dtype, const SaveOptions& options,
                 std::size_t bias_bytes = 64) {
  const std::vector<TensorInfo> tensors{{"gate.bias", DType::float32, {bias_bytes / 4}, bias_bytes},
                                        {name, dtype, {1024 / element_size(dtype)}, 1024}};
  std::vector<std::string> warnings;
  const DType saved = checkpoint::choose_saved_dtypes(tensors, nullptr, options, warnings)[0];
  EXPECT_EQ(warnings.empty(), saved != DType::float32 || !options.keep.empty());
  return saved;
}

TEST(DtypeOption, ASaveLeavesTheFloat32OfAModelThatIsMostlyNarrow) {
  using enum DType;
  for (const DType dtype : {bfloat16, float16, float8_e4m3fn, uint8}) {
    EXPECT_EQ(saved_bias("m.weight", dtype, {.dtype = bfloat16}), float32);
    EXPECT_EQ(saved_bias("m.weight", dtype, {.dtype = float16, .force = true}), float16);
  }
  EXPECT_EQ(saved_bias("m.qweight", int32, {.dtype = float16}), float32);
  EXPECT_EQ(saved_bias("m.weight", float16, {.dtype = float16, .keep = {"*.bias"}}), float32);
}

TEST(DtypeOption, ASaveConvertsTheFloat32OfOtherModels) {
  using enum DType;
  EXPECT_EQ(saved_bias("m.weight", float32, {.dtype = bfloat16}), bfloat16);
  EXPECT_EQ(saved_bias("m.weight", bfloat16, {.dtype = bfloat16}, 1024), bfloat16);
  EXPECT_EQ(saved_bias("m.weight", bfloat16, {.dtype = float64}), float64);
  EXPECT_EQ(saved_bias("m.mask", bool_, {.dtype = bfloat16}), bfloat16);
  EXPECT_EQ(saved_bias("m.position_ids", int64, {.dtype = bfloat16}), bfloat16);
}

}  // namespace
}  // namespace tonnage::test
