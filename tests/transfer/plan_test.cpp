#include "transfer/plan.hpp"

#include <random>

#include "core/sizes.hpp"
#include "support/storages.hpp"
#include "transfer/chunks.hpp"

namespace tonnage::transfer {
namespace {

using detail::mib;

const Device host = Device::cpu();
const Device pinned = Device::pinned();
const Device gpu = Device::cuda(0);

/// From float32, between ranges that are far apart.
Request request(Device dst, Device src, std::size_t size, DType to = DType::float32) {
  return {{to, dst}, {DType::float32, src}, size, false, 16};
}

Request queued(Request request) {
  request.has_stream = true;
  return request;
}

TEST(Plan, SmallPageableCopiesSkipThePipeline) {
  EXPECT_EQ(plan_copy(request(gpu, host, 0)), Route::nothing);
  EXPECT_EQ(plan_copy(request(gpu, host, 100)), Route::direct);
  EXPECT_EQ(plan_copy(request(host, gpu, 100, DType::int8)), Route::small);
  EXPECT_EQ(plan_copy(request(gpu, host, 10 * mib)), Route::staged);
  EXPECT_EQ(plan_copy(request(host, gpu, 10 * mib)), Route::staged);
}

TEST(Plan, PinnedMemoryWithAStreamStaysOnTheGpu) {
  EXPECT_EQ(plan_copy(queued(request(gpu, pinned, 100 * mib))), Route::direct);
  EXPECT_EQ(plan_copy(queued(request(gpu, pinned, 100 * mib, DType::bfloat16))), Route::kernel);
  EXPECT_EQ(plan_copy(queued(request(pinned, pinned, 100))), Route::kernel);
  EXPECT_EQ(plan_copy(request(pinned, pinned, 100)), Route::host);
}

TEST(Plan, ManyCoresNarrowPinnedMemoryBeforeTheLink) {
  Request narrowing = request(gpu, pinned, 100 * mib, DType::bfloat16);
  EXPECT_EQ(plan_copy(narrowing), Route::staged);
  narrowing.threads = 2;
  EXPECT_EQ(plan_copy(narrowing), Route::kernel);
}

TEST(Plan, TheNarrowerDtypeCrossesTheLink) {
  EXPECT_EQ(link_dtype(DType::float32, DType::bfloat16), DType::bfloat16);
  EXPECT_EQ(link_dtype(DType::bfloat16, DType::float32), DType::bfloat16);
  EXPECT_EQ(link_dtype(DType::float16, DType::bfloat16), DType::float16);
}

TEST(Plan, PitchedAndBatchedCopiesAvoidTheDriversOwn) {
  Request pitched = request(gpu, pinned, 100);
  pitched.dst.contiguous = false;
  EXPECT_EQ(plan_copy(pitched), Route::kernel);
  pitched.src.device = host;
  EXPECT_EQ(plan_copy(pitched), Route::staged);
  Request batched = request(gpu, host, 100);
  batched.in_batch = true;
  EXPECT_EQ(plan_copy(batched), Route::staged);
}

TEST(Plan, OverlapsGoThroughABufferOrAreRefused) {
  Request shifted = request(gpu, gpu, 100);
  shifted.overlap = Overlap::partial;
  EXPECT_EQ(plan_copy(shifted), Route::bounce);
  shifted.dst.device = shifted.src.device = host;
  EXPECT_EQ(plan_copy(shifted), Route::memmove);
  shifted.dst.dtype = DType::int32;
  EXPECT_THAT([&] { plan_copy(shifted); }, test::fails_with<ValueError>("overlap"));
}

TEST(Chunks, CoverEachElementOnceInOrderWithinTheirBuffers) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 200; ++round) {
    std::vector<Extent> pieces(random() % 30);
    for (Extent& piece : pieces) {
      piece = {random() % (std::size_t{1} << random() % 25), std::size_t{1} << random() % 5};
    }
    const Chunks chunks(pieces, {mib / 4, 2 * mib});
    std::vector<std::size_t> covered(pieces.size());
    for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      ASSERT_FALSE(chunks[chunk].empty());
      std::size_t end = 0;
      for (const Segment& segment : chunks[chunk]) {
        ASSERT_EQ(segment.first, covered[segment.piece]);
        ASSERT_GT(segment.size, 0);
        ASSERT_GE(segment.offset, end);
        ASSERT_EQ(segment.offset % Chunks::alignment, 0);
        covered[segment.piece] += segment.size;
        end = segment.offset + segment.size * pieces[segment.piece].element_bytes;
      }
      ASSERT_LE(end, 2 * mib);
    }
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      ASSERT_EQ(covered[piece], pieces[piece].size);
    }
  }
}

}  // namespace
}  // namespace tonnage::transfer
