// Pickles, and both forms of PyTorch's files. The opcodes are those that pickletools documents.
#include "formats/pickle.hpp"

#include <utility>

#include "support/damage.hpp"
#include "support/storages.hpp"
#include "support/zip.hpp"

namespace tonnage::test {
namespace {

using namespace std::string_literals;

class Pickles : public testing::Test {
 protected:
  using Kind = formats::Pickle::Kind;

  /// Gives the parser one byte at a time.
  static formats::PickleValue parse(formats::Pickle& pickle, const std::string& input) {
    std::size_t next = 0;
    return pickle.load([&] { return input.substr(std::min(next++, input.size()), 1); });
  }

  static std::string str(const std::string& text) {
    return 'X' + fields_of(static_cast<std::uint32_t>(text.size())) + text;
  }
  static std::string integer(std::int32_t number) { return 'J' + fields_of(number); }
  static std::string dict(const std::string& entries) { return "}(" + entries + 'u'; }

  static std::string tuple(const std::vector<std::int32_t>& numbers) {
    std::string text = "(";
    for (const std::int32_t number : numbers) {
      text += integer(number);
    }
    return text + 't';
  }

  /// A view of the one storage, whose bytes are `stored`.
  static std::string tensor(std::int32_t offset, const std::vector<std::int32_t>& shape,
                            const std::vector<std::int32_t>& strides) {
    return "ctorch._utils\n_rebuild_tensor_v2\n((" + str("storage") + "ctorch\nByteStorage\n" +
           str("0") + str("cpu") + "K\6NtQ" + integer(offset) + tuple(shape) + tuple(strides) +
           "\x89}tR";
  }

  static std::string module(const std::string& attributes) {
    return "cmodels\nNet\n)\x81" + dict(attributes) + 'b';
  }

  static std::string zipped(const std::string& object, BytesByName entries = {}) {
    entries.insert({{"a/data.pkl", "\x80\2" + object + '.'}, {"a/data/0", stored}});
    return zip_of(entries, false);
  }

  static std::string in_old_form(const std::string& object,
                                 const std::string& keys = ']' + str("0") + 'a') {
    return "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}.\x80\2" +
           object + ".\x80\2" + keys + '.' + fields_of(UINT64_C(6)) + stored;
  }

  std::filesystem::path file(std::string_view contents) const {
    return folder.write("a.pt", contents);
  }

  void expect_refused(std::string_view contents, const std::string& cause) const {
    const auto path = file(contents);
    expect_malformed(path, path, cause);
  }

  static constexpr const char* stored = "ABCDEF";
  const std::string whole = tensor(0, {6}, {1});
  const std::string good = dict(str("w") + whole + "q\1" + str("step") + "K\7" + str("views") +
                                "](" + tensor(0, {3, 2}, {1, 3}) + tensor(4, {2}, {0}) + "h\1e");
  TemporaryFolder folder;
};

TEST_F(Pickles, ValuesAreReadAsData) {
  formats::Pickle pickle;
  // pickle.dumps([-2, 2**40, 2**70, "é", b"x", True, None, {300: len}], 4)
  const std::string input =
      "\x80\4\x95\x41\0\0\0\0\0\0\0]\x94("
      "J\xfe\xff\xff\xff\x8a\6\0\0\0\0\0\1\x8a\x09\0\0\0\0\0\0\0\0"
      "@\x8c\2é\x94\x43\1x\x94\x88N}\x94M,\1\x8c\x08"
      "builtins\x94\x8c\3len\x94\x93\x94se."s;
  const auto& items = pickle.items(parse(pickle, input + "more"));
  ASSERT_EQ(items.size(), 8U);
  EXPECT_EQ(items[0].number, -2);
  EXPECT_EQ(items[1].number, INT64_C(1) << 40);
  EXPECT_EQ(items[2].kind, Kind::other_number);
  EXPECT_EQ(pickle.text(items[3]), "é");
  EXPECT_EQ(items[4].kind, Kind::bytes);
  EXPECT_EQ(items[5].kind, Kind::boolean);
  EXPECT_EQ(items[6].kind, Kind::none);
  EXPECT_EQ(pickle.container(items[7]).entries.at(0).number, 300);
  EXPECT_EQ(pickle.global(pickle.container(items[7]).entries.at(1)), "builtins.len");
  EXPECT_EQ(pickle.parsed(), input);
}

TEST_F(Pickles, ABadPickleIsRefused) {
  const auto expect_unparsed = [](const std::string& input, const std::string& cause) {
    formats::Pickle pickle;
    EXPECT_THAT([&] { parse(pickle, input); }, fails_with<FormatError>(cause));
  };
  expect_unparsed("\x80\6N.", "the unknown protocol 6");
  expect_unparsed("I1\n.", "the opcode 0x49");
  expect_unparsed("N", "stops short");
  expect_unparsed(".", "takes a value that it hasn't made");
  expect_unparsed("N(\x85.", "takes a value that it hasn't made");
  expect_unparsed("Nt.", "lacks a mark");
  expect_unparsed("NNa.", "adds to a value that can't take that");
  expect_unparsed("}Nb.", "adds to a value that can't take that");
  expect_unparsed("}(Nu.", "a key with no value");
  expect_unparsed("h\1.", "recalls a value that it hasn't made");
  expect_unparsed("Nr\xff\xff\xff\x7f.", "out of order");
  expect_unparsed("N)R.", "a call with no function");
  expect_unparsed("ca\nb\nNR.", "or no arguments");
  expect_unparsed("NN\x93.", "a global with no name");
  expect_unparsed("ca\n" + std::string(1001, 'b') + "\n.", "limit of 1000 characters");
  expect_unparsed("\x8d" + fields_of(UINT64_MAX), "limit of 100 MB");
  for (const char* text : {"\x80", "\xc3", "\xc3(", "\xc0\x80", "\xf4\x90\x80\x80", "\xff"}) {
    expect_unparsed(str(text) + '.', "a text that is not UTF-8");
  }
  std::string globals;
  for (int number = 0; number <= 10'000; ++number) {
    globals += "ca\n" + std::to_string(number) + '\n';
  }
  expect_unparsed(globals, "limit of 10000 globals");
}

TEST_F(Pickles, BothFormsListViewsByTheirPaths) {
  for (const std::string& contents : {zipped(good), in_old_form(good)}) {
    EXPECT_EQ(loaded_bytes(file(contents)),
              (BytesByName{
                  {"w", stored}, {"views.0", "ADBECF"}, {"views.1", "EE"}, {"views.2", stored}}));
  }
}

TEST_F(Pickles, ABadTensorIsRefused) {
  expect_refused(zipped(tensor(1, {6}, {1})), "lies outside its storage");
  expect_refused(zipped(tensor(0, {2, 2}, {5, 1})), "lies outside its storage");
  expect_refused(zipped(tensor(0, {INT32_MAX}, {INT32_MAX})), "lies outside its storage");
  expect_refused(zipped(tensor(5, {2}, {-1})), "no whole number");
  expect_refused(zipped(tensor(0, {2, 3}, {1})), "but the strides");
  expect_refused(zipped(with_replaced(whole, "NtQ", "Nt")), "has no storage");
  expect_refused(zipped(with_replaced(whole, "\x89}", "\x89")), "its arguments don't fit");
}

TEST_F(Pickles, ABadStorageOrRecordIsRefused) {
  expect_refused(zipped(with_replaced(whole, "Byte", "Bite")), "the unknown class");
  expect_refused(zipped(with_replaced(whole, "K\6N", "NN")), "that is no storage");
  expect_refused(zipped(with_replaced(whole, "K\6N", integer(-1) + 'N')), "claims -1 elements");
  expect_refused(zipped(with_replaced(good, "K\6N", "K\7N")), "declared with two sizes");
  expect_refused(zipped(with_replaced(whole, str("0"), str("1"))), "has no entry");
  expect_refused(zipped(whole, {{"a/data/0", "ABC"}}), "needs 6 bytes, but its entry has 3");
  expect_refused(zipped(whole, {{"a/byteorder", "middle"}}), "no known PyTorch writes");
  expect_refused(zipped(whole, {{"a/version", "x\n"}}), "no known PyTorch writes");
  expect_refused(with_replaced(in_old_form(whole), "\xe9\3", "\xe8\3"), "version is not 1001");
  expect_refused(in_old_form(whole, "]"), "the file doesn't list it");
  expect_refused(in_old_form(whole, ']' + str("1") + 'a'), "doesn't declare storage \"1\"");
  expect_refused(with_replaced(in_old_form(whole), ".\6", ".\5"), "has 5 elements");
}

TEST_F(Pickles, OnlyAConversionChecksTheCrcs) {
  for (const auto& [from, to] : BytesByName{{stored, "abcdef"}, {"step", "stop"}}) {
    const Checkpoint checkpoint(file(with_replaced(zipped(good), from, to)));
    EXPECT_EQ(checkpoint.load().size(), 4U);
    EXPECT_THAT([&] { checkpoint.save(folder.path() / "b.safetensors"); },
                fails_with<FormatError>("its CRC is wrong"));
    EXPECT_EQ(folder.entries(), std::vector<std::string>{"a.pt"});
  }
}

TEST_F(Pickles, WhatCannotBeListedBlocksOnlyItself) {
  // Twenty lists, each of which holds a tensor and all twenty.
  std::string clique;
  std::string all;
  for (char list = 1; list <= 20; ++list) {
    clique += "]q"s + list + '0';
    all += "h"s + list;
  }
  for (char list = 1; list <= 20; ++list) {
    clique.append("h"s + list).append("(").append(whole).append(all).append(list < 20 ? "e0" : "e");
  }
  for (const auto& [odd, cause] :
       BytesByName{{clique, "a cycle that is repeated past the limit"},
                   {whole + std::string(300, '\x85'), "nested more than 200 deep"},
                   {tensor(0, {1 << 30, 1 << 30}, {0, 0}), "repeat their storages"},
                   {tensor(0, {1 << 30, 1 << 30, 1 << 30}, {0, 0, 0}), "overflows"},
                   {"cos\nsystem\n)R", "only running its code"}}) {
    const std::string contents = zipped(dict(str("odd") + odd + str("m") + dict(str("w") + whole)));
    expect_refused(contents, cause);
    EXPECT_EQ(loaded_bytes(file(contents), {.key = "m"}), (BytesByName{{"w", stored}}));
  }
  EXPECT_EQ(loaded_bytes(file(zipped("]q\1(h\1" + whole + 'e'))), (BytesByName{{"1", stored}}));
}

TEST_F(Pickles, AModuleListsItsStateDict) {
  const std::string child =
      module(str("_parameters") + '}' + str("_modules") + '}' + str("_buffers") +
             dict(str("mean") + whole + str("grid") + whole) + str("_non_persistent_buffers_set") +
             "c__builtin__\nset\n]" + str("grid") + "a\x85R");
  const std::string parent =
      module(str("stride") + whole + str("_parameters") + dict(str("w") + whole) + str("_buffers") +
             '}' + str("_modules") + dict(str("a") + child + "q\1" + str("b") + "h\1"));
  EXPECT_EQ(loaded_bytes(file(zipped(parent)), {.skip_objects = true}),
            (BytesByName{{"w", stored}, {"a.mean", stored}, {"b.mean", stored}}));
}

TEST_F(Pickles, EveryCutIsRefused) {
  expect_every_cut_refused("a.pt", in_old_form(good));
  expect_every_cut_refused("a.pt", zipped(whole));
}

TEST_F(Pickles, DamageIsRefusedOrGivesOnlyBytesOfTheStorage) {
  // A stride of 0 lets a view have any length, so this length gets only one byte.
  const std::string small = with_replaced(good, tuple({2}) + tuple({0}), "K\2\x85K\0\x85"s);
  for (const std::string& mutant : mutants_of(small, 2000)) {
    const auto tensors = loaded_unless_refused("a.pt", zipped(mutant));
    for (const auto& [name, bytes] : tensors.value_or(BytesByName())) {
      ASSERT_EQ(bytes.find_first_not_of(stored), std::string::npos) << name;
    }
  }
}

}  // namespace
}  // namespace tonnage::test
