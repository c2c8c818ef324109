#include <random>

#include "contract/gpu.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;

/// Copies that are gathered, run as one, and then each checked.
class Gathered {
 public:
  void add(const Cases& cases, Place dst, Place src) {
    const Fenced input(cases.size(), cases.from, src.device, src.offset);
    copy(input.inside(), Span(cases.input.data(), cases.size(), cases.from));
    outputs_.emplace_back(cases, Fenced(cases.size(), cases.to, dst.device, dst.offset));
    copies_.push_back({outputs_.back().second.inside(), input.inside()});
  }

  void run_and_check(const Stream& stream) {
    copy_many(copies_, stream);
    copies_.clear();  // The sources go while the work is queued.
    for (const auto& [cases, output] : outputs_) {
      ASSERT_TRUE(cases.match(bytes_of(output.inside()))) << output.inside().device();
      ASSERT_TRUE(output.intact());
    }
  }

 private:
  std::vector<Copy> copies_;
  std::vector<std::pair<Cases, Fenced>> outputs_;
};

using EveryPairInABatch = GpuTest;

TEST_F(EveryPairInABatch, GoesUpAndDown) {
  for (const auto& [dst, src] : {std::pair{gpu, pinned}, {gpu, cpu}, {cpu, gpu}}) {
    Gathered batch;
    for_every_pair([&, dst = dst, src = src](const Cases& cases) {
      batch.add(cases, {dst, cases.size() % 5}, {src, cases.size() % 3});
    });
    batch.run_and_check({});
  }
}

using Batch = GpuTest;

TEST_F(Batch, MixesDevicesDtypesAndSizes) {
  std::mt19937_64 random(4);
  const std::array devices{cpu, pinned, gpu};
  const std::array kinds{all_cases(DType::uint8, DType::uint8),
                         all_cases(DType::bfloat16, DType::float32),
                         all_cases(DType::float64, DType::int16)};
  for (const Stream& stream : {Stream(), Stream(gpu)}) {
    Gathered batch;
    for (int index = 0; index < 400; ++index) {
      const std::size_t size = index % 40 == 0 ? mib + 1 : random() % (1U << random() % 16);
      batch.add(kinds.at(random() % 3).resized(size), {devices.at(random() % 3), random() % 9},
                {devices.at(random() % 3), random() % 9});
    }
    batch.run_and_check(stream);
  }
}

TEST_F(Batch, TakesListsOfStoragesArraysAndSpans) {
  std::array values{1.5, 2.5};
  const std::vector<Array> arrays{{{2}, DType::float32, gpu}, {{1, 2}, DType::int8, gpu}};
  copy_many(arrays, std::vector(2, Span(values.data(), 2)));
  EXPECT_THAT(values_of<double>(arrays[0]), ElementsAre(1.5, 2.5));
  EXPECT_THAT(values_of<double>(arrays[1]), ElementsAre(1, 2));
  EXPECT_THAT([&] { copy_many(arrays, std::vector<Storage>(1)); },
              fails_with<ValueError>("2 destinations, but 1 sources"));
  copy_many({});
}

TEST_F(Batch, CrossesTheLinkOfACongestedGpu) {
  const Congested congested;
  for (const auto& [dst, src] : {std::pair(gpu, cpu), std::pair(cpu, gpu)}) {
    Gathered batch;
    for (const DType to : {DType::float32, DType::bfloat16, DType::float64}) {
      const Cases cases = all_cases(to, DType::float32);
      for (const std::size_t size : {mib + 1, std::size_t{3}, mib / 3, mib / 5}) {
        batch.add(cases.resized(size), {dst, 1}, {src, 3});
      }
    }
    batch.run_and_check({});
  }
}

TEST_F(Batch, InterleavedColumnsAreNoOverlap) {
  const TypedStorage<int> table(6, gpu);
  const auto column = [&](std::size_t index) {
    return table.span().subspan(index, 1).pitched(3, 8);
  };
  copy_many({{column(0), TypedStorage<int>{1, 2, 3}},
             {column(1), TypedStorage<float>({4, 5, 6}, pinned)}});
  EXPECT_THAT(values_of<int>(table), ElementsAre(1, 4, 2, 5, 3, 6));
}

TEST_F(Batch, ARefusalNamesTheCopyAndWritesNothing) {
  const TypedStorage<int> target({0, 0, 0, 0}, gpu);
  const TypedStorage<int> ones{1, 1};
  const Copy good{target.view(0, 2), ones};
  for (const auto& [bad, cause] : std::vector<std::pair<Copy, std::string>>{
           {{target.view(1, 2), ones}, "destination of copy 0 overlaps the destination of copy 1"},
           {{ones.clone(), target.view(1, 2)},
            "destination of copy 0 overlaps the source of copy 1"},
           {{target.view(3, 1), ones}, "copy 1: can't copy 2 elements into 1"},
           {{Span(static_cast<const int*>(target.data()) + 2, 2, gpu), ones}, "read-only"}}) {
    const std::array copies{good, bad};
    EXPECT_THAT([&] { copy_many(copies); }, fails_with<ValueError>(cause));
  }
  EXPECT_THAT(values_of<int>(target), ElementsAre(0, 0, 0, 0));
}

TEST_F(Batch, OnPinnedMemoryDoesntBlockAndCanBeCaptured) {
  const Stream stream(gpu);
  const TypedStorage<float> input({1, 2}, pinned);
  const TypedStorage<int> output(2, gpu, stream);
  const auto swap = [&] {
    copy_many({{output.view(0, 1), input.view(1, 1)}, {output.view(1, 1), input.view(0, 1)}},
              stream);
  };
  {
    const Gate gate(stream);
    swap();
  }
  EXPECT_THAT(values_of<int>(output), ElementsAre(2, 1));
  const Graph graph(stream, swap);
  input.set(0, 7);
  graph.launch(stream);
  EXPECT_THAT(values_of<int>(output), ElementsAre(2, 7));
}

}  // namespace
}  // namespace tonnage::test
