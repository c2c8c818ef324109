#include <fcntl.h>

#include <numeric>
#include <tonnage/interop/process.hpp>

#include "contract/gpu.hpp"
#include "os/file.hpp"
#include "support/files.hpp"
#include "transfer/window_plan.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;

/// Each element is `first` and its index.
Array numbered(const Shape& shape, int first) {
  Array array(shape, DType::int32);
  std::iota(static_cast<int*>(array.data()), static_cast<int*>(array.data()) + array.size(), first);
  return array;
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
    const auto narrow =
        checkpoint.load({.device = device, .dtype = DType::bfloat16, .on_overflow = accept_loss});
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
  EXPECT_TRUE(bytes_of(load(path, {.device = gpu}).at("weight").storage()) == data);
}

TEST_F(LoadOnTheGpu, FreeingOneTensorFreesItsMemory) {
  const TemporaryFolder folder;
  const auto path =
      save(folder.path(), {{"a", numbered({4 * mib}, 0)}, {"b", numbered({4 * mib}, 0)}}).back();
  const auto reserved = [&] {
    default_pool(gpu)->trim();
    return default_pool(gpu)->usage().reserved_bytes;
  };
  auto arrays = load(path, {.device = gpu});
  const std::size_t before = reserved();
  arrays.erase("a");
  EXPECT_LE(reserved(), before - 8 * mib);
  EXPECT_EQ(cast<int>(arrays.at("b").storage().get(77)), 77);
}

TEST_F(LoadOnTheGpu, AColdFileGivesTheSameWithDirectIo) {
  const TemporaryFolder folder;
  const Cases cases = all_cases(DType::float16, DType::float32).resized(3 * mib + 1);
  const auto path =
      folder.write("model", safetensors_of({{"w", "F32", {cases.size()}, cases.input}}, 2));
  const os::File file(path);
  for (const Device device : {cpu, gpu}) {
    ASSERT_EQ(fdatasync(file.descriptor()), 0);
    ASSERT_EQ(posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED), 0);
    EXPECT_TRUE(bytes_of(load(path, {.device = device, .direct_io = true}).at("w")) == cases.input);
    EXPECT_TRUE(cases.match(bytes_of(load(path, {.device = device,
                                                 .dtype = DType::float16,
                                                 .on_overflow = accept_loss,
                                                 .direct_io = true})
                                         .at("w"))));
  }
}

TEST_F(LoadOnTheGpu, SwapsTheBytesOfABigEndianArray) {
  const TemporaryFolder folder;
  const auto path = folder.write(
      "x.npy",
      npy_with_header("{'descr':'>i2','fortran_order':False,'shape':(2,)}", "\1\2\xFF\xFE"));
  EXPECT_THAT(values_of<int>(load(path, {.device = gpu}).at("x")), testing::ElementsAre(258, -2));
}

TEST_F(LoadOnTheGpu, TransposesAFortranArray) {
  constexpr std::size_t rows = 601;
  constexpr std::size_t columns = 1100;
  const TemporaryFolder folder;
  const auto path = folder.write(
      "x.npy", npy_with_header("{'descr':'<i4','fortran_order':True,'shape':(601,1100)}",
                               text_of(bytes_of(numbered({columns, rows}, 0)))));
  std::vector<std::size_t> expected;
  for (std::size_t at = 0; at < rows * columns; ++at) {
    expected.push_back(at % columns * rows + at / columns);
  }
  EXPECT_TRUE(values_of<std::size_t>(load(path, {.device = gpu}).at("x")) == expected);
}

class ReadOnTheGpu : public GpuTest {
 protected:
  static constexpr std::size_t width = 1032;
  static constexpr int step = 2'000'000;  // From one tensor's values to the next's.

  Checkpoint layer() const {
    const Shape square{width, width};
    return Checkpoint(save(folder.path(),
                           {{"q", numbered(square, 0)},
                            {"k", numbered(square, step)},
                            {"v", numbered(square, 2 * step)},
                            {"out", numbered(square, 3 * step)},
                            {"norm", numbered({width}, 4 * step)}},
                           {.shard_bytes = 9 * mib})
                          .back());
  }

  TemporaryFolder folder;
};

TEST_F(ReadOnTheGpu, OneRankOfEightTakesItsSlicesAndFusesQkv) {
  constexpr std::size_t share = width / 8;
  constexpr std::size_t part = share * width;
  const Checkpoint checkpoint = layer();
  for (const std::size_t rank : {0, 5, 7}) {
    const Slice rows{0, rank * share, (rank + 1) * share};
    const Slice columns{1, rows.begin, rows.end};
    const Stream stream(gpu);
    const Storage stacked(3 * part, DType::float32, gpu, stream);
    const Storage side_by_side(3 * part, DType::int64, gpu, stream);
    const Storage out(part, DType::int32, pinned, stream);
    std::vector<double> norm(width);
    std::vector<ReadRequest> requests{{"out", out, columns}, {"norm", Span(norm.data(), width)}};
    for (std::size_t at = 0; at < 3; ++at) {
      const std::string name(1, "qkv"[at]);
      requests.push_back({name, stacked.view(at * part, part), rows});
      requests.push_back(
          {name, side_by_side.span().subspan(at * share, share).pitched(width, 3 * share * 8),
           columns});
    }
    slow_work(stream);
    stacked.fill(-1, stream);  // The read must follow it.
    checkpoint.read(requests, {.stream = stream});

    std::array<std::vector<std::size_t>, 3> expected;
    for (std::size_t at = 0; at < 3 * part; ++at) {
      expected[0].push_back(at / part * step + rank * part + at % part);
      expected[1].push_back(at / share % 3 * step + at / (3 * share) * width + rank * share +
                            at % share);
    }
    for (std::size_t at = 0; at < part; ++at) {
      expected[2].push_back(3 * step + at / share * width + rank * share + at % share);
    }
    EXPECT_TRUE(values_of<std::size_t>(stacked) == expected[0]);
    EXPECT_TRUE(values_of<std::size_t>(side_by_side) == expected[1]);
    EXPECT_TRUE(values_of<std::size_t>(out) == expected[2]);
    EXPECT_EQ(norm.back(), 4 * step + width - 1);
  }
}

TEST_F(ReadOnTheGpu, OneBadRequestMeansThatNothingIsWritten) {
  const Checkpoint checkpoint = layer();
  const Storage first(width, DType::int32, gpu);
  const Storage other(width, DType::int32, gpu);
  first.fill(9);
  const auto with = [&](const ReadRequest& bad) {
    return [&, bad] { checkpoint.read({{"norm", first}, bad}); };
  };
  EXPECT_THAT(with({"gone", other}), fails_with<ValueError>("no tensor \"gone\""));
  EXPECT_THAT(with({"q", other}), fails_with<ValueError>("its destination has 1032"));
  EXPECT_THAT(with({"q", Array({width, 2}, DType::int32, gpu), Slice{0, 0, 2}}),
              fails_with<ValueError>("merging neighbouring axes"));
  EXPECT_THAT(with({"q", other, Slice{2, 0, 1}}), fails_with<IndexError>("axis 2"));
  EXPECT_THAT(with({"q", other, Slice{0, width, width + 1}}),
              fails_with<IndexError>("1032 to 1033"));
  EXPECT_THAT(with({"q", other, Slice{0, 1, 0}}), fails_with<IndexError>("1 to 0"));
  EXPECT_THAT(with({"norm", first.view(5, 1), Slice{0, 0, 1}}), fails_with<ValueError>("overlaps"));
  EXPECT_THAT(with({"norm", Span(static_cast<const int*>(other.data()), width, gpu)}),
              fails_with<ValueError>("read-only"));
  EXPECT_TRUE(holds_only(first, 9));
}

TEST_F(ReadOnTheGpu, ABoxTakesStepsOnEachAxisAndStaysInsideItsTensor) {
  const Checkpoint checkpoint = layer();
  const Storage dst(4, DType::int32, gpu);
  checkpoint.read({{.name = "q", .dst = dst, .box = {{1, 2, 2}, {5, 2, 3}}}});
  EXPECT_THAT(values_of<int>(dst), ElementsAre(width + 5, width + 8, 3 * width + 5, 3 * width + 8));
  EXPECT_THAT(
      [&] {
        checkpoint.read({{.name = "norm", .dst = dst, .box = {{0, 4, width / 3}}}});
      },
      fails_with<IndexError>("outside axis 0"));
}

TEST_F(ReadOnTheGpu, AJobFollowsItsStreamKeepsItsDestinationsAndReportsEachRequest) {
  const Stream stream(gpu);
  const Storage row(width, DType::int32, gpu, stream);
  Gate gate(stream);
  row.fill(9, stream);
  std::vector<std::size_t> reported;
  const Job job = layer().read_async(
      {{"k", row, Slice{0, 2, 3}}, {"norm", Storage(width, DType::float32, gpu, stream)}},
      {.stream = stream, .on_read = [&](std::size_t request) { reported.push_back(request); }});
  EXPECT_FALSE(job.done());
  gate.open();
  job.result();
  EXPECT_THAT(reported, ElementsAre(0, 1));
  EXPECT_EQ(job.progress().done, 8 * width);
  EXPECT_EQ(values_of<int>(row), values_of<int>(numbered({width}, step + 2 * width)));
}

TEST_F(ReadOnTheGpu, AJobRefusesABadRequestAtOnce) {
  const Storage dst(width, DType::int32, gpu);
  EXPECT_THAT(
      [&] {
        layer().read_async({{"norm", dst}, {"q", dst, Slice{0, 0, 1}}});
      },
      fails_with<ValueError>("overlaps"));
  layer().read_async({}, {.on_read = [](std::size_t) { ADD_FAILURE(); }}).result();
}

TEST_F(ReadOnTheGpu, ALoadFillsTheCallersMemoryAfterTheWorkThatItsAllocatorQueues) {
  const Stream stream(gpu);
  std::map<std::string, Array> arrays;
  layer().load_into(
      [&](const TensorInfo& tensor) {
        const Array array(tensor.shape, tensor.dtype, gpu, stream);
        foreign_fill(array.data(), tensor.nbytes, 7, stream);
        arrays.emplace(tensor.name, array);
        return Span(array.data(), array.size(), array.dtype(), gpu);
      },
      {.device = gpu, .stream = stream, .only = {{"k", "norm"}}});
  ASSERT_EQ(arrays.size(), 2);
  EXPECT_EQ(bytes_of(arrays.at("k")), bytes_of(numbered({width, width}, step)));
  EXPECT_EQ(bytes_of(arrays.at("norm")), bytes_of(numbered({width}, 4 * step)));
}

TEST_F(ReadOnTheGpu, ALargeLoadIsAllocatedInGrowingParts) {
  const Stream stream(gpu);
  std::vector<Storage> made;
  std::vector<std::size_t> counts;
  const auto allocate = [&](std::span<const LoadRequest> requests) {
    counts.push_back(requests.size());
    std::vector<Operand> part;
    while (part.size() < requests.size()) {
      const Storage& storage = made.emplace_back(width * width, DType::int32, gpu, stream);
      foreign_fill(storage.data(), 4, 7, stream);  // The part's job must come after this.
      part.emplace_back(Span(storage.data(), storage.size(), storage.dtype(), gpu));
    }
    return part;
  };
  Loader(layer().select({"k"}), std::vector(32, LoadRequest{0, DType::int32}), allocate,
         {.device = gpu, .stream = stream})
      .load();
  if (transfer::SpeedEstimates(detail::thread_count()).favour_pinning()) {
    EXPECT_THAT(counts, testing::ElementsAre(32));
  } else {  // How fast the later parts grow depends on how fast the earlier ones land.
    ASSERT_GE(counts.size(), 4U);
    EXPECT_THAT(std::vector(counts.begin(), counts.begin() + 3),
                testing::ElementsAre(1, 2, testing::AnyOf(2, 8)));
    EXPECT_TRUE(std::is_sorted(counts.begin(), counts.end() - 1));
  }
  EXPECT_EQ(made.size(), 32U);
  for (const Storage& storage : made) {
    EXPECT_EQ(cast<int>(storage.get(0)), step);
  }
}

TEST_F(ReadOnTheGpu, ALoadRefusesMemoryOfAnotherKindThanItAskedFor) {
  const Checkpoint checkpoint = layer().select({"norm"});
  const auto into = [&](const Storage& dst) {
    return [&, dst] { checkpoint.load_into([&](const auto&) { return dst; }, {.device = gpu}); };
  };
  EXPECT_THAT(into(Storage(width, DType::int32)), fails_with<ValueError>("gave int32 on cpu"));
  EXPECT_THAT(into(Storage(width, DType::int8, gpu)), fails_with<ValueError>("gave int8"));
  EXPECT_THAT(into(Storage(5, DType::int32, gpu)), fails_with<ValueError>("destination has 5"));
  Loader loader(checkpoint, {{0, DType::int32}}, [](auto) { return std::vector<Operand>(); });
  EXPECT_THAT([&] { loader.take(0); }, fails_with<ValueError>("0 destinations for 1"));
  EXPECT_THAT([&] { loader.load(); }, fails_with<StateError>("has failed"));
  EXPECT_THAT(
      [&] {
        Loader(checkpoint, {{1, DType::int32}}, [](auto) { return std::vector<Operand>(); });
      },
      fails_with<IndexError>("no tensor 1"));
}

TEST_F(ReadOnTheGpu, ALoaderGivesAnyOrderAndTellsWhatItReadInVain) {
  constexpr std::size_t count = 2000;
  std::map<std::string, Array> saved;
  std::vector<LoadRequest> requests;
  for (std::size_t at = 0; at < count; ++at) {
    saved.emplace(std::to_string(count + at), numbered({1}, static_cast<int>(at)));
    requests.push_back({at, DType::int64});
  }
  std::map<std::size_t, Storage> held;
  const auto allocate = [&](std::span<const LoadRequest> wanted) {
    std::vector<Operand> made;
    for (const auto& [tensor, dtype] : wanted) {
      const auto [entry, is_new] = held.emplace(tensor, Storage(1, dtype, gpu));
      EXPECT_TRUE(is_new) << tensor;
      made.emplace_back(entry->second);
    }
    return made;
  };
  const auto drop = [&](std::span<const LoadRequest> dropped) {
    for (const LoadRequest& request : dropped) {
      EXPECT_EQ(held.erase(request.tensor), 1);
    }
  };
  Loader loader(Checkpoint(save(folder.path(), saved).back()), requests, allocate,
                {.device = gpu, .on_dropped = drop});
  for (const std::size_t request : {0, 1, 3, 3, 1999, 200, 0, 1, 1500, 1501, 1502}) {
    loader.take(request);
    EXPECT_THAT(values_of<std::size_t>(held.extract(request).mapped()), ElementsAre(request));
  }
  EXPECT_TRUE(held.empty());  // So much was read in vain that it no longer reads ahead.
}

using SaveFromTheGpu = GpuTest;

TEST_F(SaveFromTheGpu, ConvertsFromEveryDevice) {
  const TemporaryFolder folder;
  for (const DType to : {DType::float16, DType::float32, DType::float64}) {
    const Cases cases = all_cases(to, DType::float32);
    std::map<std::string, Array> arrays;
    for (const Device device : {gpu, pinned, cpu}) {
      for (const std::size_t size : {0, 1, 77, 1'000'003}) {
        arrays.try_emplace(device.name() + std::to_string(size),
                           storage_of(cases.resized(size).input, DType::float32, device),
                           Shape{size});
      }
    }
    std::vector<std::string> overflowed;
    const OverflowHandler handler = [&](const std::string& name) { overflowed.push_back(name); };
    save(folder.path(), arrays, {.dtype = to, .shard_bytes = 5 * mib, .on_overflow = handler});
    const auto saved = load(folder.path());
    for (const auto& [name, array] : arrays) {
      EXPECT_TRUE(cases.resized(array.size()).match(bytes_of(saved.at(name)))) << name;
    }
    EXPECT_EQ(std::count(overflowed.begin(), overflowed.end(), "cuda:01000003"),
              to == DType::float16 ? 1 : 0);
  }
}

TEST_F(SaveFromTheGpu, FillsAFileInMemoryAsItDoesOneOnADisk) {
  const Bytes bytes = random_bytes(9 * mib + 4);
  const std::map<std::string, Array> arrays{
      {"a", Array(storage_of(bytes, DType::int32, gpu), {bytes.size() / 4})},
      {"b", Array(storage_of(bytes, DType::uint8, cpu), {bytes.size()})}};
  const TemporaryFolder tmpfs("/dev/shm");
  for (const auto& [name, array] : load(save(tmpfs.path(), arrays).back())) {
    EXPECT_TRUE(bytes_of(array) == bytes) << name;
  }
  const SaveJob job = save_async(tmpfs.path(), arrays);
  for (const auto& [name, array] : arrays) {
    array.storage().fill(0);
  }
  for (const auto& [name, array] : load(job.result().back())) {
    EXPECT_TRUE(bytes_of(array) == bytes) << name << ", saved in the background";
  }
}

TEST_F(SaveFromTheGpu, FollowsTheWorkOnItsArraysAndOnItsStream) {
  const TemporaryFolder folder;
  const Stream stream(gpu);
  const Array array(Shape{mib}, DType::uint8, gpu, stream);
  std::uint8_t value = 0;
  for (const Stream& given : {Stream(), stream}) {
    slow_work(stream);
    array.storage().fill(++value, stream);
    EXPECT_TRUE(holds_only(
        load(save(folder.path(), {{"a", array}}, {.stream = given}).back()).at("a"), value));
  }
  const Graph graph(stream, [&] {
    EXPECT_THAT(
        [&] {
          save(folder.path(), {{"b", array}}, {.stream = stream});
        },
        fails_with<StateError>("a save"));
  });
  EXPECT_THAT(load(folder.path()), ElementsAre(testing::Key("a")));
}

}  // namespace
}  // namespace tonnage::test
