#include "transfer/plan.hpp"

#include <set>
#include <tonnage/interop/sizes.hpp>

#include "encodings/quantised.hpp"
#include "support/layouts.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

using detail::mib;

const Device host = Device::cpu();
const Device pinned = Device::pinned();
const Device gpu = Device::cuda(0);
constexpr Machine blocking{16};
constexpr Machine with_stream{16, true};

// Nothing is read at these addresses.
constexpr std::uintptr_t dst_address = std::uintptr_t{1} << 40;
constexpr std::uintptr_t src_address = std::uintptr_t{1} << 50;

Elements at(std::uintptr_t address, Device device, Layout layout, DType dtype = DType::float32) {
  return {{.start = address, .device = device, .dtype = dtype},
          Encoding::of(dtype),
          std::move(layout),
          true};
}

Plan plan_of(const Elements& dst, const Elements& src, const Machine& machine = blocking) {
  Batch batch;
  batch.add(dst, src);
  return plan(std::move(batch), machine);
}

/// From float32.
Route route(Device dst, Device src, std::size_t size, DType to = DType::float32,
            const Machine& machine = blocking) {
  return plan_of(at(dst_address, dst, {{size, 1}}, to), at(src_address, src, {{size, 1}}), machine)
      .stages.at(0)
      .route;
}

TEST(Plan, SmallPageableCopiesSkipThePipeline) {
  EXPECT_EQ(route(gpu, host, 100), Route::driver);
  EXPECT_EQ(route(host, gpu, 100, DType::int8), Route::small);
  EXPECT_EQ(route(gpu, host, 10 * mib), Route::upload);
  EXPECT_EQ(route(host, gpu, 10 * mib), Route::download);
}

TEST(Plan, SmallReadsSkipThePipelineAndShortOnesOfColumnsAreShared) {
  const auto read = [](std::size_t rows, std::size_t columns, std::ptrdiff_t pitch) {
    Elements src = at(0, host, {{rows, pitch}, {columns, 1}});
    src.side.file = 1;
    return plan_of(at(dst_address, gpu, Layout::row_major({rows, columns})), src).stages.at(0);
  };
  EXPECT_EQ(read(10, 10, 10).route, Route::small);
  EXPECT_EQ(read(1024, 256, 256).route, Route::upload);
  EXPECT_GT(read(1024, 256, 1024).chunks.size(), 2 * read(1024, 256, 256).chunks.size());
}

TEST(Plan, PinnedMemoryWithAStreamStaysOnTheGpu) {
  EXPECT_EQ(route(gpu, pinned, 100 * mib, DType::bfloat16, with_stream), Route::queued);
  EXPECT_EQ(route(pinned, pinned, 100, DType::float32, with_stream), Route::queued);
  EXPECT_EQ(route(pinned, pinned, 100), Route::host);
}

TEST(Plan, ManyCoresNarrowPinnedMemoryBeforeTheLink) {
  EXPECT_EQ(route(gpu, pinned, 100 * mib, DType::bfloat16), Route::upload);
  EXPECT_EQ(route(gpu, pinned, 100 * mib, DType::bfloat16, {2}), Route::queued);
}

TEST(Plan, QuantisingCutsTilesOfWholeCells) {
  using detail::Plane;
  for (const auto& [rows, columns, cell_rows, cell_columns] :
       {std::array<std::uint32_t, 4>{384, 20096, 128, 128},
        {12800, 384, 128, 128},
        {1001, 3001, 1, Plane::all},
        {3, 2 * mib, 1, Plane::all},
        {2 * mib + 1, 1, 1, Plane::all}}) {
    const detail::Quantised weight{
        .rows = rows,
        .columns = columns,
        .scales = {.cell_rows = cell_rows, .cell_columns = cell_columns}};
    const std::size_t cell_width = std::min(cell_columns, columns);
    Elements dst = at(0, host, Layout::row_major({rows, columns}), DType::float8_e4m3fn);
    dst.side.file = 1;
    dst.side.quantised = &weight;
    for (const Layout& layout :
         {Layout::row_major({rows, columns}), Layout{{rows, 1}, {columns, rows}}}) {
      const Stage stage = plan_of(dst, at(src_address, gpu, layout)).stages.at(0);
      EXPECT_EQ(stage.route, Route::quantise);
      std::size_t covered = 0;
      for (std::size_t chunk = 0; chunk < stage.chunks.size(); ++chunk) {
        const Move tile = stage.chunks.move_of(stage.chunks[chunk].front(), stage.moves);
        const std::size_t width = std::min<std::size_t>(tile.axes.back().length, columns);
        EXPECT_EQ(tile.dst.start / columns % cell_rows + tile.size() / width % cell_rows, 0U);
        EXPECT_EQ(tile.dst.start % columns % cell_width + width % cell_width, 0U);
        EXPECT_LE(tile.size(), std::max(mib, cell_width));
        covered += tile.size();
      }
      EXPECT_EQ(covered, std::size_t{rows} * columns);
    }
  }
}

TEST(Plan, TheNarrowerDtypeCrossesTheLink) {
  EXPECT_EQ(link_dtype(DType::float32, DType::bfloat16), DType::bfloat16);
  EXPECT_EQ(link_dtype(DType::bfloat16, DType::float32), DType::bfloat16);
  EXPECT_EQ(link_dtype(DType::float16, DType::bfloat16), DType::float16);
}

TEST(Plan, SmallCopiesShareOneChunk) {
  Batch batch;
  for (std::size_t index = 0; index < 100; ++index) {
    batch.add(at(dst_address + 1000 * index, gpu, {{10, 1}}), at(src_address, host, {{10, 1}}));
  }
  const Plan planned = plan(std::move(batch), blocking);
  ASSERT_EQ(planned.stages.size(), 1);
  EXPECT_EQ(planned.stages[0].route, Route::upload);
  EXPECT_EQ(planned.stages[0].chunks.size(), 1);
}

TEST(Plan, OverlapsShiftOrAreRefused) {
  const Elements src = at(src_address, gpu, {{100, 1}});
  const Plan shifted = plan_of(at(src_address + 8, gpu, {{100, 1}}), src);
  EXPECT_EQ(shifted.shifts.size(), 1);
  EXPECT_TRUE(shifted.stages.empty());
  EXPECT_THAT(
      [&] {
        plan_of(at(src_address + 8, gpu, {{100, 1}}, DType::int32), src);
      },
      test::fails_with<ValueError>("overlap"));
}

TEST(Plan, ATransposedUploadReadsTheHostInLongRuns) {
  const Plan planned = plan_of(at(dst_address, gpu, Layout::row_major({16384, 16384})),
                               at(src_address, host, {{16384, 1}, {16384, 16384}}));
  const Stage& stage = planned.stages.at(0);
  const Move tile = stage.chunks.move_of(stage.chunks[stage.chunks.size() / 2][0], stage.moves);
  EXPECT_EQ(tile.axes[0].src_stride, 4);
  EXPECT_GE(tile.axes[0].length, 1024);
  EXPECT_GE(tile.axes[1].length, 32);
}

TEST(Plan, ChunksCoverEachElementOnceWithinTheirBuffers) {
  test::Random random(3);
  for (int round = 0; round < 200; ++round) {
    Batch batch;
    std::size_t size = 0;
    for (std::size_t index = random() % 6; index-- > 0;) {
      const Layout dst = Layout::row_major(test::random_shape(random, 3000));
      Layout src = dst;
      std::for_each(src.begin(), src.end(),
                    [&](Axis& axis) { axis.stride += random() % 4 == 0 ? 1 : 0; });
      batch.add(at(dst_address + index * mib, gpu, dst), at(src_address, host, src));
      size += dst.size();
    }
    const Chunks chunks(batch.moves, {1024, 4096, link_dtype});
    std::set<std::uintptr_t> written;
    for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      ASSERT_FALSE(chunks[chunk].empty());
      std::size_t end = 0;
      for (const Tile& tile : chunks[chunk]) {
        const Move part = chunks.move_of(tile, batch.moves);
        ASSERT_EQ(part.size(), tile.size);
        ASSERT_GE(tile.offset, end);
        ASSERT_EQ(tile.offset % Chunks::alignment, 0);
        end = tile.offset + part.dst_bytes();
        for_each_index(part, 0, [&](std::uintptr_t dst, std::uintptr_t /*src*/) {
          ASSERT_TRUE(written.insert(dst).second);
        });
      }
      ASSERT_LE(end, 4096);
    }
    ASSERT_EQ(written.size(), size);
  }
}

}  // namespace
}  // namespace tonnage::transfer
