#include <numeric>

#include "contract/gpu.hpp"

namespace tonnage {
namespace {

struct Point {
  float x;
  char tag;
};

}  // namespace

template class Allocation<int>;
template class Allocation<Point>;

namespace test {
namespace {

using testing::ElementsAre;
using Allocations = GpuTest;

Allocation<int> counting(std::size_t size, std::shared_ptr<Allocator> allocator = nullptr) {
  std::vector<int> values(size);
  std::iota(values.begin(), values.end(), 1);
  Allocation<int> made(size, std::move(allocator));
  made.copy_from_host(values.data());
  return made;
}

std::vector<int> values_in(const Allocation<int>& allocation) {
  std::vector<int> values(allocation.size());
  allocation.copy_to_host(values.data());
  return values;
}

TEST(EmptyAllocation, NeedsNoGpu) {
  Allocation<int> empty;
  empty = Allocation<int>(0);
  EXPECT_EQ(Allocation<int>(empty).get(), nullptr);
  EXPECT_EQ(empty.span().size(), 0);
}

TEST_F(Allocations, AssigningFourToTwoGivesAnIndependentCopy) {
  const Allocation<int> four = counting(4);
  Allocation<int> other = counting(2);
  other = four;
  const Allocation<int> third = other;  // NOLINT(*-unnecessary-copy-initialization)
  fill(four.span(), 9);
  EXPECT_EQ(other.capacity, 4);
  EXPECT_THAT(values_in(other), ElementsAre(1, 2, 3, 4));

  const int* const place = other.get();
  other = four;
  other = *&other;
  EXPECT_EQ(other.get(), place);
  EXPECT_THAT(values_in(other), ElementsAre(9, 9, 9, 9));
  EXPECT_THAT(values_in(third), ElementsAre(1, 2, 3, 4));
}

TEST_F(Allocations, PointersPassToAndFromCudaMalloc) {
  Allocation<int> first = counting(3);
  int* const data = first.release();
  EXPECT_EQ(first.capacity, 0);
  EXPECT_EQ(first.smart_ptr, nullptr);
  Allocation<int> second(data, 3);
  EXPECT_EQ(second.operator->(), data);
  EXPECT_THAT(values_in(second), ElementsAre(1, 2, 3));
  second.reset(static_cast<int*>(cuda_malloc_allocator()->allocate(8, {})), 2);
  EXPECT_EQ(device_of(data), cpu) << "it was not freed";

  int* const last = second.release();
  EXPECT_EQ(device_of(last), gpu);
  second.get_deleter()(last);
  EXPECT_EQ(device_of(last), cpu) << "it was not freed";
}

TEST_F(Allocations, MovesAndResetsGiveEveryByteBackToTheAllocator) {
  const auto counted = StatisticsAllocator::create(default_allocator(gpu));
  Allocation<int> first = counting(4, counted);
  Allocation<int> copied = first;
  copied.reset(10);
  EXPECT_EQ(counted->statistics().live_bytes, 56);
  const int* const place = first.get();
  copied = Allocation<int>(std::move(first));
  EXPECT_EQ(first.capacity, 0);  // NOLINT(*-use-after-move)
  EXPECT_EQ(copied.get(), place);
  EXPECT_EQ(counted->statistics().live_bytes, copied.bytes());
  copied.reset();
  EXPECT_EQ(counted->statistics().live_bytes, 0);
}

TEST_F(Allocations, HoldStructsAsBytesAndNumbersAsTheirDtype) {
  const Stream stream(gpu);
  std::array<Point, 2> points{{{1, 'a'}, {2, 'b'}}};
  const Allocation<Point> first(2, default_allocator(gpu), stream);
  const Allocation<Point> second(2);
  slow_work(stream);
  first.copy_from_host(points.data(), stream);
  first.copy_to_device(second.get(), stream);
  second.copy_from_device(first.get() + 1, 1, stream);
  second.copy_to_host(points.data(), 1, stream);
  EXPECT_EQ(points[0].tag, 'b');
  EXPECT_EQ(first.span().size(), sizeof(points));
  EXPECT_THAT(values_of<double>(Storage(counting(2).span(), DType::float64)), ElementsAre(1, 2));
}

TEST_F(Allocations, CallsWithoutAStreamFollowTheOneItWasMadeOn) {
  const Stream stream(gpu);
  const Allocation<int> first(2, default_allocator(gpu), stream);
  slow_work(stream);
  fill(first.span(), 1, stream);
  EXPECT_THAT(values_in(Allocation<int>(first)), ElementsAre(1, 1));
  slow_work(stream);
  fill(first.span(), 2, stream);
  first.copy_from_host(std::array{7, 8}.data());
  stream.synchronize();
  EXPECT_THAT(values_in(first), ElementsAre(7, 8));
}

TEST_F(Allocations, AnErrorChangesNothing) {
  Allocation<int> two = counting(2);
  const std::array<int, 3> three{};
  EXPECT_THAT([&] { two.copy_from_host(three.data(), 3); }, fails_with<IndexError>("has 2"));
  EXPECT_THAT([&] { two.copy_from_host(nullptr); }, fails_with<ValueError>("null"));
  EXPECT_THAT([&] { two.reset(nullptr, 1); }, fails_with<ValueError>("null"));
  EXPECT_THAT([&] { two.reset(-1); }, fails_with<ValueError>("overflows"));
  EXPECT_THROW(two.reset(std::size_t{1} << 50), OutOfMemoryError);
  EXPECT_THAT([&] { Allocation<int>(1, default_allocator(cpu)); }, fails_with<ValueError>("cpu"));
  EXPECT_THAT(values_in(two), ElementsAre(1, 2));
}

}  // namespace
}  // namespace test
}  // namespace tonnage
