#include <future>
#include <thread>

#include "contract/gpu.hpp"

namespace tonnage::test {
namespace {

class Order : public GpuTest {
 protected:
  /// A size for the direct route, and one for the pipeline.
  static constexpr std::array<std::size_t, 2> sizes{1000, 3 * mib};

  Storage filled(std::size_t size, int value, Device device, DType dtype = DType::uint8) const {
    Storage storage(size, dtype, device);
    storage.fill(value);
    return storage;
  }
};

TEST_F(Order, ACallWithoutAStreamFollowsTheLegacyStream) {
  for (const std::size_t size : sizes) {
    const Storage storage = filled(size, 1, gpu);
    slow_work(Stream::legacy());
    foreign_fill(storage.data(), size, 2, Stream::legacy());
    std::vector<std::uint8_t> values(size);
    copy(Span(values.data(), size), Span(storage.data(), size, DType::uint8, gpu));
    EXPECT_EQ(values, std::vector<std::uint8_t>(size, 2));
  }
}

TEST_F(Order, ACallWithoutAStreamFollowsRememberedStreams) {
  for (const Device device : {gpu, pinned}) {
    const Storage storage = filled(mib, 1, device);
    const Stream stream(gpu);
    slow_work(stream);
    storage.fill(2, stream);
    EXPECT_TRUE(holds_only(storage, 2)) << device;
  }
}

TEST_F(Order, ACallWithoutAStreamIsCompleteOnReturn) {
  const Storage source = filled(mib, 4, gpu);
  const Storage target = filled(mib, 0, pinned);
  slow_work(Stream::legacy());
  copy(target, source);
  EXPECT_EQ(static_cast<const std::uint8_t*>(target.data())[mib - 1], 4);
  EXPECT_TRUE(Stream::legacy().idle());
}

TEST_F(Order, RecordStreamMakesLaterCallsFollowACallersKernel) {
  const Storage storage = filled(mib, 1, gpu);
  const Stream stream(gpu);
  slow_work(stream);
  foreign_fill(storage.data(), mib, 9, stream);
  storage.record_stream(stream);
  EXPECT_TRUE(holds_only(storage, 9));
}

TEST_F(Order, QueuedWorkOnPinnedAndDeviceMemoryNeverBlocks) {
  const Storage source = filled(8 * mib, 3, pinned, DType::float32);
  const Storage target = filled(8 * mib, 0, pinned, DType::int16);
  const Stream stream(gpu);
  Gate gate(stream);
  const Storage narrow = source.to(gpu, DType::float8_e5m2, stream);
  const Storage wide = narrow.to(DType::uint64, stream).clone(stream);
  wide.view(0, 1).fill(7, stream);
  copy(target, wide, stream);
  EXPECT_FALSE(stream.idle());
  EXPECT_EQ(static_cast<const std::int16_t*>(target.data())[0], 0);
  gate.open();
  EXPECT_EQ(cast<int>(target.get(0)), 7);
  EXPECT_TRUE(holds_only(target.view(1, target.size() - 1), 3));
}

TEST_F(Order, APageableSourceHasBeenReadWhenTheCallReturns) {
  const Stream stream(gpu);
  for (const std::size_t size : sizes) {
    for (const DType dtype : {DType::uint8, DType::float32}) {
      const Storage source = filled(size, 5, cpu);
      const Storage target(size, dtype, gpu);
      slow_work(stream);
      target.fill(1, stream);
      copy(target, source, stream);
      source.fill(6);
      EXPECT_TRUE(holds_only(target, 5));
    }
  }
}

TEST_F(Order, APageableDestinationHasBeenWrittenWhenTheCallReturns) {
  const Stream stream(gpu);
  for (const std::size_t size : sizes) {
    for (const DType dtype : {DType::uint8, DType::float32}) {
      const Storage source = filled(size, 1, gpu);
      const Storage target = filled(size, 0, cpu, dtype);
      slow_work(stream);
      source.fill(8, stream);
      copy(target, source, stream);
      EXPECT_TRUE(holds_only(target, 8));
    }
  }
}

TEST_F(Order, AnEventOrdersTwoStreams) {
  const Storage first = filled(mib, 1, gpu);
  const Storage second = filled(mib, 0, gpu);
  const Stream producer(gpu);
  const Stream consumer(gpu);
  Gate gate(producer);
  first.fill(2, producer);
  const Event event = producer.record();
  consumer.wait(event);
  copy(second, first, consumer);
  EXPECT_FALSE(event.done());
  gate.open();
  EXPECT_TRUE(holds_only(second, 2));
  EXPECT_TRUE(event.done());
}

TEST_F(Order, ASourceDroppedBehindSlowWorkStillArrives) {
  for (const Device device : {pinned, gpu}) {
    const Storage target = filled(mib, 0, gpu);
    const Stream stream(gpu);
    slow_work(stream);
    copy(target, filled(mib, 1, device), stream);
    const Storage next = filled(mib, 2, device);
    EXPECT_TRUE(holds_only(target, 1)) << device;
    EXPECT_TRUE(holds_only(next, 2)) << device;
  }
}

TEST_F(Order, ABlockFreedOnAThreadsDefaultStreamIsNotReusedEarly) {
  const Storage result = filled(mib, 0, gpu);
  std::thread([&] {
    const Stream stream = Stream::per_thread();
    const Storage block(mib, DType::uint8, gpu, stream);
    block.fill(1, stream);
    slow_work(stream);
    copy(result, block, stream);
  }).join();
  std::thread([&] {
    const Stream stream = Stream::per_thread();
    Storage(mib, DType::uint8, gpu, stream).fill(2, stream);
    stream.synchronize();
  }).join();
  EXPECT_TRUE(holds_only(result, 1));
}

TEST_F(Order, AnotherThreadsDefaultStreamTakesNoWork) {
  const Stream theirs = std::async(std::launch::async, [] { return Stream::per_thread(); }).get();
  EXPECT_NE(theirs, Stream::per_thread());
  EXPECT_THAT([&] { Storage(4, DType::uint8, gpu).fill(1, theirs); },
              fails_with<StateError>("another thread"));
}

TEST_F(Order, AStreamLivesWhileAStorageRemembersIt) {
  const Storage storage = filled(mib, 1, gpu);
  {
    const Stream stream(gpu);
    slow_work(stream);
    storage.fill(2, stream);
  }
  EXPECT_TRUE(holds_only(storage, 2));
}

TEST_F(Order, WorkOnAForgottenStreamIsStillRespected) {
  void* const handle = create_foreign_stream();
  const Stream stream = Stream::wrap(handle);
  EXPECT_EQ(stream, Stream::wrap(handle));
  const Storage storage(mib, DType::uint8, gpu, stream);
  slow_work(stream);
  storage.fill(2, stream);
  Stream::forget(handle);
  destroy_foreign_stream(handle);
  EXPECT_TRUE(holds_only(storage, 2));
  EXPECT_THAT([&] { storage.fill(3, stream); }, fails_with<StateError>("forgotten"));
}

TEST_F(Order, ACallThatWaitsForItsStreamHoldsUpNoOther) {
  const Storage source = filled(20 * mib, 1, cpu);
  const Storage first = source.to(gpu);
  const Storage second = filled(20 * mib, 0, gpu);
  const Stream stream(gpu);
  Gate gate(stream);
  auto waiting = std::async(std::launch::async, [&] { copy(first, source, stream); });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  copy(second, source);
  EXPECT_TRUE(holds_only(second, 1));
  gate.open();
  waiting.get();
}

TEST_F(Order, ConcurrentCallsShareTheStaging) {
  std::vector<std::jthread> threads;
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    threads.emplace_back([this, seed] {
      const Bytes bytes = random_bytes((9 + seed) * mib + 2 * seed, seed);
      for (int round = 0; round < 3; ++round) {
        const Storage wide = storage_of(bytes, DType::int16, cpu).to(gpu, DType::int32);
        EXPECT_TRUE(bytes_of(wide.to(cpu, DType::int16)) == bytes);
      }
    });
  }
}

}  // namespace
}  // namespace tonnage::test
