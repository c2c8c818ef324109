// What only the simulated device can show: failing calls, exact leaks, and a second GPU.
#include <functional>

#include "contract/gpu.hpp"
#include "contract/model.hpp"
#include "simulated/device.hpp"
#include "support/files.hpp"
#include "support/pitched.hpp"
#include "transfer/staging.hpp"

namespace tonnage::test {
namespace {

/// Staging is kept by design, so it is not counted here.
class Faults : public GpuTest {
 protected:
  /// Makes each backend call under `operation` fail in turn.
  static void fail_each_call(const std::function<void()>& operation) {
    std::size_t successes = 0;
    for (bool failed = true; failed; ++successes) {
      const simulated::Failure failure(successes);
      try {
        operation();
      } catch (const DeviceError& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("simulated"));
      }
      failed = failure.happened();
    }
    EXPECT_GT(successes, 1);
  }

  /// Grows the staging to its full size, so that it stays the same afterwards.
  static void fill_staging(int device = 0) {
    std::vector<transfer::Slot> slots;
    while (auto slot = transfer::Slot::try_acquire(device)) {
      slots.push_back(std::move(*slot));
    }
  }

  /// The pool keeps its addresses for small blocks, and those for large ones.
  void warm_up() const {
    Storage(1, DType::uint8, gpu).fill(0);
    Storage(2 * mib, DType::uint8, gpu).fill(0);
  }

  static simulated::Held held() {
    default_pool(Device::cuda(0))->trim();
    default_pool(pinned)->trim();
    return simulated::held();
  }
};

TEST_F(Faults, AFailureWhileTheStagingIsMadeLeavesItUsable) {
  const Bytes bytes = random_bytes(2 * mib);
  fail_each_call([&] {
    EXPECT_TRUE(
        bytes_of(
            storage_of(bytes, DType::uint8, cpu).to(gpu, DType::int16).to(cpu, DType::uint8)) ==
        bytes);
  });
}

TEST_F(Faults, AFailedCopyOrLoadLeaksNothing) {
  const Bytes bytes = random_bytes(2 * mib);
  const TemporaryFolder folder;
  const auto path = folder.write(
      "model", safetensors_of({{"a", "F16", {mib}, bytes}, {"b", "U8", {2 * mib}, bytes}}));
  fill_staging();
  warm_up();
  const simulated::Held before = held();
  for (const Device host : {cpu, pinned}) {
    fail_each_call([&] {
      EXPECT_TRUE(
          bytes_of(
              storage_of(bytes, DType::uint8, host).to(gpu, DType::int16).to(host, DType::uint8)) ==
          bytes);
    });
  }
  fail_each_call([&] {
    EXPECT_TRUE(bytes_of(load(path, {.device = gpu, .dtype = DType::float32}).at("b").storage()) ==
                bytes);
  });
  fail_each_call([&] {
    const Storage up(bytes.size(), DType::uint8, gpu);
    const Storage host = storage_of(bytes, DType::uint8, cpu);
    copy_many({{up.view(0, mib), host.view(0, mib)},
               {up.view(mib, mib), host.view(mib, mib).to(pinned)}});
    EXPECT_TRUE(bytes_of(up) == bytes);
  });
  EXPECT_EQ(held(), before);
}

TEST_F(Faults, AFailedSaveLeavesTheOldCheckpointAndLeaksNothing) {
  const TemporaryFolder folder;
  const auto path = folder.write("model", "old");
  const Bytes bytes = random_bytes(3 * mib);
  const std::map<std::string, Array> arrays{
      {"a", Array(storage_of(bytes, DType::uint8, gpu), {bytes.size()})},
      {"b", Array(storage_of(bytes, DType::uint8, Device::cuda(1)), {bytes.size()})}};
  fill_staging();
  fill_staging(1);
  const simulated::Held before = held();
  fail_each_call([&] {
    EXPECT_EQ(read_file(path), "old");
    save(path, arrays);
    EXPECT_TRUE(bytes_of(load(path).at("b")) == bytes);
    folder.write("model", "old");
  });
  EXPECT_THAT(folder.entries(), testing::ElementsAre("model"));
  EXPECT_EQ(held(), before);
}

TEST_F(Faults, SmallTensorsShareTransfers) {
  const TemporaryFolder folder;
  std::map<std::string, Array> arrays;
  while (arrays.size() < 2000) {
    arrays.try_emplace(std::to_string(arrays.size()), Shape{100}, DType::float32, gpu);
  }
  const std::size_t before = simulated::launches();
  load(save(folder.path(), arrays).back(), {.device = gpu});
  EXPECT_LE(simulated::launches() - before, 20);
}

TEST_F(Faults, AFailedResizeChangesNothing) {
  const TypedStorage<int> storage({1, 2, 3}, gpu);
  const void* const data = storage.data();
  for (std::size_t successes = 0; storage.size() == 3; ++successes) {
    EXPECT_EQ(storage.data(), data);
    try {
      const simulated::Failure failure(successes);
      storage.resize(100 * mib);
    } catch (const DeviceError&) {
      EXPECT_EQ(storage.size(), 3);
    }
    EXPECT_THAT(values_of<int>(storage.view(0, 3)), testing::ElementsAre(1, 2, 3));
  }
}

TEST_F(Faults, ALoadOntoAFullDeviceLeaksNothing) {
  const Bytes bytes(24 * mib);
  const TemporaryFolder folder;
  const auto path = folder.write("model", safetensors_of({{"a", "U8", {bytes.size()}, bytes},
                                                          {"b", "U8", {bytes.size()}, bytes}}));
  warm_up();
  const simulated::Held before = held();
  const std::size_t capacity = simulated::set_capacity(before.device_bytes + 40 * mib);
  EXPECT_THAT([&] { load(path, {.device = gpu}); },
              fails_with<OutOfMemoryError>("cuda:0: can't allocate 24.0 MiB"));
  simulated::set_capacity(capacity);
  EXPECT_EQ(held(), before);
}

TEST_F(Faults, CudaMallocGetsTheMemoryThatThePoolHasCached) {
  const std::size_t capacity = simulated::set_capacity(held().device_bytes + 40 * mib);
  Storage(30 * mib, DType::uint8, gpu).fill(0);
  EXPECT_NO_THROW(Allocation<char>(30 * mib));
  simulated::set_capacity(capacity);
}

TEST_F(Faults, APoolGivesBackItsPagesAndAddressesWhateverFails) {
  const simulated::Held before = held();
  fail_each_call([&] {
    const Stream stream(gpu);
    const Storage storage(20 * mib, DType::uint8, Pool::create(gpu), stream);
    storage.fill(1, stream);
    storage.resize(40 * mib, stream);
    storage.reserve(64 * 1024 * mib);
    storage.resize(50 * mib, Stream(gpu));
    EXPECT_EQ(cast<int>(storage.get(20 * mib - 1)), 1);
  });
  EXPECT_EQ(held(), before);
}

TEST_F(Faults, AFullDeviceMakesThePoolMoveItsFreePages) {
  const std::size_t capacity = simulated::set_capacity(held().device_bytes + 100 * mib);
  {
    const auto pool = Pool::create(gpu);
    std::optional<Storage> first(std::in_place, 48 * mib, DType::uint8, pool);
    const Storage wedge(3 * mib, DType::uint8, pool);
    first->fill(1, Stream(gpu));
    first.reset();
    const Storage larger(90 * mib, DType::uint8, pool);
    larger.fill(2);
    EXPECT_THAT(
        [&] { Storage(20 * mib, DType::uint8, pool); },
        fails_with<OutOfMemoryError>(
            "cuda:0: can't allocate 20.0 MiB: 93.0 MiB in use, 1.0 MiB cached, 6.0 MiB free"));
  }
  simulated::set_capacity(capacity);
}

TEST_F(Faults, TheModelHoldsWhileCallsFail) {
  const simulated::Held before = held();
  {
    const std::jthread saboteur([](const std::stop_token& stop) {
      for (std::size_t round = 0; !stop.stop_requested(); ++round) {
        const simulated::Failure failure(round % 50);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
    run_model(Pool::create(gpu, {.limit = 48 * mib}), 7);
  }
  EXPECT_EQ(held(), before);
}

TEST_F(Faults, AStreamMayBeDestroyedWhileAnotherThreadFreesItsBlocks) {
  const std::size_t before = held().device_bytes;
  for (const auto& allocator : {default_allocator(gpu), cuda_malloc_async_allocator(gpu)}) {
    for (int round = 0; round < 300; ++round) {
      void* const handle = create_foreign_stream();
      std::vector<Storage> blocks(32);
      for (Storage& block : blocks) {
        block = Storage(256, DType::uint8, allocator, Stream::wrap(handle));
      }
      std::atomic<bool> freeing = false;
      const std::jthread other([&] {
        freeing = true;
        blocks.clear();
      });
      while (!freeing) {
        std::this_thread::yield();
      }
      Stream::forget(handle);
      destroy_foreign_stream(handle);
    }
  }
  EXPECT_EQ(failed_checks(), 0);
  EXPECT_EQ(held().device_bytes, before);
}

TEST_F(Faults, StagingStaysWithinItsBound) {
  const simulated::Held before = held();
  Storage(300 * mib, DType::uint8).to(gpu, DType::int16).to(cpu, DType::uint8);
  EXPECT_LE(held().pinned_bytes - before.pinned_bytes, 64 * mib);
  EXPECT_EQ(held().device_bytes, before.device_bytes);
}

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
