// tests/python holds each scheme to its oracle. These run the routes, under the sanitizers too.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "contract/gpu.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

using Decode = GpuTest;

Bytes rounded_to(DType dtype, const std::vector<float>& values) {
  const Storage result(values.size(), dtype);
  copy(result, Span(values.data(), values.size()));
  return bytes_of(result);
}

TEST_F(Decode, GivesTheSameBitsOnEveryDevice) {
  const TemporaryFolder folder;
  // A GPU has a kernel for GPTQ whose rows are a multiple of 8, and another for the rest.
  const TemporaryFolder whole;
  const TemporaryFolder ragged;
  for (const auto& [path, values] :
       {write_safetensors_model(folder, 139, 288), write_gguf_model(folder, 139, 288),
        write_gptq_model(whole, 136, 284), write_gptq_model(ragged, 140, 284)}) {
    for (const Device device : {cpu, pinned, gpu}) {
      for (const DType dtype : {DType::float32, DType::bfloat16, DType::float64}) {
        for (const auto& [name, array] :
             load(path, {.device = device, .dtype = dtype, .dequantize = true})) {
          EXPECT_TRUE(bytes_of(array) == rounded_to(dtype, values.at(name)))
              << name << " " << device << " " << dtype;
        }
      }
    }
  }
}

TEST_F(Decode, EachTypeOfGgufGivesTheHostsBits) {
  // Each point of the largest codebook is picked about 16 times.
  constexpr std::size_t rows = 67;
  constexpr std::size_t columns = 4096;
  const auto same = [](float a, float b) {
    return std::bit_cast<int>(a) == std::bit_cast<int>(b) || (std::isnan(a) && std::isnan(b));
  };
  const auto numbers_of = [](const Array& array) {
    std::vector<float> numbers(rows * columns);
    std::memcpy(numbers.data(), bytes_of(array).data(), numbers.size() * sizeof(float));
    return numbers;
  };
  for (const Encoding& encoding : Encoding::all()) {
    if (!encoding.codec) {
      continue;
    }
    const Bytes bytes =
        random_bytes(rows * columns / encoding.block_numbers * encoding.block_elements);
    const TemporaryFolder folder;
    const auto path = folder.write("a.gguf", gguf_of(*encoding.gguf_type, rows, columns, bytes));
    const Array blocks = load(path).at("w");
    const std::vector<float> expected = numbers_of(dequantize(blocks, cpu, DType::float32));
    for (const Array& source : {blocks, blocks.to(gpu)}) {
      EXPECT_TRUE(
          std::ranges::equal(numbers_of(dequantize(source, gpu, DType::float32)), expected, same))
          << encoding.name << " " << source.device();
    }
  }
}

/// The model's weights have 160 columns.
void expect_fenced_slices(const QuantisedModel& model, Device gpu) {
  const auto& [path, values] = model;
  const Checkpoint checkpoint(path, {.dequantize = true});
  for (const auto& [name, whole] : values) {
    for (const auto& [begin, end] : {std::pair{0, 160}, {3, 5}, {121, 139}, {8, 152}}) {
      std::vector<float> expected;
      for (auto row = whole.begin(); row != whole.end(); row += 160) {
        expected.insert(expected.end(), row + begin, row + end);
      }
      for (const std::size_t offset : {0, 1}) {
        const Fenced dst(expected.size(), DType::float16, gpu, offset);
        checkpoint.read(
            {{name, dst.inside(),
              Slice{1, static_cast<std::size_t>(begin), static_cast<std::size_t>(end)}}});
        EXPECT_TRUE(bytes_of(dst.inside()) == rounded_to(DType::float16, expected))
            << name << " " << begin;
        EXPECT_TRUE(dst.intact());
      }
    }
  }
}

TEST_F(Decode, ASliceWritesNothingOutsideItsDestination) {
  for (const auto write : {write_safetensors_model, write_gptq_model}) {
    const TemporaryFolder folder;
    expect_fenced_slices(write(folder, 160, 160), gpu);
  }
}

TEST_F(Decode, AnArrayOnTheGpuIsOnlyQueued) {
  const TemporaryFolder folder;
  const auto [path, values] = write_gguf_model(folder, 33, 96);
  const Stream stream(gpu);
  const Array blocks = load(path, {.device = gpu, .stream = stream}).at("w");
  dequantize(blocks, gpu, DType::bfloat16, stream);  // The first launch loads the kernel.
  Gate gate(stream);
  const Array numbers = dequantize(blocks, gpu, DType::bfloat16, stream);
  gate.open();
  EXPECT_EQ(numbers.shape(), Shape({33, 96}));
  EXPECT_TRUE(bytes_of(numbers) == rounded_to(DType::bfloat16, values.at("w")));
}

TEST_F(Decode, AWeightLargerThanAllSlotsReusesTheirTwins) {
  const TemporaryFolder folder;
  constexpr std::size_t rows = 20'000;
  constexpr std::size_t columns = 4096;
  const auto path =
      folder.write("a.gguf", gguf_of(8, rows, columns, random_bytes(rows * columns / 32 * 34)));
  const Array blocks = load(path).at("w");
  const Array on_gpu = dequantize(blocks, gpu, DType::bfloat16);
  const Array whole = dequantize(blocks.to(gpu), gpu, DType::bfloat16);
  EXPECT_TRUE(bytes_of(on_gpu) == bytes_of(whole));
}

}  // namespace
}  // namespace tonnage::test
