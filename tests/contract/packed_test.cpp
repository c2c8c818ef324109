// tests/python holds each scheme to its oracle. These run the ways to decode a packed weight.
#include <algorithm>
#include <array>
#include <cmath>
#include <tonnage/interop/residency_access.hpp>

#include "contract/gpu.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

using PackedWeights = GpuTest;
using Floats = std::vector<float>;
using RowNumbers = std::vector<std::int64_t>;

Floats rows_in(const Floats& values, std::size_t row_size, const RowNumbers& rows) {
  Floats picked;
  for (const std::int64_t row : rows) {
    const auto first = values.begin() + row * static_cast<std::int64_t>(row_size);
    picked.insert(picked.end(), first, first + static_cast<std::int64_t>(row_size));
  }
  return picked;
}

/// Whether the storage has the values, each rounded once to its dtype.
bool has_rounded(const Storage& storage, const Floats& values) {
  return bytes_of(storage) ==
         bytes_of(Storage(Span(values.data(), values.size()), storage.dtype()));
}

/// The weights' rows end within a unit of eight numbers, wherever the scheme lets them.
void for_each_packed_weight(
    const std::function<void(const Checkpoint&, const std::string&, const Floats&)>& check) {
  const std::array<TemporaryFolder, 5> folders;
  for (const auto& [path, weights] :
       {write_safetensors_model(folders[0], 139, 160), write_gguf_model(folders[0], 11, 96),
        write_gptq_model(folders[1], 16, 76), write_gptq_model(folders[2], 12, 72),
        write_nf4_model(folders[3], 11, 40), write_nf4_model(folders[4], 10, 43)}) {
    const Checkpoint checkpoint(path, {.dequantize = true});
    for (const auto& [name, values] : weights) {
      SCOPED_TRACE(name + " of " + std::to_string(values.size()));
      check(checkpoint, name, values);
    }
  }
}

Packed packed_from(const Checkpoint& checkpoint, const std::string& name, Device device) {
  return std::get<Packed>(checkpoint.load_packed({.device = device}).at(name));
}

void expect_packed_weights_decode(Device from, Device to) {
  for_each_packed_weight([&](const auto& checkpoint, const auto& name, const Floats& values) {
    const Packed weight = packed_from(checkpoint, name, from);
    const Shape& shape = checkpoint.tensor(name).shape;
    EXPECT_TRUE(weight.shape() == shape && weight.device() == from);
    EXPECT_LT(weight.nbytes(), values.size() * 3 / 2);
    const RowNumbers rows{static_cast<std::int64_t>(shape[0]) - 1, 0, 3, 3};
    for (const DType dtype : {DType::bfloat16, DType::float64}) {
      EXPECT_TRUE(has_rounded(dequantize(weight, to, dtype), values)) << dtype;
      const Fenced some(rows.size() * shape[1], dtype, to, 1);
      dequantize_into(some.inside(), weight, Span(rows.data(), rows.size()));
      EXPECT_TRUE(has_rounded(some.inside(), rows_in(values, shape[1], rows)) && some.intact());
    }
    const View turned(Storage(values.size(), DType::float32, to),
                      {{shape[0], 1}, {shape[1], static_cast<std::ptrdiff_t>(shape[0])}});
    const Array back(shape, DType::float32);
    dequantize_into(turned, weight);
    copy(back, turned);
    EXPECT_TRUE(has_rounded(back, values));
  });
}

TEST(PackedOnTheHost, DecodesWholeByRowsAndToAnyLayout) {
  expect_packed_weights_decode(Device::cpu(), Device::cpu());
}

TEST_F(PackedWeights, DecodeFromAnyDeviceToAnyOther) {
  for (const auto& [from, to] : {std::pair{gpu, gpu}, {cpu, gpu}, {pinned, gpu}, {gpu, cpu}}) {
    SCOPED_TRACE(from.name() + " to " + to.name());
    expect_packed_weights_decode(from, to);
  }
}

TEST(PackedOnTheHost, RefusesAWrongDestinationOrRowAndWritesNothing) {
  const TemporaryFolder folder;
  const Packed weight(load(write_gguf_model(folder, 3, 32).path).at("w"));
  EXPECT_TRUE(weight.encoding() == "q8_0" && weight.nbytes() == 3 * 34);
  const Storage dst(64, DType::float32);
  dst.fill(7);
  EXPECT_THROW(dequantize_into(dst, weight), ValueError);
  EXPECT_THROW(dequantize_into(dst, weight, TypedStorage<int>({0, 3})), IndexError);
  EXPECT_THROW(dequantize_into(Storage(96, DType::int32), weight), TypeError);
  EXPECT_TRUE(holds_only(dst, 7));
  EXPECT_THROW(Packed(Array({4}, DType::uint8)), TypeError);
}

TEST_F(PackedWeights, AreDecodedInAGraphThatKeepsThemAlive) {
  const Stream stream(gpu);
  for_each_packed_weight([&](const auto& checkpoint, const auto& name, const Floats& values) {
    std::optional<Packed> weight = packed_from(checkpoint, name, gpu);
    const Storage dst(values.size(), DType::float16, gpu, stream);
    const Graph graph(stream, [&] { dequantize_into(dst, *weight, {}, stream); });
    const std::size_t bytes = weight->bytes().size();
    weight.reset();
    Storage(bytes, DType::uint8, gpu).fill(0);
    graph.launch(stream);
    EXPECT_TRUE(has_rounded(dst, values));
  });
}

/// The rows of the residency's first weight, by indices that the GPU writes just before.
Storage looked_up(Residency& residency, const RowNumbers& rows, std::size_t row_size, DType dtype,
                  std::size_t offset, bool may_wait) {
  const Device gpu = Device::cuda(0);
  const Stream stream(gpu);
  const Storage on_host(Span(rows.data(), rows.size()), DType::int64, Device::pinned());
  const Storage indices(rows.size(), DType::int64, gpu);
  const Fenced dst(rows.size() * row_size, dtype, gpu, offset);
  const auto look_up = [&] {
    copy(indices, on_host, stream);
    detail::ResidencyAccess::decode(residency, 0,
                                    Span(dst.inside().data(), dst.inside().size(), dtype, gpu),
                                    Span(indices.data(), rows.size(), DType::int64, gpu), stream);
  };
  may_wait ? look_up() : Graph(stream, look_up).launch(stream);
  stream.synchronize();
  EXPECT_TRUE(dst.intact());
  return dst.inside().to(Device::cpu());
}

TEST_F(PackedWeights, RowsAreLookedUpByIndicesOnTheGpu) {
  for_each_packed_weight([&](const auto& checkpoint, const auto& name, const Floats& values) {
    Residency residency({{name, checkpoint}}, {.device = gpu});
    const Shape& shape = checkpoint.tensor(name).shape;
    // The kernel takes no transposed weight, and no rows that start within a unit.
    const bool may_wait = name == "mxfp4" || shape[1] == 43;
    RowNumbers rows(77);  // They need several blocks of threads.
    for (std::size_t at = 0; at < rows.size(); ++at) {
      rows[at] = static_cast<std::int64_t>(shape[0] - 1 - at * 7 % shape[0]);
    }
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      for (const std::size_t offset : {0, 1}) {
        EXPECT_TRUE(has_rounded(looked_up(residency, rows, shape[1], dtype, offset, may_wait),
                                rows_in(values, shape[1], rows)))
            << dtype << " " << offset;
      }
    }
  });
}

/// The kernel looks up the first weight of a file of random codes as the host decodes it.
void expect_the_hosts_rows(const std::filesystem::path& path) {
  const Checkpoint checkpoint(path, {.dequantize = true});
  const TensorInfo& tensor = checkpoint.tensors().at(0);
  const Floats all = values_of<float>(checkpoint.load({.dtype = DType::float32}).at(tensor.name));
  Residency residency(checkpoint, {.device = Device::cuda(0)});
  const RowNumbers rows{7, 0, 2, 7, 5};
  EXPECT_THAT(
      values_of<float>(looked_up(residency, rows, tensor.shape[1], DType::float32, 0, false)),
      testing::Pointwise(testing::NanSensitiveFloatEq(), rows_in(all, tensor.shape[1], rows)));
}

TEST_F(PackedWeights, RowsOfEachTypeOfGgufAreLookedUp) {
  const TemporaryFolder folder;
  for (const Encoding& encoding : Encoding::all()) {
    if (encoding.codec) {
      SCOPED_TRACE(encoding.name);
      const Bytes blocks = random_bytes(8 * 512 / encoding.block_numbers * encoding.block_elements);
      expect_the_hosts_rows(folder.write("a.gguf", gguf_of(*encoding.gguf_type, 8, 512, blocks)));
    }
  }
}

TEST_F(PackedWeights, RowsOfEachOtherCodecAreLookedUp) {
  const auto tensor = [](const char* leaf, const char* dtype, std::size_t bytes,
                         const Shape& shape) {
    Bytes data = random_bytes(Layout::row_major(shape).size() * bytes);
    for (std::size_t at = 1; bytes == 2 && at < data.size(); at += 2) {
      data[at] = std::byte{0x3C};  // A scale from 1 to 1.25.
    }
    return Tensor{std::string("m.") + leaf, dtype, shape, std::move(data)};
  };
  const auto compressed = [](const std::string& weights) {
    return R"("compressed-tensors", "config_groups": {"0": {"targets": ["Linear"], "weights": {)" +
           weights + "}}}";
  };
  const std::string of_bytes = R"("type": "int", "num_bits": 8, "strategy": "channel")";
  const Tensor scales = tensor("weight_scale", "F16", 2, {8, 1});
  const std::array<std::int64_t, 2> shape{8, 43};
  const auto shape_bytes = std::as_bytes(std::span(shape));
  const Tensor stated{"m.weight_shape", "I64", {2}, {shape_bytes.begin(), shape_bytes.end()}};
  const std::vector<std::pair<std::string, std::vector<Tensor>>> models{
      {R"("fp8")", {tensor("weight", "F8_E4M3", 1, {8, 43}), scales}},
      {R"("fp8")", {tensor("weight", "F8_E5M2", 1, {8, 43}), scales}},
      {compressed(of_bytes), {tensor("weight", "I8", 1, {8, 43}), scales}},
      {compressed(of_bytes), {tensor("weight_packed", "I32", 4, {8, 11}), scales, stated}},
      {compressed(R"("type": "int", "num_bits": 4, "strategy": "channel")"),
       {tensor("weight_packed", "I32", 4, {8, 6}), scales, stated}},
      {compressed(R"("type": "float", "num_bits": 4, "strategy": "group", "group_size": 32)"),
       {tensor("weight_packed", "U8", 1, {8, 32}), tensor("weight_scale", "U8", 1, {8, 2})}},
      {R"("gptq", "bits": 4, "group_size": 32)",
       {tensor("qweight", "I32", 4, {8, 8}), tensor("qzeros", "I32", 4, {2, 1}),
        tensor("scales", "F16", 2, {2, 8})}}};
  for (const auto& [config, tensors] : models) {
    SCOPED_TRACE(config + " " + tensors[0].dtype);
    const TemporaryFolder folder;
    folder.write("config.json", R"({"quantization_config": {"quant_method": )" + config + "}}");
    EXPECT_NO_THROW(
        expect_the_hosts_rows(folder.write("model.safetensors", safetensors_of(tensors))));
  }
}

void expect_rearranged_weights(Device device) {
  for_each_packed_weight([&](const auto& checkpoint, const auto& name, const Floats& values) {
    const std::size_t rows = checkpoint.tensor(name).shape[0];
    const std::size_t columns = checkpoint.tensor(name).shape[1];
    const auto stride = static_cast<std::ptrdiff_t>(columns);
    const auto two_rows_from = [&](std::size_t row) {
      return Arrangement::strided(Arrangement::of(name), {{1, 0}, {2, stride}, {columns, 1}},
                                  row * columns);
    };
    const Checkpoint arranged = checkpoint.rearrange(
        {{"stack", Arrangement::joined({two_rows_from(5), two_rows_from(0), two_rows_from(2)}, 0)},
         {"turned", Arrangement::strided(Arrangement::of(name), {{columns, 1}, {rows, stride}})}});
    Floats turned(values.size());
    for (std::size_t at = 0; at < values.size(); ++at) {
      turned[at] = values[at % rows * columns + at / rows];
    }
    const auto loaded = arranged.load({.device = device, .dtype = DType::float32});
    for (const auto& [each, expected] :
         {std::pair{"stack", rows_in(values, columns, {5, 6, 0, 1, 2, 3})}, {"turned", turned}}) {
      EXPECT_TRUE(has_rounded(loaded.at(each), expected)) << each;
      const Packed weight = packed_from(arranged, each, device);
      EXPECT_TRUE(has_rounded(dequantize(weight, device), expected)) << each;
      const std::size_t row_size = expected.size() / weight.shape()[0];
      const Storage some(2 * row_size, DType::float32, device);
      dequantize_into(some, weight, TypedStorage<int>({2, 0}));
      EXPECT_TRUE(has_rounded(some, rows_in(expected, row_size, {2, 0}))) << each;
    }
    EXPECT_THAT(
        [&] {
          checkpoint.rearrange({{"x", two_rows_from(rows - 1)}});
        },
        fails_with<ValueError>("goes outside"));
  });
}

TEST(PackedOnTheHost, MayBeViewedAndJoined) { expect_rearranged_weights(Device::cpu()); }

TEST_F(PackedWeights, MayBeViewedAndJoined) { expect_rearranged_weights(gpu); }

}  // namespace
}  // namespace tonnage::test
