#include "contract/gpu.hpp"
#include "support/oracle.hpp"

namespace tonnage::test {
namespace {

/// Enough elements for several chunks of the pipeline, in whichever dtype crosses the link.
Cases over_chunks(const Cases& cases) {
  const std::size_t narrower = std::min(element_size(cases.to), element_size(cases.from));
  const std::size_t wider = std::max(element_size(cases.to), element_size(cases.from));
  return cases.resized((wider > 4 * narrower ? 1 : 3) * mib / narrower + 77);
}

class EveryPairOnTheGpu : public GpuTest {
 protected:
  /// Aligned, misaligned alike, and misaligned differently; long, and shorter than a vector.
  static void check(Device dst, Device src, const Stream& stream = {}) {
    for_every_pair([&](const Cases& cases) {
      EXPECT_TRUE(converts(cases, {dst}, {src}, stream));
      const Cases tiles = cases.resized(std::max<std::size_t>(cases.size(), 50'001));
      EXPECT_TRUE(converts(tiles, {dst, 1}, {src, 1}, stream));
      EXPECT_TRUE(converts(tiles, {dst, 3}, {src, 6}, stream));
      EXPECT_TRUE(converts(cases.resized(3), {dst, 5}, {src, 1}, stream));
    });
  }

  static void check_over_chunks(Device dst, Device src) {
    for_every_pair([&](const Cases& cases) {
      EXPECT_TRUE(converts(over_chunks(cases), {dst, 3}, {src, 1}));
    });
  }
};

TEST_F(EveryPairOnTheGpu, ConvertsOnTheDevice) { check(gpu, gpu); }
TEST_F(EveryPairOnTheGpu, UploadsFromPageableMemory) { check(gpu, cpu); }
TEST_F(EveryPairOnTheGpu, DownloadsToPageableMemory) { check(cpu, gpu); }
TEST_F(EveryPairOnTheGpu, UploadsFromPinnedMemory) { check(gpu, pinned, Stream(gpu)); }
TEST_F(EveryPairOnTheGpu, DownloadsToPinnedMemory) { check(pinned, gpu, Stream(gpu)); }
TEST_F(EveryPairOnTheGpu, ConvertsWithinPinnedMemory) { check(pinned, pinned, Stream(gpu)); }
TEST_F(EveryPairOnTheGpu, UploadsAcrossChunks) { check_over_chunks(gpu, cpu); }
TEST_F(EveryPairOnTheGpu, DownloadsAcrossChunks) { check_over_chunks(cpu, gpu); }

using Convert = GpuTest;

TEST_F(Convert, NeedsNoAlignmentBeyondTheDtypes) {
  const Cases cases = all_cases(DType::float32, DType::bfloat16);
  for (std::size_t dst = 0; dst < 9; ++dst) {
    for (std::size_t src = 0; src < 9; ++src) {
      ASSERT_TRUE(converts(cases.resized(dst == 0 ? 1024 : 20'000 + src), {gpu, dst}, {gpu, src}));
    }
  }
}

TEST_F(Convert, DownloadsOnEachSideOfTheSizesThatChangeItsChunks) {
  const Cases cases = all_cases(DType::bfloat16, DType::float32);
  for (const std::size_t bytes : {mib, 4 * mib}) {
    for (const std::size_t size : {bytes / sizeof(float), bytes / sizeof(float) + 1}) {
      EXPECT_TRUE(converts(cases.resized(size), {cpu, 1}, {gpu, 3})) << size;
    }
  }
}

TEST_F(Convert, WorksOnEveryRouteWhenLargerThanAllStaging) {
  const Cases cases = all_cases(DType::bfloat16, DType::float32).resized(70 * mib + 3);
  EXPECT_TRUE(converts(cases, {gpu, 1}, {cpu, 3}));
  EXPECT_TRUE(converts(cases, {cpu, 1}, {gpu, 3}));
  EXPECT_TRUE(converts(cases, {gpu, 1}, {pinned, 3}));
  const Cases back = all_cases(DType::float32, DType::bfloat16).resized(cases.size());
  EXPECT_TRUE(converts(back, {gpu, 1}, {cpu, 3}));
  EXPECT_TRUE(converts(back, {cpu, 1}, {gpu, 3}));
  EXPECT_TRUE(converts(back, {pinned, 1}, {gpu, 3}));
}

TEST_F(Convert, FillWritesEveryDtypeExactlyAtAnyOffset) {
  const Bytes bits = random_bytes(16);
  const Stream stream(gpu);
  for (const Device device : {gpu, pinned}) {
    for (const DType dtype : all_dtypes) {
      const Scalar value(dtype, bits.data());
      for (const std::size_t size : {1, 7, 133, 100'003}) {
        const Fenced block(size, dtype, device, size % 5);
        block.inside().fill(value, stream);
        ASSERT_TRUE(holds_only(block.inside(), value)) << dtype << " " << size;
        ASSERT_TRUE(block.intact()) << dtype << " " << size;
      }
    }
  }
}

TEST_F(Convert, OverlappingRangesActLikeMemmove) {
  const Bytes bytes = random_bytes(40 * mib);
  const Stream stream(gpu);
  for (const Device device : {gpu, pinned}) {
    for (const auto& [to, from, size] :
         std::vector<std::array<std::size_t, 3>>{{0, 50'000, 450'000},
                                                 {50'000, 0, 450'000},
                                                 {1, 0, 10 * mib - 1},
                                                 {0, 1, 10 * mib - 1},
                                                 {7, 7, 100}}) {
      const Storage storage = storage_of(bytes, DType::int32, device);
      copy(storage.view(to, size), storage.view(from, size), stream);
      Bytes expected = bytes;
      std::memmove(&expected[4 * to], &expected[4 * from], 4 * size);
      EXPECT_TRUE(bytes_of(storage) == expected) << device << " " << to << " " << from;
    }
  }
}

using HugeOnTheGpu = GpuTest;

TEST_F(HugeOnTheGpu, FillsAndConvertsMoreThanTwoToThe32Elements) {
  constexpr std::size_t size = (std::size_t{1} << 32) + 1;
  const Storage bytes(size, DType::uint8, gpu);
  bytes.fill(3);
  EXPECT_EQ(cast<int>(bytes.get(size - 1)), 3);
  bytes.set(size - 1, 5);
  const Storage floats = bytes.to(DType::float8_e4m3fn);
  EXPECT_TRUE(holds_only(floats.view(0, size - 1), 3));
  EXPECT_EQ(cast<int>(floats.get(size - 1)), 5);
}

}  // namespace
}  // namespace tonnage::test
