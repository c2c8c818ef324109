#include "encodings/table.hpp"

#include <set>
#include <string>

#include "encodings/codecs.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

TEST(Encodings, EachDTypeHasItsPlainRow) {
  for (const DType dtype : all_dtypes) {
    const Encoding& encoding = Encoding::of(dtype);
    EXPECT_TRUE(encoding.is_plain && encoding.dtype == dtype) << name(dtype);
    EXPECT_EQ(Encoding::find(name(dtype)), &encoding);
  }
  EXPECT_EQ(std::ranges::count(Encoding::all(), true, &Encoding::is_plain), std::ssize(all_dtypes));
}

TEST(Encodings, NoTwoRowsShareANameOrAnId) {
  for (const auto column : {&Encoding::name, &Encoding::safetensors_name, &Encoding::torch_name}) {
    std::set<std::string_view> seen;
    for (const Encoding& encoding : Encoding::all()) {
      EXPECT_TRUE((encoding.*column).empty() || seen.insert(encoding.*column).second)
          << encoding.name;
    }
  }
  std::set<std::uint32_t> types;
  for (const Encoding& encoding : Encoding::all()) {
    EXPECT_TRUE(!encoding.gguf_type || types.insert(*encoding.gguf_type).second) << encoding.name;
  }
}

template <detail::Codec C>
struct NumbersInBlock {
  static constexpr std::size_t value = [] {
    if constexpr (detail::codecs::has_blocks<C>) {
      return detail::codecs::Block<C>::numbers;
    } else {
      return 0;
    }
  }();
};

TEST(Encodings, EachCodecHasTheBlocksOfItsRow) {
  constexpr auto numbers = detail::codecs::codec_table<NumbersInBlock>();
  for (const Encoding& encoding : Encoding::all()) {
    if (encoding.codec) {
      EXPECT_EQ(numbers.at(static_cast<std::size_t>(*encoding.codec)), encoding.block_numbers)
          << encoding.name;
    }
  }
}

TEST(Encodings, AnArrayTakesAnyRow) {
  for (const Encoding& encoding : Encoding::all()) {
    const Shape numbers{3, 2 * encoding.block_numbers};
    const Storage bytes(6 * encoding.block_elements * element_size(encoding.dtype), DType::uint8);
    const Array array = Array(bytes, numbers, encoding).clone().to(encoding.dtype);
    EXPECT_EQ(&array.encoding(), &encoding);
    EXPECT_EQ(array.shape(), (Shape{3, 2 * encoding.block_elements}));
    EXPECT_EQ(array.shape_of_numbers(), numbers);
    EXPECT_EQ(array.opaque(), encoding.is_plain
                                  ? std::nullopt
                                  : std::optional(Opaque{std::string(encoding.name), numbers}));
  }
}

TEST(Encodings, OnlyPlainOnesConvert) {
  EXPECT_EQ(Encoding::of(DType::int8).converted_to(DType::float16).name, "float16");
  EXPECT_EQ(Encoding::carried("q4_k").converted_to(DType::uint8).name, "q4_k");
  EXPECT_THAT([] { Encoding::carried("q4_k").converted_to(DType::float16); },
              fails_with<TypeError>("only dequantize gives its numbers"));
}

}  // namespace
}  // namespace tonnage::test
