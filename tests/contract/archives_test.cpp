// tests/python holds the archives to PyTorch and to zipfile. These run each way of the snapshot.
#include <zlib.h>

#include <random>
#include <thread>
#include <tonnage/interop/archives.hpp>

#include "contract/gpu.hpp"
#include "formats/zip.hpp"
#include "io/local_source.hpp"
#include "support/files.hpp"
#include "transfer/crc_tiles.hpp"

namespace tonnage::test {
namespace {

using Archives = GpuTest;

/// The entries by their names. Each must have its CRC in its header, and be aligned.
std::map<std::string, std::string> entries_in(const std::filesystem::path& path) {
  const io::SourcePtr file = io::open_local(path);
  const formats::Zip zip(*file);
  std::map<std::string, std::string> entries;
  std::uint64_t header = 0;
  for (const formats::ZipEntry& entry : zip.entries()) {
    const std::string& bytes = entries[entry.name] =
        zip.open(entry)->read_text(0, entry.range.size());
    std::uint32_t stored = 0;
    file->read(&stored, sizeof(stored), std::exchange(header, entry.range.end) + 14);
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

std::vector<std::uint8_t> seeded_bytes(std::size_t size) {
  std::vector<std::uint8_t> bytes(size);
  std::ranges::generate(bytes, [random = std::mt19937(1)]() mutable { return random() % 256; });
  return bytes;
}

TEST_F(Archives, AGpusCrcsAreZlibsAtAnyLengthAndAlignment) {
  const std::vector<std::uint8_t> bytes = seeded_bytes(3 * mib);
  const Storage source(bytes.size(), DType::uint8, gpu);
  copy(source.span(), Span(bytes.data(), bytes.size()));
  std::vector<Span> spans;
  for (const std::size_t about : {0UL, 1020UL, 9001UL, 2 * mib}) {
    for (std::size_t more = 0; more < 28; ++more) {
      spans.push_back(source.view(more % 4, about + more / 4).span());
    }
  }
  // More tiles than one staging buffer holds.
  spans.insert(spans.end(), 140'000, source.view(1, 9).span());
  std::size_t covered = 0;
  for (const auto& [data, size, crc] : transfer::crcs_of_tiles(spans)) {
    const std::ptrdiff_t offset = data - static_cast<const std::byte*>(source.span().data());
    ASSERT_EQ(crc, crc32_z(0, bytes.data() + offset, size)) << size << " bytes from " << offset;
    covered += size;
  }
  for (const Span& span : spans) {
    covered -= span.size();
  }
  EXPECT_EQ(covered, 0);
}

TEST_F(Archives, ALentEntryThatChangesBeforeItIsCopiedFailsTheSave) {
  const TemporaryFolder folder;
  const auto path = folder.write("state.pt", "old");
  const std::vector<std::uint8_t> bytes = seeded_bytes(5 * mib);
  const Storage lent(bytes.size(), DType::uint8, gpu);
  const Span half = lent.view(0, lent.size() / 2).span();
  const Span other_half = lent.view(half.size(), half.size()).span();
  const std::array<detail::Archive, 1> archives{
      {{{"a/one", flat_view(lent.view(0, half.size())), true},
        {"a/other", flat_view(lent.view(half.size(), half.size())), true}}}};
  const std::vector<std::function<void()>> changes{
      [&] { lent.view(lent.size() - 1, 1).fill(bytes.back() ^ 1); },
      [&] {  // The same bytes, in the other entry.
        copy(half, Span(bytes.data() + half.size(), half.size()));
        copy(other_half, Span(bytes.data(), half.size()));
      }};
  for (const auto& change : changes) {
    copy(lent.span(), Span(bytes.data(), bytes.size()));
    // The call reports once it has the CRCs, and before it starts the job.
    const SaveJob job = detail::save_archives_async(
        path, archives,
        {.progress =
             [&, caller = std::this_thread::get_id()](std::size_t, std::size_t) {
               if (std::this_thread::get_id() == caller) {
                 change();
               }
               return true;
             },
         .on_copied = [&] { copy(lent.span(), Span(bytes.data(), bytes.size())); }});
    EXPECT_THAT([&] { job.result(); }, fails_with<StateError>("leave `optimizer` out"));
    EXPECT_EQ(std::filesystem::file_size(path), 3);
  }
}

}  // namespace
}  // namespace tonnage::test
