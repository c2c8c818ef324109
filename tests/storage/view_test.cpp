#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;

std::vector<int> in_order(const View& view) {
  std::vector<int> values(view.size());
  copy(Span(values.data(), values.size()), view);
  return values;
}

TEST(View, SlicesTurnsFlipsAndRepeats) {
  const View matrix(TypedStorage<int>({0, 1, 2, 3, 4, 5}), Layout::row_major({2, 3}));
  EXPECT_THAT(in_order(matrix.permute({1, 0})), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(in_order(matrix.slice(1, 0, 3, 2).flip(0)), ElementsAre(3, 5, 0, 2));
  EXPECT_THAT(in_order(matrix.slice(1, 1, 2).broadcast({1, 2, 2})), ElementsAre(1, 1, 4, 4));
  EXPECT_THAT(in_order(matrix.slice(0, 2, 2)), ElementsAre());
}

TEST(View, RefusesWhatLiesOutsideItsMemory) {
  const TypedStorage<int> storage({0, 1, 2, 3});
  EXPECT_THAT([&] { View(storage, {{3, 2}}); }, fails_with<IndexError>("doesn't fit"));
  EXPECT_THAT([&] { View(storage, {{3, -1}}, 1); }, fails_with<IndexError>("doesn't fit"));
  EXPECT_THAT([&] { View(storage, {{3, PTRDIFF_MIN}}); }, fails_with<ValueError>("overflow"));
  const View matrix(storage, Layout::row_major({2, 2}));
  EXPECT_THAT([&] { matrix.slice(0, 1, 3); }, fails_with<IndexError>("no range"));
  EXPECT_THAT([&] { matrix.permute({0, 0}); }, fails_with<IndexError>("not an order"));
  EXPECT_THAT([&] { matrix.flip(2); }, fails_with<IndexError>("no axis"));
  EXPECT_THAT([&] { matrix.broadcast({2, 3}); }, fails_with<ValueError>("broadcast"));
}

TEST(View, APartOfACarriedTensorKeepsItsEncoding) {
  const TemporaryFolder folder;
  const Checkpoint checkpoint(
      folder.write("a.safetensors", safetensors_of({{"x", "F4", {3, 4}, random_bytes(6)}})));
  const Array rows = checkpoint.read("x", {.slice = Slice{0, 1, 3}});
  EXPECT_EQ(rows.opaque(), (Opaque{"F4", {2, 4}}));
  EXPECT_THAT(
      [&] {
        checkpoint.read("x", {.dtype = DType::float32, .slice = Slice{0, 1, 3}});
      },
      fails_with<TypeError>("F4"));
  const auto path = folder.path() / "b.safetensors";
  save(path, std::map<std::string, View>{{"x", View(rows).slice(1, 1, 2)}});
  EXPECT_EQ(Checkpoint(path).tensor("x").opaque(), (Opaque{"F4", {2, 2}}));
  EXPECT_THAT([&] { View(rows).permute({1, 0}); }, fails_with<ValueError>("blocks of F4"));
}

TEST(View, NumbersNeverBecomeTheBytesOfACarriedEncoding) {
  const Array scales = Array::from_bytes(TypedStorage<std::uint8_t>({7, 7}), {"F8_E8M0", {2}});
  EXPECT_THAT([&] { copy(scales, TypedStorage<float>({1, 2})); }, fails_with<TypeError>("F8_E8M0"));
  EXPECT_THAT([&] { fill(View(scales), 1.0); }, fails_with<TypeError>("F8_E8M0"));
  EXPECT_TRUE(holds_only(scales, 7));
}

}  // namespace
}  // namespace tonnage::test
