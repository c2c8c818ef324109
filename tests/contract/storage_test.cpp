#include "contract/gpu.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;
using StorageOnTheGpu = GpuTest;

TEST_F(StorageOnTheGpu, HasAnIndexAndIsAligned) {
  for (const std::size_t size : {1, 100, 5000, 3'000'000}) {
    const Storage storage(size, DType::uint8, Device::cuda());
    EXPECT_EQ(storage.device(), gpu);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(storage.data()) % 256, 0);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(storage.to(pinned).data()) % 64, 0);
  }
}

TEST_F(StorageOnTheGpu, GetsSetsViewsClonesAndResizes) {
  for (const Device device : {gpu, pinned}) {
    const TypedStorage<std::int64_t> storage({1, 2, INT64_MAX}, device);
    storage.set(1, -7);
    EXPECT_EQ(storage.get(2), INT64_MAX);
    const Storage clone = storage.clone();
    storage.view(0, 1).fill(9);
    storage.resize(mib);
    EXPECT_THAT(values_of<std::int64_t>(storage.view(0, 3)), ElementsAre(9, -7, INT64_MAX));
    storage.resize(2);
    EXPECT_THAT(values_of<double>(storage), ElementsAre(9, -7));
    EXPECT_THAT(values_of<std::int64_t>(clone), ElementsAre(1, -7, INT64_MAX));
    EXPECT_THROW(storage.get(2), IndexError);
  }
}

TEST_F(StorageOnTheGpu, SizeZeroIsOrdinary) {
  const Storage empty(DType::float32, gpu);
  empty.fill(1, Stream(gpu));
  EXPECT_EQ(empty.to(pinned, DType::int8).to(cpu).to(gpu).clone().size(), 0);
  empty.resize(3);
  empty.fill(2);
  EXPECT_THAT(values_of<float>(empty), ElementsAre(2, 2, 2));
}

TEST_F(StorageOnTheGpu, ASizeMismatchWritesNothing) {
  const TypedStorage<float> target({1, 2}, gpu);
  EXPECT_THAT(
      [&] {
        copy(target, TypedStorage<float>{3, 4, 5});
      },
      fails_with<ValueError>("3 elements into 2"));
  EXPECT_THAT(values_of<float>(target), ElementsAre(1, 2));
}

TEST_F(StorageOnTheGpu, AFullDeviceIsAnErrorThatChangesNothing) {
  const TypedStorage<std::uint8_t> storage({1, 2}, gpu);
  EXPECT_THAT([&] { storage.resize(std::size_t{1} << 41); },
              fails_with<OutOfMemoryError>("cuda:0: can't allocate 2.0 TiB"));
  EXPECT_THAT(values_of<int>(storage.clone()), ElementsAre(1, 2));
}

TEST_F(StorageOnTheGpu, AGpuThatIsNotThereIsNamed) {
  EXPECT_THAT([] { Storage(1, DType::uint8, Device::cuda(99)); },
              fails_with<DeviceError>("cuda:99: no such GPU"));
}

TEST_F(StorageOnTheGpu, APointerTellsItsDevice) {
  for (const Device device : {cpu, pinned, gpu}) {
    EXPECT_EQ(device_of(Storage(100, DType::uint8, device).view(50, 1).data()), device);
  }
  EXPECT_EQ(device_of(nullptr), cpu);
}

TEST_F(StorageOnTheGpu, AdoptedMemoryIsHeldUntilItsWorkEnds) {
  for (const Device device : {pinned, gpu}) {
    const Stream stream(gpu);
    const TypedStorage<int> owner({1, 2}, device);
    const TypedStorage<float> output(2, gpu);
    bool deleted = false;
    Gate gate(stream);
    copy(output, Storage::adopt(owner.span(), [&](void*) { deleted = true; }), stream);
    default_pool(gpu)->usage();
    EXPECT_FALSE(deleted);
    gate.open();
    default_pool(gpu)->trim();
    EXPECT_TRUE(deleted);
    EXPECT_THAT(values_of<int>(output), ElementsAre(1, 2));
    EXPECT_THAT([&] { Storage::adopt(owner.span(), default_pool(cpu)); },
                fails_with<ValueError>("its allocator is for cpu"));
  }
}

TEST_F(StorageOnTheGpu, MappingAFileLoadsItFromAnyOffset) {
  const TemporaryFolder folder;
  const Bytes data = random_bytes(5 * mib);
  const auto path = folder.write(
      "data", "abc" + std::string(reinterpret_cast<const char*>(data.data()), 5 * mib));
  for (const Device device : {pinned, gpu}) {
    const Storage storage = Storage::map_file(path, DType::int64, {.offset = 3, .device = device});
    EXPECT_EQ(storage.device(), device);
    EXPECT_TRUE(bytes_of(storage) == data);
    EXPECT_THAT([&] { Storage::map_file(path, DType::uint8, {.shared = true, .device = device}); },
                fails_with<ValueError>("a shared mapping must be on cpu"));
  }
}

}  // namespace
}  // namespace tonnage::test
