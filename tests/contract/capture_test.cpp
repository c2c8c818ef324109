#include <optional>
#include <set>

#include "contract/gpu.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

class Capture : public GpuTest {
 protected:
  /// Overwrites whatever the pool would hand out.
  static void scribble(const std::shared_ptr<Pool>& pool, const Stream& stream) {
    pool->trim();
    std::vector<Storage> blocks;
    for (int index = 0; index < 8; ++index) {
      blocks.emplace_back(mib, DType::int32, pool, stream).fill(-1, stream);
    }
    stream.synchronize();
  }

  static bool becomes_empty(const std::shared_ptr<Pool>& pool) {
    return eventually([&] { return pool->usage().live_bytes == 0; });
  }
};

TEST_F(Capture, AllocatesFillsAndCopiesForEveryReplay) {
  void* const foreign = create_foreign_stream();
  for (const Stream& stream : {Stream(gpu), Stream::per_thread(), Stream::wrap(foreign)}) {
    const Storage input(mib, DType::float32, pinned);
    const Storage output(mib, DType::int16, pinned);
    const Graph graph(stream, [&] {
      const Storage staged = input.to(gpu, DType::float16, stream).clone(stream);
      staged.set(1, 100, stream);
      copy(staged.view(0, mib - 1), staged.view(1, mib - 1), stream);
      copy(output, staged.to(pinned, DType::int32, stream), stream);
    });
    for (const int value : {3, 4}) {
      scribble(default_pool(gpu), stream);
      input.fill(value);
      graph.launch(stream);
      EXPECT_EQ(cast<int>(output.get(0)), 100);
      EXPECT_TRUE(holds_only(output.view(1, mib - 1), value));
    }
  }
  Stream::forget(foreign);
  destroy_foreign_stream(foreign);
}

TEST_F(Capture, WhatItTouchesStaysUntilTheGraphAndItsLaunchesAreGone) {
  for (const Device device : {gpu, pinned}) {
    const auto pool = Pool::create(device);
    const Stream stream(gpu);
    const Stream elsewhere(gpu);
    const Storage output(mib, DType::int32, gpu);
    std::optional<Storage> input(std::in_place, mib, DType::int32, pool);
    input->fill(5);
    std::optional<Graph> graph(std::in_place, stream, [&] { copy(output, *input, stream); });
    EXPECT_THAT([&] { input->resize(1); }, fails_with<StateError>("CUDA graph"));
    input.reset();
    scribble(pool, stream);
    Gate gate(elsewhere);
    graph->launch(elsewhere);
    graph.reset();
    EXPECT_EQ(pool->usage().live_bytes, 4 * mib);
    gate.open();
    elsewhere.synchronize();
    EXPECT_TRUE(holds_only(output, 5));
    EXPECT_TRUE(becomes_empty(pool));
  }
}

TEST_F(Capture, ThePoolKeepsRawBlocksForTheGraphToo) {
  const auto pool = Pool::create(gpu);
  const Stream stream(gpu);
  void* const earlier = pool->allocate(4 * mib, stream);
  foreign_fill(earlier, 4 * mib, 1, stream);
  void* later = nullptr;
  std::optional<Graph> graph(std::in_place, stream, [&] {
    check_on_gpu(earlier, 4 * mib, 1, stream);
    pool->deallocate(earlier, 4 * mib, stream);
    later = pool->allocate(4 * mib, stream);
    foreign_fill(later, 4 * mib, 2, stream);
  });
  pool->deallocate(later, 4 * mib, stream);
  scribble(pool, stream);
  EXPECT_EQ(pool->usage().live_bytes, 8 * mib);
  graph->launch(stream);
  EXPECT_EQ(failed_checks(), 0);
  graph.reset();
  EXPECT_TRUE(becomes_empty(pool));
}

TEST_F(Capture, ReusesWhatItHasFreed) {
  const auto pool = Pool::create(gpu);
  const Stream stream(gpu);
  const Storage input(mib, DType::int32, gpu);
  std::optional<Storage> output;
  std::optional<Graph> graph(std::in_place, stream, [&] {
    output.emplace(input);
    for (int step = 0; step < 20; ++step) {
      const Storage next(mib, DType::int32, pool, stream);
      copy(next, *output, stream);
      output.emplace(next);
    }
  });
  EXPECT_EQ(pool->usage().live_bytes, 8 * mib);
  for (const int value : {3, 4}) {
    scribble(pool, stream);
    input.fill(value);
    graph->launch(stream);
    EXPECT_TRUE(holds_only(*output, value));
  }
  graph.reset();
  EXPECT_TRUE(eventually([&] { return pool->usage().live_bytes == 4 * mib; }));
  output.reset();
  EXPECT_TRUE(becomes_empty(pool));
}

TEST_F(Capture, ReusesNothingOnAnotherStreamOrInAnotherGraph) {
  const auto pool = Pool::create(gpu);
  const Stream first(gpu);
  const Stream second(gpu);
  std::set<const void*> addresses;
  const auto use_one = [&](const Stream& stream) {
    const Storage storage(mib, DType::uint8, pool, stream);
    storage.fill(1, stream);
    EXPECT_TRUE(addresses.insert(storage.data()).second);
  };
  const Graph one(first, [&] {
    second.wait(first.record());
    use_one(first);
    use_one(second);
    first.wait(second.record());
  });
  const Graph another(first, [&] { use_one(first); });
}

TEST_F(Capture, KeepsABlockForALaterGraphThatReadsIt) {
  const auto pool = Pool::create(gpu);
  const Stream stream(gpu);
  const Storage output(mib, DType::int32, gpu);
  std::optional<Storage> made;
  std::optional<Graph> maker(std::in_place, stream, [&] {
    made.emplace(mib, DType::int32, pool, stream).fill(5, stream);
  });
  maker->launch(stream);
  const Graph reader(stream, [&] { copy(output, *made, stream); });
  made.reset();
  maker.reset();
  scribble(pool, stream);
  reader.launch(stream);
  EXPECT_TRUE(holds_only(output, 5));
}

TEST_F(Capture, GraphsCanShareAPool) {
  const auto pool = Pool::create(gpu);
  auto shared = pool->for_graphs();
  const Stream stream(gpu);
  const Storage output(4 * mib, DType::uint8, gpu);
  std::vector<Graph> graphs;
  for (int value = 0; value < 5; ++value) {
    graphs.emplace_back(stream, [&] {
      const Storage temporary(4 * mib, DType::uint8, shared, stream);
      temporary.fill(value, stream);
      copy(output, temporary, stream);
    });
  }
  shared.reset();
  graphs.erase(graphs.begin());
  scribble(pool, stream);
  EXPECT_EQ(pool->usage().live_bytes, 4 * mib);
  graphs[2].launch(stream);
  EXPECT_TRUE(holds_only(output, 3));
  graphs.clear();
  EXPECT_TRUE(becomes_empty(pool));
  EXPECT_THROW(default_pool(cpu)->for_graphs(), ValueError);
}

TEST_F(Capture, AGraphGetsNoMemoryWithEarlierWorkOnIt) {
  const auto pool = Pool::create(gpu);
  const Stream stream(gpu);
  const Gate gate(stream);
  const void* const busy = Storage(8 * mib, DType::uint8, pool, stream).data();
  const Graph graph(stream, [&] {
    const Storage storage(8 * mib, DType::uint8, pool, stream);
    storage.fill(1, stream);
    EXPECT_NE(storage.data(), busy);
  });
}

TEST_F(Capture, ASecondStreamCanJoin) {
  const Stream first(gpu);
  const Stream second(gpu);
  const Storage output(mib, DType::int32, gpu);
  const Graph graph(first, [&] {
    second.wait(first.record());
    const Storage temporary(mib, DType::float32, gpu, second);
    temporary.fill(6, second);
    first.wait(second.record());
    copy(output, temporary, first);
  });
  scribble(default_pool(gpu), second);
  graph.launch(first);
  EXPECT_TRUE(holds_only(output, 6));
}

TEST_F(Capture, OtherWorkGoesOnBesideItAndLeavesItsStreamAlone) {
  const auto pool = Pool::create(gpu, {.limit = 32 * mib});
  const Stream stream(gpu);
  const Storage output(1, DType::int32, gpu);
  Storage(20 * mib, DType::uint8, pool, stream).fill(1, stream);
  std::optional<Storage> remembers(std::in_place, mib, DType::uint8, gpu);
  remembers->fill(1, stream);
  const Graph graph(stream, [&] {
    output.fill(7, stream);
    std::jthread([&] {
      remembers.reset();
      EXPECT_THAT([&] { Storage(20 * mib, DType::uint8, pool); },
                  fails_with<OutOfMemoryError>("trim before a capture"));
      pool->trim();
      const Storage host(5 * mib, DType::uint8);
      host.fill(2);
      EXPECT_TRUE(holds_only(host.to(pinned).to(gpu), 2));
    });
  });
  graph.launch(stream);
  EXPECT_TRUE(holds_only(output, 7));
  EXPECT_NO_THROW(Storage(20 * mib, DType::uint8, pool));
}

TEST_F(Capture, WhatCantBeCapturedIsRefusedByName) {
  const TemporaryFolder folder;
  const auto path = folder.write("model", safetensors_of({{"w", "U8", {1}, Bytes(1)}}));
  const Storage device(8, DType::uint8, gpu);
  const Storage host(8, DType::uint8);
  const Stream stream(gpu);
  const Event earlier = stream.record();
  const Graph graph(stream, [&] {
    device.fill(1, stream);
    for (const auto& [call, name] : std::vector<std::pair<std::function<void()>, std::string>>{
             {[&] { copy(device, host, stream); }, "pageable memory"},
             {[&] { copy(host, device, stream); }, "pageable memory"},
             {[&] { host.fill(1, stream); }, "pageable memory"},
             {[&] { device.get(0, stream); }, "reading an element"},
             {[&] { device.get(0); }, "without a stream"},
             {[&] { device.resize(9, stream); }, "a resize"},
             {[&] { load(path, {.device = gpu, .stream = stream}); }, "a load from a file"},
             {[&] { stream.synchronize(); }, "a wait for a stream"},
             {[&] { stream.idle(); }, "idle"},
             {[&] { stream.wait(earlier); }, "from outside"},
             {[&] { stream.record().synchronize(); }, "recorded during"},
             {[&] { cuda_malloc_async_allocator()->allocate(1, stream); },
              "cuda_malloc_async_allocator"}}) {
      EXPECT_THAT(call, fails_with<StateError>(name));
    }
  });
  graph.launch(stream);
  EXPECT_TRUE(holds_only(device, 1));
}

TEST_F(Capture, OnAThreadsDefaultStreamKeepsCallsOffTheLegacyOne) {
  const Stream stream = Stream::per_thread();
  const Storage output(8, DType::uint8, gpu);
  std::optional<Storage> other(std::in_place, 8, DType::uint8, gpu);
  const Graph graph(stream, [&] {
    const Storage made(8, DType::uint8, gpu);
    made.fill(3, stream);
    copy(output, made, stream);
    EXPECT_THAT([&] { other->fill(1); }, fails_with<StateError>("CUDA graph"));
    EXPECT_THAT([&] { other->fill(1, Stream::legacy()); }, fails_with<StateError>("legacy"));
    other.reset();
  });
  graph.launch(stream);
  EXPECT_TRUE(holds_only(output, 3));
}

}  // namespace
}  // namespace tonnage::test
