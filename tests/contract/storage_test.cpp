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

using LoadOnTheGpu = GpuTest;

TEST_F(LoadOnTheGpu, ConvertsLargeAndSmallTensorsFromUnalignedData) {
  const Cases narrowed = all_cases(DType::bfloat16, DType::float32);
  const Cases widened = all_cases(DType::float64, DType::float32);
  const std::vector<std::size_t> sizes{1, 5 * mib + 1, 0, 63, 64, 65, 300'001, 3, mib, 1000};
  std::vector<Tensor> tensors{{"mask", "BOOL", {3}, random_bytes(3)}};
  for (const std::size_t size : sizes) {
    tensors.push_back({std::to_string(size), "F32", {size}, narrowed.resized(size).input});
    tensors.push_back({"wide" + std::to_string(size), "F32", {size}, widened.resized(size).input});
  }
  const TemporaryFolder folder;
  const Checkpoint checkpoint(folder.write("model", safetensors_of(tensors, 2)));
  for (const Device device : {gpu, pinned}) {
    const auto narrow = checkpoint.load({.device = device, .dtype = DType::bfloat16});
    const auto wide =
        checkpoint.load({.device = device, .dtype = DType::float64, .stream = Stream(gpu)});
    EXPECT_EQ(narrow.at("mask").device(), device);
    EXPECT_EQ(bytes_of(narrow.at("mask").storage()), tensors[0].data);
    for (const std::size_t size : sizes) {
      EXPECT_TRUE(
          narrowed.resized(size).match(bytes_of(narrow.at(std::to_string(size)).storage())));
      EXPECT_TRUE(
          widened.resized(size).match(bytes_of(wide.at("wide" + std::to_string(size)).storage())));
    }
  }
}

TEST_F(LoadOnTheGpu, AFileThatShrinksIsAnErrorAndTheNextLoadWorks) {
  const TemporaryFolder folder;
  const Bytes data = random_bytes(24 * mib);
  const std::string contents = safetensors_of({{"weight", "U8", {data.size()}, data}});
  const auto path = folder.write("model", contents);
  const Checkpoint checkpoint(path);
  std::filesystem::resize_file(path, 13 * mib);
  EXPECT_THAT([&] { checkpoint.load({.device = gpu}); }, fails_with<FormatError>("shrank"));
  folder.write("model", contents);
  EXPECT_TRUE(bytes_of(checkpoint.load({.device = gpu}).at("weight").storage()) == data);
}

}  // namespace
}  // namespace tonnage::test
