// tests/python holds the archives to PyTorch and to zipfile. These run each way of the snapshot.
#include <zlib.h>

#include <tonnage/interop/archives.hpp>

#include "contract/gpu.hpp"
#include "formats/zip.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

using Archives = GpuTest;

/// The entries by their names. Each must have its CRC in its header, and be aligned.
std::map<std::string, std::string> entries_in(const std::filesystem::path& path) {
  const os::File file(path);
  const formats::Zip zip(file);
  std::map<std::string, std::string> entries;
  std::uint64_t header = 0;
  for (const formats::ZipEntry& entry : zip.entries()) {
    const std::string& bytes = entries[entry.name] = zip.read(entry, 0, entry.range.size());
    std::uint32_t stored = 0;
    file.read(&stored, sizeof(stored), std::exchange(header, entry.range.end) + 14);
    EXPECT_EQ(stored, crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
    EXPECT_EQ(entry.range.begin % 64, 0);
  }
  return entries;
}

TEST_F(Archives, HoldTheValuesOfTheCallWhereverTheSnapshotLies) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "state.pt";
  const Storage plain(3 * mib + 1, DType::uint8, gpu);
  const Storage lent(2 * mib, DType::uint8, gpu);
  const Storage host(5, DType::uint8);
  const std::array<detail::Archive, 1> archives{{{{"a/plain", flat_view(plain)},
                                                  {"a/empty", flat_view(host.view(0, 0))},
                                                  {"a/lent", flat_view(lent), true},
                                                  {"a/host", flat_view(host)}}}};
  for (const auto& [budget, on_gpu] : {std::pair{9 * mib, 9 * mib},
                                       {9 * mib, 4 * mib},
                                       {9 * mib, 0},
                                       {4 * mib, 0},
                                       {0, 9 * mib}}) {
    plain.fill(1);
    host.fill(3);
    slow_work(Stream::legacy());
    lent.fill(2, Stream::legacy());
    const SaveJob job = detail::save_archives_async(
        path, archives,
        {.budget = budget, .gpu_budgets = {{0, on_gpu}}, .on_copied = [&] { lent.fill(9); }});
    plain.fill(9);
    host.fill(9);
    job.result();
    const auto entries = entries_in(path);
    EXPECT_TRUE(entries.at("a/plain") == std::string(plain.size(), 1)) << budget << " " << on_gpu;
    EXPECT_TRUE(entries.at("a/lent") == std::string(lent.size(), 2)) << budget << " " << on_gpu;
    EXPECT_EQ(entries.at("a/host") + entries.at("a/empty"), "\3\3\3\3\3");
  }
}

TEST_F(Archives, ASaveThatTheLenderFailsReplacesNothing) {
  const TemporaryFolder folder;
  const auto path = folder.write("state.pt", "old");
  const std::array<detail::Archive, 1> archives{
      {{{"a/lent", flat_view(Storage(9, DType::uint8, gpu)), true}}}};
  const SaveJob job =
      detail::save_archives_async(path, archives, {.on_copied = [] { throw StateError("late"); }});
  EXPECT_THAT([&] { job.result(); }, fails_with<StateError>("late"));
  EXPECT_EQ(std::filesystem::file_size(path), 3);
}

}  // namespace
}  // namespace tonnage::test
