// What only the simulated device can show of copies: the link, a second GPU, and a profiler.
#include "contract/gpu.hpp"
#include "simulated/device.hpp"
#include "support/files.hpp"
#include "support/pitched.hpp"

namespace tonnage::test {
namespace {

using Link = GpuTest;

TEST_F(Link, CarriesTheNarrowerDtypeBetweenPageableMemoryAndTheGpu) {
  for (const auto& [on_host, on_gpu] :
       {std::pair{DType::float32, DType::bfloat16}, std::pair{DType::bfloat16, DType::float32}}) {
    const std::size_t before = simulated::link_bytes();
    Storage(4 * mib, on_host).to(gpu, on_gpu).to(cpu, on_host);
    EXPECT_EQ(simulated::link_bytes() - before, 2 * 8 * mib);
  }
}

TEST_F(Link, SmallCopiesInABatchShareLaunches) {
  for (const Device host : {cpu, pinned}) {
    std::vector<Storage> on_host;
    std::vector<Storage> on_gpu;
    for (std::size_t index = 0; index < 1000; ++index) {
      on_host.emplace_back(100, all_dtypes.at(index % all_dtypes.size()), host).fill(1);
      on_gpu.emplace_back(100, DType::float16, gpu);
    }
    const std::size_t before = simulated::launches();
    copy_many(on_gpu, on_host);
    copy_many(on_host, on_gpu);
    EXPECT_EQ(simulated::launches() - before, 2);
  }
}

TEST_F(Link, ACongestedGpuGetsAFewPiecesByItsCopyEngineAndManyByAKernel) {
  const Congested congested;
  for (const auto& [pieces, launches] : {std::pair(3, 3), std::pair(100, 1)}) {
    std::vector<Copy> copies;
    for (int piece = 0; piece < pieces; ++piece) {
      copies.push_back({Storage(100, DType::uint8, gpu), Storage(100, DType::uint8)});
    }
    const std::size_t before = simulated::launches();
    copy_many(copies);
    EXPECT_EQ(simulated::launches() - before, launches);
  }
}

TEST_F(Link, SmallTensorsShareTransfers) {
  const TemporaryFolder folder;
  std::map<std::string, Array> arrays;
  while (arrays.size() < 2000) {
    arrays.try_emplace(std::to_string(arrays.size()), Shape{100}, DType::float32, gpu);
  }
  const std::size_t before = simulated::launches();
  load(save(folder.path(), arrays).back(), {.device = gpu});
  EXPECT_LE(simulated::launches() - before, 20);
}

using TwoGpus = GpuTest;

TEST_F(TwoGpus, CopyAndConvertBetweenThem) {
  const Device other = Device::cuda(1);
  for (const DType to : {DType::float32, DType::bfloat16, DType::complex128}) {
    const Cases cases = all_cases(to, DType::float32).resized(5 * mib + 1);
    for (const Stream& stream : {Stream(), Stream(gpu), Stream(other)}) {
      EXPECT_TRUE(converts(cases, {other, 1}, {gpu, 3}, stream));
    }
    EXPECT_TRUE(converts(cases, {cpu}, {other}));
  }
}

TEST_F(TwoGpus, CopyPitchedRowsAndBatches) {
  const Device other = Device::cuda(1);
  for (const Stream& stream : {Stream(), Stream(gpu), Stream(other)}) {
    for (const DType to : {DType::float32, DType::bfloat16}) {
      EXPECT_TRUE(converts_rows(all_cases(to, DType::float32).resized(600), {other, 20, 3},
                                {gpu, 30, 1}, stream));
    }
    const TypedStorage<int> first({1, 0}, gpu);
    const TypedStorage<float> second({0, 2}, other);
    copy_many({{second.view(0, 1), first.view(0, 1)}, {first.view(1, 1), second.view(1, 1)}},
              stream);
    EXPECT_THAT(values_of<int>(first), testing::ElementsAre(1, 2));
    EXPECT_THAT(values_of<int>(second), testing::ElementsAre(1, 2));
  }
}

TEST_F(TwoGpus, ACallWithoutAStreamFollowsBothLegacyStreams) {
  const Storage source(100, DType::uint8, Device::cuda(1));
  source.fill(0);
  foreign_fill(source.data(), 100, 7, Stream::legacy(source.device()));
  EXPECT_TRUE(holds_only(source.to(gpu), 7));
}

TEST_F(TwoGpus, CudaMeansTheCurrentOne) {
  simulated::set_current_device(1);
  const Storage storage(1, DType::uint8, Device::cuda());
  simulated::set_current_device(0);
  EXPECT_EQ(storage.device(), Device::cuda(1));
  EXPECT_THAT([&] { storage.fill(1, Stream(gpu)); },
              fails_with<ValueError>("the stream belongs to cuda:0, but the memory is on cuda:1"));
}

TEST(SimulatedDevice, KeepsItsMemoryFromTheHost) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Storage storage(1, DType::uint8, Device::cuda());
  EXPECT_DEATH(*static_cast<volatile char*>(storage.data()) = 1, "");
}

TEST(Profiler, SeesEachCallWithItsBytes) {
  const TemporaryFolder folder;
  const Array host({4}, DType::int16);
  const Storage storage(4, DType::float32, Device::cuda());
  const auto work = [&] {
    host.storage().fill(1);
    copy(storage, host);
    copy_many({{storage.view(0, 1), storage.view(2, 1)}, {storage.view(1, 1), storage.view(3, 1)}});
    load(save(folder.path(), {{"a", host}}).back());
  };
  work();  // The first time also takes memory.
  EXPECT_EQ(simulated::profile(work), "(fill 8)(copy 8)(copy many 8)(save 8)(read 8)");
  EXPECT_EQ(simulated::profile([] { Storage(3 * mib, DType::int8, Pool::create(Device::cuda())); }),
            "(map pages 4194304)");
}

}  // namespace
}  // namespace tonnage::test
