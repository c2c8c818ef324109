// The lossless encoding of bfloat16: its codec on the host and on a GPU, and `compress`.
#include "cpu/lossless.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <tonnage/pool.hpp>

#include "contract/gpu.hpp"
#include "core/stream_state.hpp"
#include "storage/compress.hpp"
#include "storage/dequantize.hpp"

namespace tonnage::test {
namespace {

namespace lossless = detail::lossless;

using Lossless = GpuTest;
using Bfloats = std::vector<std::uint16_t>;

constexpr std::size_t lossless_block = lossless::block_size;

Bfloats normal_bfloats(std::size_t size, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.02F);
  Bfloats numbers(size);
  for (std::uint16_t& number : numbers) {
    number = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(normal(random)) >> 16);
  }
  return numbers;
}

Storage storage_of_bfloats(const Bfloats& numbers, Device device = Device::cpu()) {
  return {Span(numbers.data(), numbers.size(), DType::bfloat16), DType::bfloat16, device};
}

bool has_bfloats(const Storage& storage, const Bfloats& numbers) {
  return bytes_of(storage) == bytes_of(storage_of_bfloats(numbers));
}

/// Every bit pattern, mixes of exponents that fill or empty each tier, and lengths that end
/// anywhere in a unit, a group or a block. Few of these would shrink.
std::vector<Bfloats> hard_bfloats() {
  std::mt19937 random(2);  // NOLINT(*-msc32-c, *-msc51-cpp, *-random-generator-seed)
  Bfloats patterns(65536);
  std::iota(patterns.begin(), patterns.end(), std::uint16_t{0});
  std::vector<Bfloats> cases{patterns};
  std::ranges::shuffle(patterns, random);
  cases.push_back(patterns);
  for (const std::size_t exponents : {1U, 2U, 3U, 4U, 6U, 7U, 9U, 10U, 40U, 256U}) {
    Bfloats& numbers = cases.emplace_back(4 * lossless_block);
    for (std::size_t at = 0; at < numbers.size(); ++at) {
      const std::array<std::size_t, 4> choices{at, at / 8, random(), at % 61 == 0 ? at / 61 : 0};
      const std::size_t exponent = 255 - choices.at(at / lossless_block) % exponents;
      numbers[at] = static_cast<std::uint16_t>((random() & 0x807F) | exponent << 7);
    }
  }
  for (std::size_t step = 1; step <= 35; ++step) {
    cases.push_back(normal_bfloats(step));
    cases.push_back(normal_bfloats(lossless_block - 18 + step));
  }
  cases.push_back(
      normal_bfloats(1030 * lossless_block + 5));  // More blocks than a GPU sums at once.
  return cases;
}

/// Encodes the numbers whether or not they shrink. The result is on the host, or pinned.
Packed encoded_on(Device device, const Bfloats& numbers) {
  const Device home = device.is_cuda() ? Device::pinned() : device;
  const Storage plain = storage_of_bfloats(numbers, device);
  const Storage headers(lossless::blocks_for(numbers.size()) * sizeof(lossless::Header),
                        DType::uint8, device);
  const lossless::Source source{static_cast<const std::uint16_t*>(plain.data()), numbers.size(),
                                static_cast<lossless::Header*>(headers.data())};
  const Storage count(1, DType::uint64, home);
  auto* const words = static_cast<std::uint64_t*>(count.data());
  const Stream stream = device.is_cuda() ? Stream::legacy(device) : Stream();
  if (stream) {
    detail::backend().measure_lossless(source, words, detail::native(stream));
    stream.synchronize();
  } else {
    *words = cpu::measure_lossless(source);
  }
  const std::size_t bytes = lossless::encoded_bytes(numbers.size(), *words);
  const Storage block(bytes + 64, DType::uint8, home);
  block.fill(stream ? 0x5A : 0xA5);  // A byte that an encoder leaves out then differs.
  const Bytes beyond = bytes_of(block.view(bytes, 64));
  auto* const dst = static_cast<std::uint8_t*>(block.data());
  if (stream) {
    detail::backend().encode_lossless(source, {dst, bytes}, detail::native(stream));
    stream.synchronize();
  } else {
    cpu::encode_lossless(source, dst);
  }
  EXPECT_EQ(bytes_of(block.view(bytes, 64)), beyond);
  return {block.view(0, bytes),
          std::make_shared<detail::Packing>(detail::Packing{.shape = {numbers.size()},
                                                            .dtype = DType::bfloat16,
                                                            .bytes = bytes,
                                                            .is_lossless = true})};
}

void decode_lossless_in_place(const Storage& dst, const Packed& weight,
                              const std::optional<Span>& rows, const Stream& stream) {
  detail::decode_in_place(
      {*weight.packing(), detail::address(weight.bytes().data()), weight.device()}, dst.span(),
      rows, stream);
}

void expect_hard_bfloats_survive(Device device) {
  const Stream stream = device.is_cuda() ? Stream::legacy(device) : Stream();
  std::size_t offset = 0;
  for (const Bfloats& numbers : hard_bfloats()) {
    SCOPED_TRACE(numbers.size());
    const Packed weight = encoded_on(device, numbers);
    if (device.is_cuda()) {
      EXPECT_TRUE(bytes_of(weight.bytes()) == bytes_of(encoded_on(Device::cpu(), numbers).bytes()));
    }
    const Packed beside = weight.to(device);
    EXPECT_TRUE(has_bfloats(dequantize(beside, device), numbers));
    const Fenced dst(numbers.size(), DType::bfloat16, device, 1 + offset++ % 7);
    decode_lossless_in_place(dst.inside(), beside, {}, stream);
    EXPECT_TRUE(has_bfloats(dst.inside(), numbers) && dst.intact());
  }
}

TEST(LosslessOnTheHost, KeepsEveryBitAtAnyLengthAndAlignment) {
  expect_hard_bfloats_survive(Device::cpu());
}

TEST_F(Lossless, KeepsEveryBitAndWritesTheHostsBytes) { expect_hard_bfloats_survive(gpu); }

Packed compressed_on(Device device, const Bfloats& numbers, const Shape& shape) {
  const View view(storage_of_bfloats(numbers), Layout::row_major(shape));
  return compress({&view, 1}, device).at(0).value();  // NOLINT(*-unchecked-optional-access)
}

void expect_lossless_rows_and_layouts(Device from, Device to) {
  for (const Shape& shape : {Shape{9000, 1}, {700, 37}, {9, 2048}, {5, 4099}}) {
    SCOPED_TRACE(from.name() + " to " + to.name() + ", rows of " + std::to_string(shape[1]));
    const Bfloats numbers = normal_bfloats(shape[0] * shape[1]);
    const Storage plain = storage_of_bfloats(numbers);
    const Packed weight = compressed_on(Device::cpu(), numbers, shape).to(from);
    const std::vector<std::size_t> picks{shape[0] - 1, 0, 3, 3, 2048 / shape[1]};
    const Storage rows(Span(picks.data(), picks.size()), DType::int64, from);
    const Storage picked(picks.size() * shape[1], DType::bfloat16);
    gather(picked, View(plain, Layout::row_major(shape)), rows);
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      EXPECT_TRUE(bytes_of(dequantize(weight, to, dtype)) == bytes_of(plain.to(dtype)));
      const Fenced some(picked.size(), dtype, to, 1);
      dequantize_into(some.inside(), weight, rows);
      EXPECT_TRUE(bytes_of(some.inside()) == bytes_of(picked.to(dtype)) && some.intact());
      const Storage beside(picked.size(), dtype, from);
      decode_lossless_in_place(beside, weight, rows.span(),
                               from.is_cuda() ? Stream::legacy(from) : Stream());
      EXPECT_TRUE(bytes_of(beside) == bytes_of(picked.to(dtype)));
    }
    const View turned(Storage(numbers.size(), DType::bfloat16, to),
                      {{shape[0], 1}, {shape[1], static_cast<std::ptrdiff_t>(shape[0])}});
    const Array back(shape, DType::bfloat16);
    dequantize_into(turned, weight);
    copy(back, turned);
    EXPECT_TRUE(has_bfloats(back, numbers));
  }
}

TEST(LosslessOnTheHost, DecodesByRowsAndToAnyDTypeAndLayout) {
  expect_lossless_rows_and_layouts(Device::cpu(), Device::cpu());
}

TEST_F(Lossless, DecodesFromAnyDeviceToAnyOther) {
  for (const auto& [from, to] : {std::pair{gpu, gpu}, {cpu, gpu}, {pinned, gpu}, {gpu, cpu}}) {
    expect_lossless_rows_and_layouts(from, to);
  }
}

TEST_F(Lossless, IsOnlyQueuedWhenItDecodesOnItsGpu) {
  const Bfloats numbers = normal_bfloats(20000);
  const Packed weight = compressed_on(gpu, numbers, {numbers.size()}).to(gpu);
  const Storage dst(numbers.size(), DType::bfloat16, gpu);
  const Stream stream(gpu);
  const Graph graph(stream, [&] { decode_lossless_in_place(dst, weight, {}, stream); });
  graph.launch(stream);
  stream.synchronize();
  EXPECT_TRUE(has_bfloats(dst, numbers));
}

void expect_batches_compress(Device device) {
  const std::vector<Bfloats> hard = hard_bfloats();
  std::vector<Bfloats> tensors{{}, normal_bfloats(100), hard[1]};  // These three stay plain.
  for (unsigned seed = 0; seed < 12; ++seed) {
    tensors.push_back(normal_bfloats(seed == 7 ? 300001 : 20480 + 2048 * seed, seed));
  }
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const Bfloats& numbers : tensors) {
    views.push_back(flat_view(storage_of_bfloats(numbers)));
  }
  for (const std::size_t scratch : {std::size_t{0}, mib / 4, mib, 256 * mib}) {
    const auto results = compress(views, device, scratch);
    ASSERT_EQ(results.size(), tensors.size());
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      EXPECT_EQ(results[at].has_value(), at >= 3) << at;
      if (const std::optional<Packed>& weight = results[at]) {
        EXPECT_TRUE(weight->encoding() == "bf16_lossless" && weight->dtype() == DType::bfloat16);
        EXPECT_EQ(weight->device(), device.is_cuda() ? Device::pinned() : device);
        EXPECT_LT(weight->bytes().size() * 146, tensors[at].size() * 200);
        EXPECT_TRUE(has_bfloats(dequantize(*weight, device), tensors[at])) << at;
      }
    }
  }
}

TEST(LosslessOnTheHost, CompressesInBatchesOfAnySize) { expect_batches_compress(Device::cpu()); }

TEST_F(Lossless, CompressesInBatchesOfAnySize) { expect_batches_compress(gpu); }

TEST(LosslessOnTheHost, RefusesOtherDTypes) {
  const View halves = flat_view(Storage(4096, DType::float16));
  EXPECT_THAT([&] { compress({&halves, 1}, Device::cpu()); }, fails_with<TypeError>("float16"));
}

TEST(LosslessOnTheHost, IsNoEncodingThatAnArrayCanBeGivenByName) {
  EXPECT_NE(Encoding::find("bf16_lossless"), nullptr);
  EXPECT_THROW(Encoding::carried("bf16_lossless"), ValueError);
}

TEST_F(Lossless, LeavesPlainWhatItsHomesHaveNoMemoryFor) {
  const Storage plain = storage_of_bfloats(normal_bfloats(mib));
  const std::vector<Shape> shapes(6, Shape{mib});
  const auto fill = [&](std::size_t /*first*/, std::span<const Span> dsts) {
    for (const Span& dst : dsts) {
      copy(dst, plain);
    }
  };
  const auto results =
      detail::compress(shapes, fill, gpu, 10 * mib, Pool::create(pinned, {.limit = 4 * mib}));
  EXPECT_TRUE(results.front() && !results.back());
}

TEST_F(Lossless, PassesOnAnErrorOfALaterFill) {
  const Storage plain = storage_of_bfloats(normal_bfloats(20000));
  const std::vector<Shape> shapes(4, Shape{plain.size()});
  const auto fill = [&](std::size_t first, std::span<const Span> dsts) {
    if (first == 2) {
      throw StateError("the file is gone");
    }
    copy(dsts[0], plain);
  };
  EXPECT_THAT([&] { detail::compress(shapes, fill, gpu, 100000, default_pool(pinned)); },
              fails_with<StateError>("gone"));
}

}  // namespace
}  // namespace tonnage::test
