// Zip archives, as .npz files. The fields' offsets are those of PKWARE's specification.
#include "support/zip.hpp"

#include "support/damage.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

class Zip : public testing::TestWithParam<bool> {
 protected:
  static std::string npy_of(const std::string& data, const std::string& descr = "u1") {
    return npy_with_header("{'descr': '" + descr + "', 'fortran_order': False, 'shape': (" +
                               std::to_string(data.size()) + ",)}",
                           data);
  }

  static std::string npz_of(const BytesByName& arrays) {
    BytesByName entries;
    for (const auto& [name, data] : arrays) {
      entries[name + ".npy"] = npy_of(data);
    }
    return zip_of(entries, GetParam());
  }

  /// Overwrites a field of the first record that has the signature.
  template <class Field>
  static std::string with_field(std::string zip, std::string_view signature, std::size_t offset,
                                Field value) {
    return zip.replace(zip.find(signature) + offset, sizeof(value), fields_of(value));
  }

  /// Puts the records of zip64 before the last one, whose fields then only point to those.
  static std::string as_zip64(const std::string& zip, std::uint64_t entries) {
    const std::uint64_t directory = zip.find(listed);
    const std::uint64_t end = zip.find(last);
    return zip.substr(0, end) + "PK\6\6" +
           fields_of(UINT64_C(44), 45U << 16 | 45U, 0U, 0U, entries, entries, end - directory,
                     directory) +
           "PK\6\7" + fields_of(0U, end, 1U) + last +
           fields_of(0U, UINT32_MAX, UINT64_MAX, std::uint16_t{0});
  }

  std::filesystem::path file(std::string_view contents) const {
    return folder.write("a.npz", contents);
  }

  void expect_refused(std::string_view contents, const std::string& cause) const {
    const auto path = file(contents);
    expect_malformed(path, path, cause);
  }

  static constexpr const char* local = "PK\3\4";
  static constexpr const char* listed = "PK\1\2";
  static constexpr const char* last = "PK\5\6";
  const BytesByName arrays{{"a", "first"}, {"b/c", "second"}, {"empty", ""}};
  const std::string good = npz_of(arrays);
  TemporaryFolder folder;
};

INSTANTIATE_TEST_SUITE_P(StoredAndDeflated, Zip, testing::Bool());

TEST_P(Zip, LoadsWithACommentAFolderOrTheRecordsOfZip64) {
  EXPECT_EQ(loaded_bytes(file(good)), arrays);
  EXPECT_EQ(loaded_bytes(file(with_field(good, last, 20, std::uint16_t{4}) + "note")), arrays);
  EXPECT_EQ(loaded_bytes(file(as_zip64(good, 3))), arrays);
  EXPECT_EQ(loaded_bytes(file(zip_of({{"b/", ""}, {"b/c.npy", npy_of("x")}}, GetParam()))),
            (BytesByName{{"b/c", "x"}}));
  EXPECT_TRUE(loaded_bytes(file(npz_of({}))).empty());
}

TEST_P(Zip, ADamagedEndIsRefused) {
  expect_refused(with_replaced(good, last, "PK\5\7"), "no directory at its end");
  expect_refused(good.substr(0, good.size() - 18) + std::string(18, '\0'), "it should end at byte");
  expect_refused(with_field(good, last, 4, std::uint16_t{2}), "split archive");
  expect_refused(with_field(good, last, 10, std::uint16_t{2}), "split archive");
  expect_refused(with_field(good, last, 8, 2U << 16 | 2U), "don't hold the 2 entries");
  expect_refused(with_field(good, last, 8, 4U << 16 | 4U), "directory is damaged");
  expect_refused(as_zip64(good, 1'000'001), "over the limit of 1000000");
  expect_refused(with_field(as_zip64(good, 3), "PK\6\6", 4, 45U), "record has the wrong length");
  expect_refused(with_field(as_zip64(good, 3), "PK\6\7", 8, 1U), "directory is damaged");
  expect_refused(with_field(as_zip64(good, 3), "PK\6\7", 16, 2U), "split archive");
}

TEST_P(Zip, AnEntryThatDisagreesWithItsHeaderOrItsDataIsRefused) {
  expect_refused(with_field(good, listed, 46, 'x'), "its header gives it another name");
  expect_refused(with_field(good, local, 30, 'x'), "its header gives it another name");
  expect_refused(with_field(good, listed, 42, 1U), "the header of the entry \"a.npy\" is damaged");
  expect_refused(with_field(good, listed, 30, std::uint16_t{8}), "has the wrong length");
  expect_refused(with_field(good, listed, 16, 1U), "\"a.npy\" is damaged: its CRC is wrong");
  expect_refused(with_field(good, listed, 20, 1U << 30), "is the download complete?");
  expect_refused(with_field(good, listed, 24, 1U << 30), "can't hold");
  expect_refused(with_field(with_field(good, listed, 20, 200U), listed, 24, 200U), "overlap");
}

TEST_P(Zip, FeaturesThatAreNotKnownAreRefused) {
  expect_refused(with_field(good, listed, 8, '\1'), "is encrypted");
  expect_refused(with_field(good, listed, 8, '\x20'), "a feature of zip that is not known");
  expect_refused(with_field(good, listed, 6, '\x40'), "a feature of zip that is not known");
  expect_refused(with_field(good, listed, 10, '\x0c'), "by method 12");
  expect_refused(zip_of({{"model.h5", ""}}, GetParam()), "neither PyTorch's nor an .npz");
}

TEST_P(Zip, AnEntryThatNoLoadReadsIsCheckedWhenItOpens) {
  for (const std::string& entry : {npy_of(""), npy_of("text", "S1")}) {
    expect_refused(with_field(zip_of({{"a.npy", entry}}, GetParam()), listed, 16, 1U),
                   "its CRC is wrong");
  }
}

TEST_P(Zip, TheCrcOfAnEntryThatManyThreadsReadIsChecked) {
  const BytesByName large{{"a", std::string(text_of(random_bytes(2'500'001)))}};
  const std::string zip = npz_of(large);
  EXPECT_TRUE(loaded_bytes(file(zip)) == large);
  const Checkpoint damaged(file(std::string(zip).replace(2'400'000, 2, "??")));
  EXPECT_THAT([&] { damaged.load(); }, fails_with<FormatError>("\"a.npy\" is damaged"));
  EXPECT_THAT([&] { damaged.save(folder.path() / "b.safetensors"); },
              fails_with<FormatError>("\"a.npy\" is damaged"));
  EXPECT_EQ(folder.entries(), std::vector<std::string>{"a.npz"});
}

TEST_P(Zip, EveryCutIsRefused) { expect_every_cut_refused("a.npz", as_zip64(good, 3)); }

TEST_P(Zip, DamageIsRefusedOrChangesNoNameAndNoValue) {
  for (const std::string& zip : {good, as_zip64(good, 3)}) {
    for (const std::string& mutant : mutants_of(zip, 500)) {
      ASSERT_EQ(loaded_unless_refused("a.npz", mutant).value_or(arrays), arrays);
    }
  }
}

}  // namespace
}  // namespace tonnage::test
