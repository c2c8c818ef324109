#include <cstring>
#include <numeric>
#include <thread>

#include "contract/gpu.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

class SaveToASink : public GpuTest {
 protected:
  std::string received;
  std::size_t largest_write = 0;
  const std::thread::id caller = std::this_thread::get_id();
  const Sink sink{"upload", [this](std::span<const std::byte> bytes) {
                    EXPECT_EQ(std::this_thread::get_id(), caller);
                    largest_write = std::max(largest_write, bytes.size());
                    received.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
                  }};
};

TEST_F(SaveToASink, PermutesAndConvertsFromAnyDeviceInOrderOnTheCallingThread) {
  // The windows of the file end within a row, on both of the outer axes.
  constexpr std::size_t rows = 3;
  constexpr std::size_t columns = 311;
  constexpr std::size_t depth = 401;
  std::vector<float> numbers(rows * columns * depth);
  std::iota(numbers.begin(), numbers.end(), 0.0F);
  std::map<std::string, View> views;
  for (const Device device : {cpu, gpu}) {
    const Storage storage(numbers.size(), DType::float32, device);
    copy(storage, Span(numbers.data(), numbers.size()));
    views.emplace(device == cpu ? "cpu" : "gpu",
                  View(Array(storage, {depth, columns, rows})).permute({2, 1, 0}));
  }
  save(sink, views, {.dtype = DType::float64});

  std::vector<double> expected;
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    expected.push_back(
        numbers[(at % depth * columns + at / depth % columns) * rows + at / depth / columns]);
  }
  const std::string data(reinterpret_cast<const char*>(expected.data()), 8 * expected.size());
  EXPECT_TRUE(received.ends_with(data + data));
  EXPECT_LE(largest_write, 2 * mib);
  const TemporaryFolder folder;
  EXPECT_EQ(Checkpoint(folder.write("received", received)).tensor("gpu").shape,
            (Shape{rows, columns, depth}));
}

TEST_F(SaveToASink, ALateErrorLeavesLessThanAWholeFile) {
  const std::map<std::string, Array> arrays{{"a", Array(TypedStorage<float>({1, 1e9F}), {2})}};
  const TemporaryFolder folder;
  EXPECT_THAT([&] { save(sink, arrays, {.dtype = DType::float16}); },
              fails_with<ValueError>("upload"));
  EXPECT_THROW(load(folder.write("overflowed", std::exchange(received, {}))), FormatError);
  const Progress cancel_last = [](std::size_t done, std::size_t total) { return done < total; };
  EXPECT_THROW(save(sink, arrays, {.progress = cancel_last}), CancelledError);
  EXPECT_THROW(load(folder.write("cancelled", received)), FormatError);
}

TEST_F(SaveToASink, RefusesWhatNeedsAFolderBeforeItWrites) {
  EXPECT_THAT([&] { save(sink, {}, {.shard_bytes = 1}); },
              fails_with<ValueError>("upload: shard_bytes needs a folder"));
  EXPECT_THAT([&] { save(sink, {}, {.variant = "fp16"}); },
              fails_with<ValueError>("upload: variant needs a folder"));
  EXPECT_THAT([&] { save(Sink(), {}); }, fails_with<ValueError>("no function"));
  EXPECT_EQ(received, "");
}

}  // namespace
}  // namespace tonnage::test
