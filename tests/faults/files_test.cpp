#include "support/files.hpp"

#include <nlohmann/json.hpp>
#include <optional>
#include <tonnage/interop/archives.hpp>

#include "faults/sweep.hpp"
#include "support/child.hpp"
#include "support/distributed.hpp"
#include "support/weights.hpp"
#include "support/zip.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using Arrays = std::map<std::string, Array>;

/// Two tensors of four elements, all `value`.
Arrays arrays_of(int value, Device device) {
  Arrays arrays{{"a", Array({2, 2}, DType::float32, device)},
                {"b", Array({4}, DType::int32, device)}};
  for (const auto& [name, array] : arrays) {
    array.storage().fill(value);
  }
  return arrays;
}

bool hold(const Arrays& arrays, int value) {
  return arrays.size() == 2 && holds_only(arrays.at("a"), value) &&
         holds_only(arrays.at("b"), value);
}

/// In memory where there is such a file system, because the sweeps flush thousands of times.
fs::path quick_folder() { return fs::is_directory("/dev/shm") ? "/dev/shm" : "."; }

TEST_F(Faults, LoadingAFileOrAFolderOfShards) {
  const TemporaryFolder folder;
  const fs::path file = save(folder.path() / "one.safetensors", arrays_of(1, cpu)).back();
  const fs::path shards = folder.path() / "shards";
  fs::create_directory(shards);
  save(shards / "two.safetensors", arrays_of(1, cpu), {.shard_bytes = 16});
  for (const auto& [path, device] : {std::pair{file, gpu}, std::pair{shards, cpu}}) {
    const LoadOptions options{.device = device, .dtype = DType::float16, .keep = {"b*"}};
    sweep([&, &path = path](const Trial& faulty) {
      if (Arrays arrays; faulty([&] { arrays = load(path, options); })) {
        EXPECT_TRUE(hold(arrays, 1));
      }
    });
  }
}

TEST_F(Faults, LoadingAndConvertingADistributedCheckpoint) {
  const TemporaryFolder folder;
  for (const auto& [name, contents] :
       distributed_files({{"w", {2, 2}, {{{0, 0}, {2, 1}}, {{0, 1}, {2, 1}}}}})) {
    folder.write(name, contents);
  }
  sweep([&](const Trial& faulty) {
    if (Arrays arrays; faulty([&] { arrays = load(folder.path(), {.device = gpu}); })) {
      EXPECT_THAT(values_of<int>(arrays.at("w")), testing::ElementsAre(0, 1, 2, 3));
    }
  });
  const Checkpoint checkpoint(folder.path());
  sweep([&](const Trial& faulty) {
    const TemporaryFolder result(quick_folder());
    const fs::path path = result.path() / "joined.safetensors";
    if (faulty([&] { checkpoint.save(path); })) {
      EXPECT_THAT(values_of<int>(load(path).at("w")), testing::ElementsAre(0, 1, 2, 3));
    }
  });
}

TEST_F(Faults, LoadingIntoTheCallersMemoryAtOnceAndOneByOne) {
  const TemporaryFolder folder;
  const Checkpoint checkpoint(save(folder.path(), arrays_of(1, cpu)).back());
  sweep([&](const Trial& faulty) {
    const Arrays whole = arrays_of(0, gpu);
    const Arrays taken = arrays_of(0, gpu);
    if (faulty([&] {
          checkpoint.load_into([&](const TensorInfo& tensor) { return whole.at(tensor.name); },
                               {.device = gpu});
          const std::vector<TensorInfo>& tensors = checkpoint.tensors();
          const auto allocate = [&](std::span<const LoadRequest> requests) {
            std::vector<Operand> made;
            for (const LoadRequest& request : requests) {
              made.emplace_back(taken.at(tensors[request.tensor].name));
            }
            return made;
          };
          Loader loader(checkpoint, {{0, tensors[0].dtype}, {1, tensors[1].dtype}}, allocate,
                        {.device = gpu});
          loader.take(0);
          loader.take(1);
        })) {
      EXPECT_TRUE(hold(whole, 1) && hold(taken, 1));
    }
  });
}

TEST_F(Faults, ReadingInTheBackground) {
  const TemporaryFolder folder;
  const Checkpoint checkpoint(save(folder.path(), arrays_of(1, cpu)).back());
  sweep([&](const Trial& faulty) {
    const Arrays arrays = arrays_of(0, gpu);
    std::size_t reported = 0;
    if (faulty([&] {
          checkpoint
              .read_async({{"a", arrays.at("a")}, {"b", arrays.at("b")}},
                          {.on_read = [&](std::size_t /*request*/) { ++reported; }})
              .result();
        })) {
      EXPECT_TRUE(hold(arrays, 1) && reported == 2);
    }
  });
}

TEST_F(Faults, DecodingAWeightToTheGpu) {
  const TemporaryFolder folder;
  const QuantisedModel model = write_gguf_model(folder, 2, 32);
  sweep([&](const Trial& faulty) {
    if (Arrays arrays;
        faulty([&] { arrays = load(model.path, {.device = gpu, .dequantize = true}); })) {
      EXPECT_EQ(values_of<float>(arrays.at("w")), model.values.at("w"));
    }
  });
}

TEST_F(Faults, ReadingADeflatedEntryBackwards) {
  const TemporaryFolder folder;
  const std::string rows = std::string(150'000, '\1') + std::string(150'000, '\2');
  const fs::path path = folder.write(
      "a.npz",
      zip_of({{"a.npy",
               npy_with_header("{'descr': '|u1', 'fortran_order': False, 'shape': (2, 150000), }",
                               rows)}},
             true));
  const TypedStorage<int> order{1, 0};
  sweep([&](const Trial& faulty) {
    const Storage dst(2, DType::uint8);
    if (faulty([&] { Checkpoint(path).read({{"a", dst, Slice{1, 0, 1}, order}}); })) {
      EXPECT_THAT(values_of<int>(dst), testing::ElementsAre(2, 1));
    }
  });
}

TEST_F(Faults, LoadingFromACallersSource) {
  const std::string array =
      npy_with_header("{'descr': '|u1', 'fortran_order': False, 'shape': (2,), }", "\1\1");
  for (const bool deflates : {false, true}) {
    const std::string bytes = zip_of({{"a.npy", array}, {"b.npy", array}}, deflates);
    const auto whole = tonnage::Source::of_bytes(std::as_bytes(std::span(bytes)));
    sweep([&](const Trial& faulty) {
      if (Arrays arrays; faulty([&] { arrays = load(whole, {.device = gpu}); })) {
        EXPECT_TRUE(hold(arrays, 1));
      }
    });
    // Then the source itself fails, or changes, at each of its reads in turn.
    for (const bool changes : {false, true}) {
      for (int failing = 0, reads = 1; reads > failing; ++failing) {
        reads = 0;
        tonnage::Source source = whole;
        source.version = [&] { return std::to_string(static_cast<int>(reads > failing)); };
        source.read = [&](std::uint64_t offset, std::span<std::byte> dst) {
          if (reads++ == failing && !changes) {
            throw std::logic_error("<bytes>: its own");
          }
          whole.read(offset, dst);
        };
        try {
          EXPECT_TRUE(hold(load(source, {.device = gpu}), 1));
          EXPECT_EQ(reads, failing);
          break;
        } catch (const std::exception& error) {
          EXPECT_THAT(error.what(), testing::StartsWith(changes ? "<bytes>: the source changed"
                                                                : "<bytes>: its own"));
          reads = failing + 2;
        }
      }
    }
  }
}

TEST_F(Faults, AFileIsNeverPassedOverForAStaleIndex) {
  const TemporaryFolder folder;
  const fs::path path = folder.path() / "model.safetensors";
  save(path, arrays_of(1, cpu), {.shard_bytes = 16});
  fs::rename(save(folder.path() / "new.safetensors", arrays_of(2, cpu)).back(), path);
  sweep([&](const Trial& faulty) {
    if (Arrays arrays; faulty.source() == Source::system && faulty([&] { arrays = load(path); })) {
      EXPECT_TRUE(hold(arrays, 2));
    }
  });
}

TEST_F(Faults, ReadingASliceOfAFortranOrderFile) {
  const TemporaryFolder folder;
  const fs::path path = folder.write(
      "a.npy", npy_with_header("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3), }",
                               "\1\4\2\5\3\6"));
  sweep([&](const Trial& faulty) {
    const Storage dst(4, DType::float32, gpu);
    if (faulty([&] {
          const Checkpoint checkpoint(path);
          checkpoint.read({{checkpoint.tensors()[0].name, dst, Slice{1, 1, 3}}});
        })) {
      EXPECT_THAT(values_of<int>(dst), testing::ElementsAre(2, 3, 5, 6));
    }
  });
}

/// What transformers loads from a folder: the single file if there is one, or else all that the
/// index's shards hold.
Arrays as_transformers_loads(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) {
    return load(folder / "model.safetensors");
  }
  Arrays arrays;
  const auto index = nlohmann::json::parse(read_file(folder / "model.safetensors.index.json"));
  for (const auto& shard : index.at("weight_map")) {
    arrays.merge(load(folder / shard.get<std::string>()));
  }
  return arrays;
}

/// The value of the whole checkpoint that the folder holds, for Tonnage and for transformers.
int whole_value(const fs::path& folder) {
  const Arrays found = load(folder);
  const auto value = cast<int>(found.at("a").storage().get(0));
  EXPECT_TRUE(hold(found, value) && hold(as_transformers_loads(folder), value));
  return value;
}

/// Runs one save through `faulty`, which says whether it returned. Whatever happens, the folder
/// holds a whole checkpoint, and the next save leaves nothing but its own files.
template <class Faulty>
bool check_save(const SaveOptions& old_options, const SaveOptions& options, Device device,
                const Faulty& faulty) {
  constexpr auto owner_only = fs::perms::owner_read | fs::perms::owner_write;
  const Arrays old = arrays_of(1, Device::cpu());
  const Arrays arrays = arrays_of(2, device);
  const TemporaryFolder folder(quick_folder());
  for (const fs::path& file : save(folder.path(), old, old_options)) {
    fs::permissions(file, owner_only);
  }
  const bool saved = faulty([&] { save(folder.path(), arrays, options); });
  EXPECT_THAT(whole_value(folder.path()), testing::AnyOf(2, saved ? 2 : 1));
  for (const std::string& entry : folder.entries()) {
    EXPECT_TRUE(entry == ".tonnage.lock" ||
                fs::status(folder.path() / entry).permissions() == owner_only)
        << entry;
  }
  const std::size_t written = save(folder.path(), old, options).size();
  EXPECT_EQ(folder.entries().size(), written);
  return saved;
}

void sweep_save(const SaveOptions& old_options, const SaveOptions& options, Device device) {
  sweep([&](const Trial& faulty) { check_save(old_options, options, device, faulty); });
}

TEST_F(Faults, ASaveIsKilledAtEachSystemCall) {
  const SaveOptions shards{.shard_bytes = 16};
  for (const auto& [old_options, options, without_links] : {std::tuple{shards, shards, false},
                                                            {shards, shards, true},
                                                            {{}, shards, false},
                                                            {shards, {}, false}}) {
    lacks_hard_links = without_links;
    std::size_t calls = 0;
    const auto until_killed = [&](const auto& step) {
      const auto ended = passes_in_a_fork([&] { Trial(Source::kill, calls, false)(step); });
      EXPECT_TRUE(ended || std::string_view(ended.message()).ends_with(" 9")) << ended.message();
      return static_cast<bool>(ended);
    };
    while (!HasFailure() && !check_save(old_options, options, cpu, until_killed)) {
      calls = next_trial(calls);
    }
    EXPECT_GT(calls, 20);
  }
}

TEST_F(Faults, SavingAFileOverAFile) {
  sweep_save({}, {.metadata = {{"key", "value"}}, .dtype = DType::float16}, gpu);
}

TEST_F(Faults, SavingAFileOverShards) { sweep_save({.shard_bytes = 16}, {}, cpu); }

TEST_F(Faults, SavingShardsOverAFile) { sweep_save({}, {.shard_bytes = 16}, cpu); }

TEST_F(Faults, SavingShardsOverShards) {
  sweep_save({.shard_bytes = 16}, {.shard_bytes = 16}, cpu);
}

TEST_F(Faults, SavingShardsOverShardsWithoutHardLinks) {
  lacks_hard_links = true;
  sweep_save({.shard_bytes = 16}, {.shard_bytes = 16}, cpu);
  lacks_hard_links = false;
}

TEST_F(Faults, SavingToASink) {
  const Arrays arrays = arrays_of(2, gpu);
  const TemporaryFolder folder(quick_folder());
  const Checkpoint source(save(folder.path() / "source.safetensors", arrays).back());
  for (const bool from_file : {false, true}) {
    sweep([&](const Trial& faulty) {
      std::string received;
      const Sink sink{"pipe", [&](std::span<const std::byte> bytes) {
                        received.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
                      }};
      const SaveOptions options{.dtype = DType::float16};
      const bool saved =
          faulty([&] { from_file ? source.save(sink, options) : save(sink, arrays, options); });
      const fs::path file = folder.write("received", received);
      if (saved) {
        EXPECT_TRUE(hold(load(file), 2));
      } else {
        EXPECT_THROW(load(file), FormatError);
      }
    });
  }
}

/// Runs a forced save through `faulty`, over shards in a folder that writes in place. What opens
/// afterwards is never a mixture.
template <class Faulty>
bool check_save_in_place(const Faulty& faulty) {
  const SaveOptions shards{.shard_bytes = 16, .force = true};
  const Arrays arrays = arrays_of(2, Device::cpu());
  const TemporaryFolder folder(quick_folder());
  save(folder.path(), arrays_of(1, Device::cpu()), shards);
  writes_only_in_order = true;
  const bool saved = faulty([&] { save(folder.path(), arrays, shards); });
  const fs::path index = folder.path() / "model.safetensors.index.json";
  if (saved || (fs::exists(index) && fs::file_size(index) != 0)) {
    EXPECT_THAT(whole_value(folder.path()), testing::AnyOf(2, saved ? 2 : 1));
  }
  const std::size_t written = save(folder.path(), arrays, shards).size();
  EXPECT_EQ(folder.entries().size(), written);
  writes_only_in_order = false;
  return saved;
}

/// The same for a rank's save in a folder of torch.distributed.checkpoint. The metadata always
/// lists a whole file.
template <class Faulty>
bool check_distributed_save(const Faulty& faulty) {
  const TemporaryFolder folder(quick_folder());
  const auto save_as = [&](const std::string& name) {
    const std::vector<detail::Archive> archives{
        {{"", View(name.data(), DType::uint8, Layout::row_major({name.size()}))}}};
    detail::save_rank_file(folder.path() / name, archives, {});
    detail::commit_rank_files(folder.path() / ".metadata", name);
  };
  save_as("__0_0.distcp");
  const std::string name = "__0_0_0123456789ab.distcp";
  const bool saved = faulty([&] { save_as(name); });
  const std::string listed = read_file(folder.path() / ".metadata");
  EXPECT_EQ(read_file(folder.path() / listed), listed);
  EXPECT_TRUE(!saved || (listed == name && !fs::exists(folder.path() / "__0_0.distcp")));
  return saved;
}

/// Runs `check` with each call failing in turn, and then with a kill at each.
template <class Check>
void sweep_and_kill(const Check& check) {
  sweep([&](const Trial& faulty) { check(faulty); });
  std::size_t calls = 0;
  const auto until_killed = [&](const auto& step) {
    return static_cast<bool>(passes_in_a_fork([&] { Trial(Source::kill, calls, false)(step); }));
  };
  while (!testing::Test::HasFailure() && calls < 1000 && !check(until_killed)) {
    calls = next_trial(calls);
  }
  EXPECT_THAT(calls, testing::AllOf(testing::Gt(20), testing::Lt(1000)));
}

TEST_F(Faults, SavingWhereFilesAreWrittenOnlyInOrder) {
  sweep_and_kill([](const auto& faulty) { return check_save_in_place(faulty); });
}

TEST_F(Faults, CommittingADistributedCheckpoint) {
  sweep_and_kill([](const auto& faulty) { return check_distributed_save(faulty); });
}

TEST_F(Faults, OneShardNeverReplacesItsCheckpoint) {
  const TemporaryFolder folder(quick_folder());
  const fs::path path = folder.path() / "model.safetensors";
  const Checkpoint shard(save(path, arrays_of(1, cpu), {.shard_bytes = 16}).front());
  sweep([&](const Trial& faulty) {
    bool saved = false;
    faulty([&] {
      try {
        shard.save(path);
        saved = true;
      } catch (const ValueError&) {
        saved = false;
      }
    });
    EXPECT_FALSE(saved);
    EXPECT_TRUE(hold(load(path), 1));
  });
}

TEST_F(Faults, APipelineNeverOpensAsAMixtureOfTwo) {
  const auto write_pipeline = [](const TemporaryFolder& folder, int value) {
    folder.write("model_index.json", R"({"x": ["library", "X"], "y": ["library", "Y"]})");
    save(folder.path() / "x/", arrays_of(value, cpu));
    save(folder.path() / "y/", arrays_of(value, cpu));
  };
  const TemporaryFolder source(quick_folder());
  write_pipeline(source, 2);
  sweep([&](const Trial& faulty) {
    const TemporaryFolder folder(quick_folder());
    write_pipeline(folder, 1);
    const bool saved = faulty([&] { Checkpoint(source.path()).save(folder.path()); });
    if (saved || fs::exists(folder.path() / "model_index.json")) {
      const auto both_hold = [&](int value) {
        return hold(load(folder.path(), {.key = "x"}), value) &&
               hold(load(folder.path(), {.key = "y"}), value);
      };
      EXPECT_TRUE(both_hold(2) || (!saved && both_hold(1)));
    }
  });
}

TEST_F(Faults, ConvertingAFileInPlace) {
  const Arrays arrays{{"a", Array(TypedStorage<float>({1, 2}), {2})}};
  sweep([&](const Trial& faulty) {
    const TemporaryFolder folder(quick_folder());
    const fs::path path = folder.path() / "a.npy";
    save(path, arrays);
    const bool saved = faulty([&] { Checkpoint(path).save(path, {.dtype = DType::float16}); });
    const Array found = load(path).begin()->second;
    EXPECT_TRUE(!saved || found.dtype() == DType::float16);
    EXPECT_THAT(values_of<int>(found), testing::ElementsAre(1, 2));
  });
}

TEST_F(Faults, AFailedMappingLeavesFilesAsTheyWere) {
  sweep([&](const Trial& faulty) {
    const TemporaryFolder folder(quick_folder());
    const fs::path old = folder.write("old", "abcd");
    const fs::path fresh = folder.path() / "new";
    const auto map = [&](const fs::path& path, const MapOptions& options) {
      std::optional<Storage> storage;
      if (faulty([&] { storage = Storage::map_file(path, DType::uint8, options); })) {
        EXPECT_EQ(cast<int>(storage->get(0)), path == old ? 'a' : 0);
        faulty([&] { options.shared ? storage->flush() : void(); });
      }
      return storage.has_value();
    };
    map(old, {});
    map(old, {.device = gpu});
    const bool grown = map(old, {.size = 8, .shared = true});
    const bool made = map(fresh, {.size = 8, .shared = true});
    EXPECT_EQ(read_file(old), std::string("abcd\0\0\0\0", grown ? 8 : 4));
    EXPECT_EQ(fs::exists(fresh), made);
  });
}

}  // namespace
}  // namespace tonnage::test
