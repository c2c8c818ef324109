// Tensors that are joined from pieces, and the folders of torch.distributed.checkpoint.
#include "support/distributed.hpp"

#include <cstring>
#include <numeric>
#include <random>

#include "core/joined.hpp"
#include "support/damage.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

class Distributed : public testing::Test {
 protected:
  std::size_t below(std::size_t end) { return random() % end; }

  /// Cuts the shard in two, and those again, so that neighbours needn't have the same edges.
  void split(const SavedShard& shard, std::vector<SavedShard>& shards) {
    const std::size_t axis = below(shard.shape.size());
    if (shard.shape[axis] == 1 || below(5) == 0) {
      shards.push_back({shard.corner, shard.shape, below(2) == 0});
      return;
    }
    SavedShard first = shard;
    SavedShard second = shard;
    first.shape[axis] = 1 + below(shard.shape[axis] - 1);
    second.shape[axis] -= first.shape[axis];
    second.corner[axis] += first.shape[axis];
    split(second, shards);
    split(first, shards);
  }

  ShardedTensor random_tensor(const std::string& name) {
    ShardedTensor tensor{name, Shape(1 + below(4)), {}};
    std::ranges::generate(tensor.shape, [&] { return 1 + below(7); });
    split({Shape(tensor.shape.size()), tensor.shape}, tensor.shards);
    return tensor;
  }

  /// The positions of a layout's elements, in row-major order.
  static std::vector<float> positions_in(const Layout& layout, std::size_t start = 0) {
    std::vector<float> positions;
    for (std::size_t at = 0; at < layout.size(); ++at) {
      std::size_t position = start;
      for (std::size_t axis = layout.rank(), rest = at; axis-- > 0; rest /= layout[axis].length) {
        position += rest % layout[axis].length * static_cast<std::size_t>(layout[axis].stride);
      }
      positions.push_back(static_cast<float>(position));
    }
    return positions;
  }

  const std::filesystem::path& write(const BytesByName& files) const {
    for (const auto& [name, contents] : files) {
      folder.write(name, contents);
    }
    return folder.path();
  }

  void expect_refused(const BytesByName& files, const std::string& file,
                      const std::string& cause) const {
    expect_malformed(write(files), folder.path() / file, cause);
  }

  /// The files of one matrix, with a change to the index.
  static BytesByName changed(std::string_view from, std::string_view to) {
    BytesByName files = distributed_files({quartered("w", 3, 6)});
    files[".metadata"] = with_replaced(files[".metadata"], from, to);
    return files;
  }

  std::mt19937 random{1};
  TemporaryFolder folder{"/dev/shm"};
};

TEST_F(Distributed, AnyLayoutOfAJoinedTensorGoesToAnyOther) {
  for (int round = 0; round < 500; ++round) {
    const ShardedTensor tensor = random_tensor("");
    const Layout whole = Layout::row_major(tensor.shape);
    const std::vector<float> stored = positions_in(whole);
    std::vector<detail::Joined::Piece> pieces;
    for (const SavedShard& shard : tensor.shards) {
      Layout layout = whole;
      const float* start = stored.data();
      for (std::size_t axis = 0; axis < whole.rank(); ++axis) {
        start += shard.corner[axis] * static_cast<std::size_t>(whole[axis].stride);
        layout[axis].length = shard.shape[axis];
      }
      pieces.push_back(
          {shard.corner, detail::side_of(start, DType::float32, Device::cpu()), layout});
    }
    const detail::Joined joined(tensor.shape, pieces);

    Layout part = whole;
    std::size_t start = 0;
    for (Axis& axis : part) {
      const std::size_t begin = below(2) * below(axis.length);
      const std::size_t step = 1 + below(2) * below(3);
      start += begin * static_cast<std::size_t>(axis.stride);
      axis = {(axis.length - begin - 1) / step + 1,
              axis.stride * static_cast<std::ptrdiff_t>(step)};
    }
    std::swap(part[0], part[below(2) * below(part.rank())]);
    detail::Elements src(joined.side(), Encoding::of(DType::float32), part, false);
    src.side.start += start * sizeof(float);
    const std::size_t first = below(2) * below(src.size);
    src = src.range(first, src.size - first - below(2) * below(src.size - first));

    // The destination's rows have any length, and may have gaps.
    const std::size_t width = 1 + below(9);
    std::vector<float> memory(src.size * 2 + 20);
    const Span dst = Span(memory.data(), width)
                         .pitched(src.size / width + 1, (width + below(2)) * sizeof(float))
                         .subspan(0, src.size);
    std::vector<detail::Move> paired;
    std::vector<detail::Move> moves;
    pair_up(detail::Elements(dst), src, {}, paired);
    for (const detail::Move& move : paired) {
      joined.cut(move, moves);
    }
    std::size_t copied = 0;
    for (const detail::Move& move : moves) {
      for_each_run(move, [&](std::uintptr_t to, std::uintptr_t from, std::size_t count) {
        std::memcpy(detail::pointer_to(to), detail::pointer_to(from), count * sizeof(float));
        copied += count;
      });
    }
    ASSERT_EQ(copied, src.size) << round;
    const std::vector<float> expected = positions_in(part, start);
    for (std::size_t at = 0; at < src.size; ++at) {
      ASSERT_EQ(*static_cast<const float*>(dst.run(at).data()), expected[first + at]) << round;
    }
  }
}

TEST_F(Distributed, ShardsJoinInEveryWayToRead) {
  std::vector<ShardedTensor> tensors{{"scalar", {}, {{}}}, {"none", {0, 3}, {{{0, 0}, {0, 3}}}}};
  while (tensors.size() < 20) {
    tensors.push_back(random_tensor(std::to_string(tensors.size())));
  }
  const Checkpoint checkpoint(write(distributed_files(tensors)));
  const TemporaryFolder other("/dev/shm");
  for (const auto& arrays :
       {checkpoint.load(), checkpoint.load({.mmap = true}), checkpoint.load_async().result(),
        load(checkpoint.save(other.path() / "a.safetensors", {.dtype = DType::float64}).back())}) {
    for (const auto& [name, shape, shards] : tensors) {
      EXPECT_EQ(arrays.at(name).shape(), shape);
      EXPECT_EQ(values_of<float>(arrays.at(name)), positions_in(Layout::row_major(shape))) << name;
    }
  }
  for (const auto& [name, shape, shards] : std::span(tensors).subspan(2)) {
    Layout part = Layout::row_major(shape);
    const std::size_t axis = below(shape.size());
    const std::size_t begin = below(shape[axis]);
    const Slice slice{axis, begin, begin + 1 + below(shape[axis] - begin)};
    part[axis].length = slice.end - begin;
    const auto all = positions_in(part, begin * static_cast<std::size_t>(part[axis].stride));
    const Storage backwards(all.size(), DType::int16);
    checkpoint.read({{name, View(backwards, {{all.size(), 1}}).flip(0), slice}});
    EXPECT_EQ(values_of<float>(backwards), std::vector(all.rbegin(), all.rend())) << name;

    const auto last = static_cast<int>(part[0].length - 1);
    const std::ptrdiff_t width = std::ssize(all) / (last + 1);
    std::vector<float> picked;
    for (const int row : {last, 0, last}) {
      picked.insert(picked.end(), all.begin() + row * width, all.begin() + (row + 1) * width);
    }
    const TypedStorage<int> rows{last, 0, last};
    EXPECT_EQ(values_of<float>(checkpoint.read(name, {.slice = slice, .rows = rows})), picked);
  }
}

TEST_F(Distributed, AnOverflowInOneShardIsNoticed) {
  const Checkpoint checkpoint(write(distributed_files({quartered("w", 300, 250)})));
  EXPECT_THAT([&] { checkpoint.load({.dtype = DType::float16}); }, fails_with<ValueError>("\"w\""));
  EXPECT_THAT([&] { checkpoint.save(folder.path() / "a.safetensors", {.dtype = DType::float16}); },
              fails_with<ValueError>("\"w\""));
}

TEST_F(Distributed, ShardsMustCoverTheirTensorOnce) {
  const auto expect_uncovered = [&](const std::vector<SavedShard>& shards, const char* cause) {
    expect_refused(distributed_files({{"w", {4, 2}, shards}}), ".metadata", cause);
  };
  expect_uncovered({}, "a shard is missing: it has 8 elements, and its shards hold 0");
  expect_uncovered({{{0, 0}, {3, 2}}}, "its shards hold 6");
  expect_uncovered({{{0, 0}, {2, 2}}, {{1, 0}, {2, 2}}}, "shards at [0, 0] and [1, 0] overlap");
  expect_uncovered({{{0, 0}, {2, 2}}, {{2, 0}, {3, 2}}}, "a shard has the shape [3, 2] at [2, 0]");
}

TEST_F(Distributed, AnIndexThatIsNotUnderstoodIsRefused) {
  using namespace pickled;
  const std::string path = text("__0_0.distcp");
  expect_refused(changed(text("1.0.0"), text("2.0")), ".metadata", "the version \"2.0\"");
  expect_refused(changed(path, text("../__0_0.distcp")), ".metadata", "outside");
  expect_refused(changed(path, text("/__0_0.distcp")), ".metadata", "outside");
  expect_refused(changed(path, path + text("cipher") + 'N'), ".metadata", "setting \"cipher\"");
  expect_refused(changed("_StorageInfo", "Object"), ".metadata", "not the _StorageInfo");
  expect_refused(changed(text("fqn") + text("w"), text("fqn") + text("v")), ".metadata",
                 "a shard at [0, 0] that is in no file");
  expect_refused(changed("float32", "int32"), ".metadata", "declared as int32");
  expect_refused(changed("float32", "bits8"), ".metadata", "the dtype \"torch.bits8\"");
  expect_refused(changed(size({1, 4}), size({4, 1})), ".metadata", "but stores one of [1, 4]");
  expect_refused(changed(text("__1_0.distcp"), path), "__0_0.distcp", "byte 0 to two shards");
  expect_refused(changed(path, path + text("transform_descriptors") + ']' + text("zstd") + 'a'),
                 "__0_0.distcp", "the extension \"zstd\"");
}

TEST_F(Distributed, OnlyTheSelectedTensorsNeedTheirFiles) {
  BytesByName files = distributed_files(
      {{"w", {2}, {{{0}, {1}}, {{1}, {1}}}}, {"a.w", {2}, {{{0}, {2}}}}, quartered("a.b", 3, 6)});
  files.erase("__2_0.distcp");
  EXPECT_THAT([&] { load(write(files)); }, fails_with<SystemError>("its file \"__2_0.distcp\""));
  EXPECT_EQ(load(folder.path(), {.only = {{"w"}}}).size(), 1U);
  files["__1_0.distcp"].pop_back();
  files["__2_0.distcp"] = "";
  EXPECT_THAT([&] { load(write(files)); }, fails_with<FormatError>("is it complete?"));
  folder.write("__1_0.distcp", "");
  EXPECT_THAT(values_of<int>(load(folder.path(), {.only = {{"w"}}, .key = "a"}).at("w")),
              testing::ElementsAre(0, 1));
}

TEST_F(Distributed, AConversionChecksTheShardsCrcs) {
  BytesByName files = distributed_files({quartered("w", 3, 6)});
  files["__1_0.distcp"] = with_replaced(files["__1_0.distcp"], fields_of(17.F), fields_of(18.F));
  EXPECT_THAT([&] { Checkpoint(write(files)).save(folder.path() / "a.safetensors"); },
              fails_with<FormatError>("__1_0.distcp: the entry \"w\" is damaged"));
}

TEST_F(Distributed, AConversionNeverReplacesItsSource) {
  const BytesByName files = distributed_files({quartered("w", 3, 6), {"v", {1}, {{{0}, {1}}}}});
  const Checkpoint checkpoint(write(files), {.only = {{"v"}}});
  for (const char* const entry : {"", ".metadata", "__0_0.distcp", "__2_0.distcp"}) {
    EXPECT_THAT([&] { checkpoint.save(folder.path() / entry, {.any_name = true, .force = true}); },
                fails_with<ValueError>("distributed checkpoint"));
  }
  ASSERT_EQ(folder.entries().size(), files.size());
  for (const auto& [name, contents] : files) {
    EXPECT_EQ(read_file(folder.path() / name), contents);
  }
}

TEST_F(Distributed, ADamagedIndexIsRefusedOrGivesTheSameValues) {
  const BytesByName files = distributed_files({quartered("w", 3, 6)});
  const std::string good = loaded_bytes(write(files)).at("w");
  for (const std::string& mutant : mutants_of(files.at(".metadata"), 500)) {
    folder.write(".metadata", mutant);
    try {
      EXPECT_EQ(loaded_bytes(folder.path()), BytesByName({{"w", good}}));
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith(folder.path().string() + '/'));
    }
  }
}

}  // namespace
}  // namespace tonnage::test
