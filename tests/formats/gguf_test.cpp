// The numbers of types and the order of fields are those of ggml's specification of GGUF.
#include "support/damage.hpp"
#include "support/zip.hpp"

namespace tonnage::test {
namespace {

class Gguf : public testing::Test {
 protected:
  enum Value : std::uint32_t { int8 = 1, uint32 = 4, float32 = 6, boolean, string, array };
  enum Type : std::uint32_t { f32 = 0, f16 = 1, q8_0 = 8 };
  using Records = std::vector<std::string>;

  static std::string counted(const std::string& text) { return fields_of(text.size()) + text; }

  template <class... Field>
  static std::string key(const std::string& name, Field... fields) {
    return counted(name) + fields_of(fields...);
  }

  /// `lengths` has the fastest axis first.
  static std::string tensor(const std::string& name, const Shape& lengths, std::uint32_t type,
                            std::uint64_t offset = 0) {
    std::string record = counted(name) + fields_of(static_cast<std::uint32_t>(lengths.size()));
    for (const std::uint64_t length : lengths) {
      record += fields_of(length);
    }
    return record + fields_of(type, offset);
  }

  static std::string gguf_of(const Records& keys, const Records& tensors,
                             const std::string& data = std::string(64, 'x'),
                             std::size_t alignment = 32) {
    std::string file = "GGUF" + fields_of(3U, tensors.size(), keys.size());
    for (const Records& records : {keys, tensors}) {
      for (const std::string& record : records) {
        file += record;
      }
    }
    file.resize((file.size() + alignment - 1) / alignment * alignment);
    return file + data;
  }

  std::filesystem::path file(std::string_view contents) const {
    return folder.write("a.gguf", contents);
  }

  void expect_refused(std::string_view contents, const std::string& cause) const {
    const auto path = file(contents);
    expect_malformed(path, path, cause);
  }

  const BytesByName data{{"plain", std::string(32, 'p')}, {"blocks", std::string(68, 'b')}};
  const std::string good =
      gguf_of({key("name", string) + counted("tiny"), key("shift", int8, std::int8_t{-3}),
               key("rate", float32, 0.5F), key("tied", boolean, true),
               key("words", array, string, UINT64_C(2)) + counted("a\"") + counted("\xff"),
               key("rows", array, array, UINT64_C(1), uint32, UINT64_C(2), 7U, 8U)},
              {tensor("plain", {8, 2}, f16), tensor("blocks", {32, 2}, q8_0, 32)},
              data.at("plain") + data.at("blocks"));
  TemporaryFolder folder;
};

TEST_F(Gguf, ListsItsMetadataAsJsonAndItsShapesSlowestAxisFirst) {
  const Checkpoint checkpoint(file(good));
  EXPECT_EQ(checkpoint.metadata(), (Metadata{{"name", "tiny"},
                                             {"shift", "-3"},
                                             {"rate", "0.5"},
                                             {"tied", "true"},
                                             {"words", "[\"a\\\"\",\"\uFFFD\"]"},
                                             {"rows", "[[7,8]]"}}));
  EXPECT_EQ(checkpoint.metadata_types().at("words"), "string[]");
  EXPECT_EQ(checkpoint.tensor("plain").shape, (Shape{2, 8}));
  EXPECT_EQ(checkpoint.tensor("plain").encoding().name, "float16");
  EXPECT_EQ(checkpoint.tensor("blocks").shape_of_numbers(), (Shape{2, 32}));
  EXPECT_EQ(checkpoint.tensor("blocks").encoding().name, "q8_0");
  EXPECT_EQ(loaded_bytes(file(good)), data);
  EXPECT_EQ(loaded_bytes(file(with_replaced(good, "GGUF\3", "GGUF\2"))), data);
}

TEST_F(Gguf, TheDataStartsAtTheStatedAlignment) {
  const std::string contents =
      gguf_of({key("general.alignment", uint32, 256U)}, {tensor("w", {1}, f32)}, "abcd", 256);
  EXPECT_EQ(loaded_bytes(file(contents)), (BytesByName{{"w", "abcd"}}));
}

TEST_F(Gguf, ABadHeaderIsRefused) {
  expect_refused(with_replaced(good, "GGUF", "GGML"), "doesn't start as a GGUF file does");
  expect_refused("GGUF" + fields_of(1U), "version 1 of GGUF");
  expect_refused("GGUF" + fields_of(3U << 24), "big-endian");
  expect_refused("GGUF" + fields_of(3U, UINT64_MAX, UINT64_C(0)), "tensors, more than the file's");
  expect_refused("GGUF" + fields_of(3U, UINT64_C(0), UINT64_MAX), "keys of metadata, more than");
  // A hole makes the file large enough for what its header claims.
  for (const auto& [start, cause] : std::map<std::string, std::string>{
           {fields_of(UINT64_C(1'000'001), UINT64_C(0)), "over the limit of 1000000"},
           {fields_of(UINT64_C(0), UINT64_C(1), UINT64_C(100'000'000)), "limit of 100 MB"}}) {
    const auto path = file("GGUF" + fields_of(3U) + start);
    std::filesystem::resize_file(path, 200'000'000);
    expect_malformed(path, path, cause);
  }
}

TEST_F(Gguf, BadMetadataIsRefused) {
  const auto expect_keys_refused = [&](const Records& keys, const std::string& cause) {
    expect_refused(gguf_of(keys, {}), cause);
  };
  std::string nested = key("a", array);
  for (int depth = 0; depth < 17; ++depth) {
    nested += fields_of(array, UINT64_C(1));
  }
  expect_keys_refused({nested}, "nested more than 16 deep");
  expect_keys_refused({key("a", 13U)}, "the unknown type 13");
  expect_keys_refused({key("a", string, UINT64_MAX)}, "bytes in a string");
  expect_keys_refused({key("a", array, uint32, UINT64_C(1) << 62)}, "items in an array");
  expect_keys_refused({key("a", uint32, 1U), key("a", uint32, 1U)}, "the name \"a\" twice");
  expect_keys_refused({key("general.alignment", uint32, 0U)}, "no power of two");
  expect_keys_refused({key("general.alignment", uint32, 24U)}, "no power of two");
  expect_keys_refused({key("general.alignment", float32, 1.5F)}, "no whole number");
  expect_keys_refused({key("split.no", uint32, 2U), key("split.count", uint32, 2U)},
                      "split 3 of 2");
}

TEST_F(Gguf, ABadTensorIsRefused) {
  const auto expect_tensors_refused = [&](const Records& tensors, const std::string& cause) {
    expect_refused(gguf_of({}, tensors), cause);
  };
  expect_tensors_refused({tensor("w", {1}, 4)}, "the unknown type 4");
  expect_tensors_refused({tensor("w", {1}, UINT32_MAX)}, "the unknown type");
  expect_tensors_refused({tensor("w", Shape(65, 1), f32)}, "more than 64 axes");
  expect_tensors_refused({tensor("w", {16, 2}, q8_0)}, "q8_0 has blocks of 32");
  expect_tensors_refused({tensor("w", {SIZE_MAX / 2, 4}, f32)}, "overflows");
  expect_tensors_refused({tensor("w", {17}, f32)}, "is the download complete?");
  expect_tensors_refused({tensor("w", {1}, f32, UINT64_MAX - 31)}, "is the download complete?");
  expect_tensors_refused({tensor("\xff", {1}, f32)}, "is not UTF-8");
  expect_tensors_refused({tensor("w", {1}, f32), tensor("w", {1}, f32, 32)}, "\"w\" twice");
  expect_refused(
      gguf_of({}, {tensor("a", {256}, f32), tensor("b", {256}, f32)}, std::string(1024, 'x')),
      "overlaps another");
}

TEST_F(Gguf, EveryCutIsRefused) { expect_every_cut_refused("a.gguf", good); }

TEST_F(Gguf, DamageIsRefusedOrGivesOnlyBytesOfTheFile) {
  for (const std::string& mutant : mutants_of(good)) {
    const auto tensors = loaded_unless_refused("a.gguf", mutant);
    for (const auto& [name, bytes] : tensors.value_or(BytesByName())) {
      ASSERT_NE(mutant.find(bytes), std::string::npos) << name;
    }
  }
}

}  // namespace
}  // namespace tonnage::test
