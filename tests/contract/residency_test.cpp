#include <array>
#include <fstream>
#include <random>
#include <set>
#include <tonnage/interop/residency_access.hpp>

#include "contract/gpu.hpp"
#include "support/child.hpp"
#include "support/layers.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

using detail::ResidencyAccess;

constexpr std::size_t layer_count = 8;
constexpr std::size_t layer_bytes = 64 << 10;

/// Where the weights run, and whether a checkpoint's are pinned or stay in their file.
struct Setting {
  const char* name;
  Device device;
  double pin_share;

  friend std::ostream& operator<<(std::ostream& out, const Setting& setting) {
    return out << setting.name;
  }
};

class Lending : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    if (device.is_cuda() && cuda_device_count() == 0) {
      GTEST_SKIP() << "there is no GPU";
    }
    stream = new_stream();
  }
  void TearDown() override { EXPECT_TRUE(!stream || failed_checks() == 0); }

  Stream new_stream() const { return device.is_cuda() ? Stream(device) : Stream(); }
  ResidencyOptions within(std::optional<std::size_t> budget) const {
    return {device, budget, GetParam().pin_share};
  }

  /// On a GPU the check is only queued, and sometimes behind slow work.
  static void check(const Array& array, std::size_t weight, const Stream& on) {
    if (on) {
      if (weight % 4 == 0) {
        slow_work(on);
      }
      check_on_gpu(array.data(), array.nbytes(), static_cast<std::uint8_t>(weight + 1), on);
    } else {
      EXPECT_TRUE(holds_only(array, weight + 1)) << weight;
    }
  }
  static void use(Residency& residency, std::size_t weight, const Stream& on) {
    with_weight(residency, weight, on, [&](const Array& array) { check(array, weight, on); });
  }
  void pass(Residency& residency, std::size_t first = 0) const {
    for (std::size_t weight = first; weight < layer_count; ++weight) {
      use(residency, weight, stream);
    }
  }

  const Device device = GetParam().device;
  const TemporaryFolder folder;
  const Checkpoint layers = write_layers(folder, layer_count, layer_bytes);
  Stream stream;
};

INSTANTIATE_TEST_SUITE_P(Residency, Lending,
                         testing::Values(Setting{"Host", Device::cpu(), 0.5},
                                         Setting{"Pinned", Device::cuda(0), 0.5},
                                         Setting{"FromFiles", Device::cuda(0), 0}),
                         testing::PrintToStringParamName());

TEST_P(Lending, EveryKindOfHomeGivesItsNumbers) {
  constexpr DType half = DType::float16;
  const auto [path, values] = write_gguf_model(folder, 24, 64);
  const Checkpoint quantised(path, {.dequantize = true});
  const Array numbers(Storage(Span(values.at("w").data(), 24 * 64), DType::float32), {24, 64});
  const Checkpoint plain(save(folder.path() / "plain.safetensors", {{"w", numbers}}).back());
  const Layout by_columns{{24, 1}, {64, 24}};
  std::vector<Weight> weights{{"w", plain},
                              {"w", plain, half},
                              {"w", quantised},
                              {"w", quantised, DType::float64},
                              {"w", quantised, half, false}};
  for (const Device home : {Device::cpu(), stream ? Device::pinned() : device, device}) {
    const View turned(Storage(24 * 64, DType::float32, home), by_columns);
    copy(turned, numbers);
    const Packed packed = std::get<Packed>(quantised.load_packed({.device = home}).at("w"));
    weights.insert(weights.end(), {{"plain", View(numbers.to(home))},
                                   {"turned", turned, half},
                                   {"packed", packed},
                                   {"packed", packed, half}});
  }
  const TypedStorage<int> rows({23, 1});
  for (const ResidencyOptions& options : {within({}), within(32 << 10)}) {
    Residency residency(weights, options);
    for (std::size_t turn = 0; turn < 2 * weights.size(); ++turn) {
      const std::size_t weight = turn % weights.size();
      SCOPED_TRACE(turn);
      const Array expected = numbers.to(weights[weight].dtype.value_or(DType::float32));
      const Stream on = turn < weights.size() ? stream : Stream();
      with_weight(residency, weight, on, [&](const Array& array) {
        EXPECT_TRUE(array.shape() == numbers.shape() && array.device() == device);
        EXPECT_TRUE(bytes_of(array.clone(on)) == bytes_of(expected));
      });
      const Storage some(2 * 64, expected.dtype(), device, on);
      const Storage expected_rows(2 * 64, expected.dtype());
      residency.read(weight, some, rows, on);
      gather(expected_rows, expected, rows);
      EXPECT_TRUE(bytes_of(some) == bytes_of(expected_rows));
    }
    EXPECT_LE(residency.usage().peak_bytes, options.budget.value_or(SIZE_MAX));
  }
}

TEST_P(Lending, AnyOrderStaysWithinTheBudget) {
  std::mt19937 random(1);
  for (const std::size_t budget : {layer_bytes, 5 * layer_bytes}) {
    Residency residency(layers, within(budget));
    const std::array streams{stream, new_stream(), Stream()};
    for (int turn = 0; turn < 30; ++turn) {
      use(residency, random() % layer_count, streams.at(random() % 3));
    }
    const ResidencyUsage usage = residency.usage();
    EXPECT_EQ(usage.peak_bytes, budget);
    EXPECT_EQ(usage.pinned_bytes,
              stream && GetParam().pin_share != 0 ? layer_count * layer_bytes : 0);
  }
}

TEST_P(Lending, ASteadyPassFetchesOnlyWhatIsNotResident) {
  Residency residency(layers, within(5 * layer_bytes));
  pass(residency);
  pass(residency);
  const ResidencyUsage before = residency.usage();
  pass(residency);
  EXPECT_EQ(before.resident_bytes, 2 * layer_bytes);
  EXPECT_LE(residency.usage().fetched_bytes - before.fetched_bytes, 6 * layer_bytes);
}

TEST_P(Lending, ThreadsShareTheWeightsOnTheirOwnStreams) {
  Residency residency(layers, within(4 * layer_bytes));
  std::vector<std::jthread> threads;
  for (std::size_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread, own = new_stream()] {
      for (std::size_t turn = 0; turn < 2 * layer_count; ++turn) {
        use(residency, turn * (1 + thread / 2 * 2) % layer_count, own);
      }
    });
  }
  threads.clear();
  EXPECT_LE(residency.usage().peak_bytes, 4 * layer_bytes);
}

TEST_P(Lending, AnArrayOutlivesItsReleaseAndTheResidency) {
  for (const ResidencyOptions& options : {within({}), within(2 * layer_bytes)}) {
    std::optional<Residency> residency(std::in_place, layers, options);
    const Array kept = residency->acquire(0, stream);
    residency->release(0, stream);
    pass(*residency, 1);
    check(kept, 0, stream);
    EXPECT_LE(residency->usage().peak_bytes, options.budget.value_or(SIZE_MAX));
    residency.reset();
    check(kept, 0, stream);
  }
}

TEST_P(Lending, ABudgetThatIsTooSmallNamesTheLeastThatWorks) {
  const Checkpoint quantised(write_gguf_model(folder, 16, 64).path, {.dequantize = true});
  const std::vector<Weight> weights{{"w", quantised}, {"101", layers}};
  constexpr std::size_t least = layer_bytes + 16 * 64 * sizeof(float);
  EXPECT_THAT([&] { Residency(weights, within(least - 1)); },
              fails_with<ValueError>("the least budget that works is " + std::to_string(least)));
  Residency residency(weights, within(least));
  for (int turn = 0; turn < 2; ++turn) {
    with_weight(residency, 0, stream, [](const Array& /*array*/) {});
    use(residency, 1, stream);
  }
  EXPECT_LE(residency.usage().peak_bytes, least);
}

TEST_P(Lending, EmptyWeightsAndScalarsAreLentToo) {
  const Array scalar({}, DType::uint8);
  scalar.storage().fill(2);
  const Array empty({0, 3}, DType::float32);
  const Checkpoint file(save(folder.path() / "odd.safetensors", {{"e", empty}}).back());
  for (const ResidencyOptions& options : {within({}), within(layer_bytes)}) {
    Residency residency({{"100", layers}, {"s", View(scalar)}, {"e", file}, {"e", View(empty)}},
                        options);
    for (const std::size_t weight : {0, 1, 2, 3, 0, 3, 2, 1}) {
      with_weight(residency, weight, stream, [&](const Array& array) {
        ResidencyAccess::watch(residency, weight, stream);
        weight < 2 ? check(array, weight, stream) : void();
        EXPECT_TRUE(weight < 2 || array.shape() == empty.shape());
      });
    }
  }
  EXPECT_EQ(Residency(std::vector<Weight>(), within(0)).usage().peak_bytes, 0);
}

TEST_P(Lending, MisuseIsRefused) {
  Residency residency(layers, within(layer_bytes));
  EXPECT_THROW(residency.acquire(layer_count), IndexError);
  EXPECT_THAT([&] { residency.release(0); }, fails_with<StateError>("more often"));
  EXPECT_THROW(residency.read(0, Storage(1, DType::uint8)), ValueError);
  EXPECT_THROW(residency.release(0), StateError);
  EXPECT_THROW(Residency(layers, {device, {}, 1.5}), ValueError);
  const Checkpoint blocks(write_gguf_model(folder, 1, 32).path);
  EXPECT_THAT([&] { Residency(blocks, within({})); }, fails_with<TypeError>("with dequantize"));
  pass(residency);
}

TEST_P(Lending, AFileThatChangesIsAnErrorAndNeverAWrongNumber) {
  namespace fs = std::filesystem;
  const fs::path path = folder.path() / "layers.safetensors";
  const std::vector<std::function<void()>> changes{
      [&] { fs::resize_file(path, fs::file_size(path) / 2); },
      [&] { std::fstream(path).seekp(1000) << std::string(layer_bytes * (layer_count - 1), 'x'); },
      [&] { fs::remove(path); }, [&] { fs::rename(folder.write("other", read_file(path)), path); }};
  for (const auto& change : changes) {
    write_layers(folder, layer_count, layer_bytes);
    // A rewrite within one tick of the file system's clock would leave no trace.
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(1));
    Residency residency(Checkpoint(path), within(2 * layer_bytes));
    pass(residency);
    change();
    if (residency.usage().pinned_bytes != 0) {
      pass(residency);
      continue;
    }
    for (int tries = 0; tries < 2; ++tries) {
      EXPECT_THAT([&] { pass(residency); }, fails_with<FormatError>(path.string()));
    }
  }
}

TEST_P(Lending, AWriteToACopyIsFoundOnceItLeavesAndIsUndone) {
  Residency residency(layers, within(2 * layer_bytes));
  const auto watched_pass = [&](std::size_t written) {
    std::set<std::size_t> found;
    for (std::size_t weight = 0; weight < layer_count; ++weight) {
      with_weight(residency, weight, stream, [&](const Array& array) {
        if (ResidencyAccess::was_written(residency, weight)) {
          found.insert(weight);
        }
        ResidencyAccess::watch(residency, weight, stream);
        check(array, weight, stream);
        if (weight == written) {
          array.storage().view(layer_bytes - 1, 1).fill(0, stream);
        }
      });
    }
    return found;
  };
  EXPECT_THAT(watched_pass(3), testing::IsEmpty());
  pass(residency);
  EXPECT_THAT(watched_pass(SIZE_MAX), testing::ElementsAre(3));
  EXPECT_THAT(watched_pass(SIZE_MAX), testing::IsEmpty());

  with_weight(residency, 0, stream, [&](const Array& array) {
    array.storage().fill(9, stream);
    ResidencyAccess::discard(residency, 0);
    use(residency, 0, stream);
    check(array, 8, stream);
  });
}

using Residencies = GpuTest;

/// The bytes of all the addresses that the arrays have had.
class Addresses {
 public:
  void add(const Array& array) {
    for (std::size_t at = 0; at < array.nbytes(); at += 512) {
      units_.insert(static_cast<const char*>(array.data()) + at);
    }
  }
  std::size_t bytes() const { return units_.size() * 512; }

 private:
  std::set<const char*> units_;
};

TEST_F(Residencies, TheHostRunsFarAheadOfTheGpuWithinTheBudget) {
  const TemporaryFolder folder;
  const Checkpoint layers = write_layers(folder, layer_count, layer_bytes);
  const std::array streams{Stream(gpu), Stream(gpu)};
  for (const std::size_t stream_count : {1, 2}) {
    Residency residency(layers, {gpu, 3 * layer_bytes});
    // This maps the memory and loads the kernel, either of which may wait for the GPU.
    with_weight(residency, layer_count - 1, streams[0], [&](const Array& array) {
      check_on_gpu(array.data(), layer_bytes, layer_count, streams[0]);
    });
    Addresses used;
    {
      const Gate first(streams[0]);
      const Gate second(streams[1]);
      for (std::size_t turn = 0; turn < 4 * layer_count; ++turn) {
        const Stream& stream = streams.at(turn / 2 % stream_count);
        const auto value = static_cast<std::uint8_t>(turn % layer_count + 1);
        with_weight(residency, turn % layer_count, stream, [&](const Array& array) {
          check_on_gpu(array.data(), layer_bytes, value, stream);
          used.add(array);
        });
      }
    }
    EXPECT_EQ(failed_checks(), 0);
    EXPECT_LE(used.bytes(), 3 * layer_bytes) << stream_count;
  }
}

TEST_F(Residencies, ReadingIntoTheCallersMemoryTakesNoMoreThanTheBudget) {
  const TemporaryFolder folder;
  Residency residency(write_layers(folder, 3, layer_bytes), {gpu, layer_bytes});
  const Stream stream(gpu);
  const Storage dst(layer_bytes, DType::uint8, gpu, stream);
  Addresses used;
  for (std::size_t turn = 0; turn < 6; turn += 2) {
    with_weight(residency, turn % 3, stream, [&](const Array& array) { used.add(array); });
    residency.read((turn + 1) % 3, dst, {}, stream);
  }
  EXPECT_EQ(used.bytes(), layer_bytes);
}

TEST_F(Residencies, AReadWithoutAStreamFollowsTheWorkOnItsDestination) {
  const TemporaryFolder folder;
  Residency residency(write_layers(folder, 1, layer_bytes), {gpu});
  const Stream stream(gpu);
  const Storage dst(layer_bytes, DType::uint8, gpu, stream);
  slow_work(stream);
  dst.fill(9, stream);
  residency.read(0, dst);
  EXPECT_TRUE(holds_only(dst, 1));
}

TEST_F(Residencies, AStreamMayBeForgottenWhileItsWeightsAreOnTheGpu) {
  const TemporaryFolder folder;
  const Checkpoint layers = write_layers(folder, 4, layer_bytes);
  for (const std::size_t budget : {2 * layer_bytes, 4 * layer_bytes}) {
    Residency residency(layers, {gpu, budget});
    for (std::size_t turn = 0; turn < 8; ++turn) {
      void* const handle = create_foreign_stream();
      const Stream stream = Stream::wrap(handle, gpu);
      with_weight(residency, turn % 4, stream, [&](const Array& array) {
        EXPECT_FALSE(ResidencyAccess::was_written(residency, turn % 4));
        ResidencyAccess::watch(residency, turn % 4, stream);
        slow_work(stream);
        check_on_gpu(array.data(), layer_bytes, static_cast<std::uint8_t>(turn % 4 + 1), stream);
      });
      Stream::forget(handle);
      destroy_foreign_stream(handle);
    }
  }
  EXPECT_EQ(failed_checks(), 0);
}

TEST_F(Residencies, AGraphCapturesWeightsThatAllFitAndKeepsThemAlive) {
  const TemporaryFolder folder;
  const auto [path, values] = write_gguf_model(folder, 16, 64);
  const ResidencyOptions options{gpu};
  std::optional<Residency> plain(std::in_place, write_layers(folder, 1, layer_bytes), options);
  std::optional<Residency> packed(std::in_place, Checkpoint(path, {.dequantize = true}), options);
  const Stream stream(gpu);
  const Storage decoded(16 * 64, DType::float32, gpu, stream);
  const Graph graph(stream, [&] {
    with_weight(*plain, 0, stream,
                [&](const Array& array) { check_on_gpu(array.data(), layer_bytes, 1, stream); });
    with_weight(*packed, 0, stream, [&](const Array& array) { copy(decoded, array, stream); });
  });
  for (int launch = 0; launch < 2; ++launch) {
    decoded.fill(0, stream);
    graph.launch(stream);
    EXPECT_EQ(values_of<float>(decoded), values.at("w"));
    EXPECT_EQ(failed_checks(), 0);
    plain.reset();
    packed.reset();
  }
}

TEST_F(Residencies, AGraphIsRefusedWeightsThatAreStreamed) {
  const TemporaryFolder folder;
  Residency residency(write_layers(folder, 2, layer_bytes), {gpu, layer_bytes});
  const Stream stream(gpu);
  residency.acquire(0, stream);
  const Graph graph(stream, [&] {
    EXPECT_THAT([&] { residency.acquire(1, stream); }, fails_with<StateError>("can't be captured"));
    residency.release(0, stream);
  });
  with_weight(residency, 1, {}, [](const Array& array) { EXPECT_TRUE(holds_only(array, 2)); });
}

TEST(ResidencyOnTheHost, AForkedChildUsesWeightsThatAllFitAndIsRefusedOthers) {
  const TemporaryFolder folder;
  const Checkpoint layers = write_layers(folder, layer_count, layer_bytes);
  Residency whole(layers, {Device::cpu()});
  std::optional<Residency> streamed(std::in_place, layers,
                                    ResidencyOptions{Device::cpu(), 2 * layer_bytes});
  streamed->acquire(0);
  EXPECT_TRUE(passes_in_a_fork([&] {
    EXPECT_TRUE(holds_only(whole.acquire(2), 3));
    EXPECT_THAT([&] { streamed->acquire(1); }, fails_with<StateError>("forked"));
    EXPECT_THAT([&] { ResidencyAccess::discard(*streamed, 1); }, fails_with<StateError>("forked"));
    const std::size_t fetched = streamed->usage().fetched_bytes;
    streamed->release(0);
    EXPECT_EQ(streamed->usage().fetched_bytes, fetched);
    streamed.reset();
  }));
  EXPECT_TRUE(holds_only(streamed->acquire(1), 2));
}

}  // namespace
}  // namespace tonnage::test
