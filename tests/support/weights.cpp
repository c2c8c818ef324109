#include "support/weights.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/zip.hpp"

namespace tonnage::test {
namespace {

float e4m3_value(int bits) {
  const int exponent = bits >> 3 & 15;
  const float magnitude = std::ldexp(static_cast<float>(bits % 8 + (exponent != 0 ? 8 : 0)),
                                     std::max(exponent, 1) - 10);
  return bits < 128 ? magnitude : -magnitude;
}

}  // namespace

QuantisedModel write_safetensors_model(const TemporaryFolder& folder, std::size_t rows,
                                       std::size_t columns) {
  const Shape cells{(rows + 127) / 128, (columns + 127) / 128};
  std::vector<float> scales(cells[0] * cells[1]);
  for (std::size_t at = 0; at < scales.size(); ++at) {
    scales[at] = 0.3F + 0.01F * static_cast<float>(at);
  }
  Bytes scale_bytes(scales.size() * sizeof(float));
  std::memcpy(scale_bytes.data(), scales.data(), scale_bytes.size());
  Bytes codes = random_bytes(rows * columns);
  const Bytes nibbles = random_bytes(rows * columns / 2, 2);
  Bytes exponents = random_bytes(rows * columns / 32, 3);
  for (std::byte& exponent : exponents) {
    exponent = std::byte{120} | (exponent & std::byte{7});
  }

  constexpr std::array e2m1{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  std::vector<float> fp8(codes.size());
  std::vector<float> mxfp4(codes.size());
  for (std::size_t at = 0; at < codes.size(); ++at) {
    const std::size_t row = at / columns;
    const std::size_t column = at % columns;
    codes[at] &= std::byte{0xFE};  // So none is NaN.
    fp8[at] =
        e4m3_value(std::to_integer<int>(codes[at])) * scales[row / 128 * cells[1] + column / 128];
    const int code = std::to_integer<int>(nibbles[at / 2]) >> (at % 2 * 4) & 15;
    mxfp4[column * rows + row] = std::ldexp(code < 8 ? e2m1[code] : -e2m1[code - 8],
                                            std::to_integer<int>(exponents[at / 32]) - 127);
  }
  folder.write(
      "config.json",
      R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  return {folder.write("model.safetensors",
                       safetensors_of({{"fp8.weight", "F8_E4M3", {rows, columns}, codes},
                                       {"fp8.weight_scale_inv", "F32", cells, scale_bytes},
                                       {"mxfp4_blocks", "U8", {rows, columns / 32, 16}, nibbles},
                                       {"mxfp4_scales", "U8", {rows, columns / 32}, exponents}})),
          {{"fp8.weight", std::move(fp8)}, {"mxfp4", std::move(mxfp4)}}};
}

QuantisedModel write_gptq_model(const TemporaryFolder& folder, std::size_t rows,
                                std::size_t columns) {
  const std::size_t groups = (columns + 31) / 32;
  const Bytes codes = random_bytes(rows * columns);
  const Bytes zeros = random_bytes(groups * rows, 2);
  Bytes scales = random_bytes(groups * rows * 2, 3);
  for (std::size_t at = 1; at < scales.size(); at += 2) {
    scales[at] = std::byte{0x3C};  // The scale is 1, and its low byte in 1024ths.
  }
  QuantisedModel model;
  std::vector<Tensor> tensors;
  for (const std::string stem : {"in_order.", "reordered."}) {
    std::vector<float>& values = model.values[stem + "weight"];
    values.resize(rows * columns);
    Bytes order(4 * columns);
    for (std::size_t column = 0; column < columns; ++column) {
      const auto group =
          static_cast<std::uint32_t>(stem == "in_order." ? column / 32 : column % groups);
      std::memcpy(&order[4 * column], &group, sizeof(group));
      for (std::size_t row = 0; row < rows; ++row) {
        const std::size_t cell = group * rows + row;
        const int code = std::to_integer<int>(codes[(column / 4 * rows + row) * 4 + column % 4]);
        const int zero = (std::to_integer<int>(zeros[cell]) + 1) % 256;
        const float scale = 1 + static_cast<float>(std::to_integer<int>(scales[2 * cell])) / 1024;
        values[row * columns + column] = static_cast<float>(code - zero) * scale;
      }
    }
    tensors.push_back({stem + "qweight", "I32", {columns / 4, rows}, codes});
    tensors.push_back({stem + "qzeros", "I32", {groups, rows / 4}, zeros});
    tensors.push_back({stem + "scales", "F16", {groups, rows}, scales});
    tensors.push_back({stem + "g_idx", "I32", {columns}, order});
  }
  folder.write("config.json",
               R"({"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 32}})");
  model.path = folder.write("model.safetensors", safetensors_of(tensors));
  return model;
}

QuantisedModel write_nf4_model(const TemporaryFolder& folder, std::size_t rows,
                               std::size_t columns) {
  const auto bytes_in = [](const auto& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return Bytes(bytes.begin(), bytes.end());
  };
  const Bytes codes = random_bytes(rows * columns / 2);
  std::vector<float> table(16);
  std::vector<float> scales((rows * columns + 63) / 64);
  std::iota(table.begin(), table.end(), -7.25F);
  std::iota(scales.begin(), scales.end(), 0.3F);
  std::vector<float> values(rows * columns);
  for (std::size_t at = 0; at < values.size(); ++at) {
    values[at] =
        table[std::to_integer<int>(codes[at / 2]) >> (at % 2 == 0 ? 4 : 0) & 15] * scales[at / 64];
  }
  const std::string state = R"({"quant_type": "nf4", "blocksize": 64, "shape": [)" +
                            std::to_string(rows) + ", " + std::to_string(columns) + "]}";
  folder.write("config.json", R"({"quantization_config": {"quant_method": "bitsandbytes"}})");
  const std::vector<Tensor> tensors{
      {"nf4.weight", "U8", {codes.size(), 1}, codes},
      {"nf4.weight.absmax", "F32", {scales.size()}, bytes_in(scales)},
      {"nf4.weight.quant_map", "F32", {16}, bytes_in(table)},
      {"nf4.weight.quant_state.bitsandbytes__nf4", "U8", {state.size()}, bytes_in(state)}};
  return {folder.write("model.safetensors", safetensors_of(tensors)),
          {{"nf4.weight", std::move(values)}}};
}

std::string gguf_of(std::uint32_t type, std::size_t rows, std::size_t columns,
                    const Bytes& blocks) {
  std::string file = "GGUF" + fields_of(3U, std::uint64_t{1}, std::uint64_t{0}, std::uint64_t{1},
                                        'w', 2U, columns, rows, type, std::uint64_t{0});
  file.resize((file.size() + 31) / 32 * 32);
  return file.append(text_of(blocks));
}

QuantisedModel write_gguf_model(const TemporaryFolder& folder, std::size_t rows,
                                std::size_t columns) {
  Bytes blocks = random_bytes(rows * columns / 32 * 34);
  std::vector<float> values;
  for (std::size_t at = 0; at < blocks.size(); at += 34) {
    blocks[at + 1] = std::byte{0x3C};  // The scale is 1, and its low byte in 1024ths.
    const float scale = 1 + static_cast<float>(std::to_integer<int>(blocks[at])) / 1024;
    for (std::size_t code = 2; code < 34; ++code) {
      values.push_back(scale * static_cast<float>(std::to_integer<std::int8_t>(blocks[at + code])));
    }
  }
  return {folder.write("model.gguf", gguf_of(8, rows, columns, blocks)),
          {{"w", std::move(values)}}};
}

}  // namespace tonnage::test
