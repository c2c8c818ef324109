#include <bit>
#include <cmath>

#include "support/oracle.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

TEST(Oracle, AgreesWithEveryListedCase) {
  std::size_t count = 0;
  for (const DType from : all_dtypes) {
    for (const DType to : all_dtypes) {
      const Cases cases = listed_cases(to, from);
      Bytes actual(cases.expected.size());
      for (std::size_t index = 0; index < cases.size(); ++index, ++count) {
        convert_by_the_rules(&actual[index * element_size(to)], to,
                             &cases.input[index * element_size(from)], from);
      }
      EXPECT_TRUE(cases.match(actual));
    }
  }
  EXPECT_EQ(count, 12'091);
}

TEST(EveryPairOfScalars, ConvertsByTheRules) {
  for_every_pair([](const Cases& cases) {
    Bytes actual(cases.expected.size());
    for (std::size_t index = 0; index < cases.size(); ++index) {
      const Scalar value(cases.from, &cases.input[index * element_size(cases.from)]);
      std::memcpy(&actual[index * element_size(cases.to)], value.to(cases.to).data(),
                  element_size(cases.to));
    }
    EXPECT_TRUE(cases.match(actual));
  });
}

TEST(Cast, RoundsOnce) {
  EXPECT_EQ(cast<Float16>(63343.99805).bits, 0x7BBB);
  EXPECT_EQ(cast<BFloat16>(16842753).bits, 0x4B81);
}

TEST(Cast, KeepsNansAndSubnormals) {
  EXPECT_TRUE(std::isnan(cast<float>(cast<BFloat16>(std::bit_cast<float>(0x7F800001)))));
  EXPECT_EQ(cast<Float16>(std::bit_cast<float>(0x33000001)).bits, 0x0001);
}

TEST(Cast, Saturates) {
  EXPECT_EQ(cast<int>(cast<Float8E4M3FN>(465)), 448);
  EXPECT_EQ(cast<std::int32_t>(INFINITY), 2147483647);
  EXPECT_EQ(cast<std::uint8_t>(-3.5), 0);
}

TEST(Cast, TakesAnyByteButZeroAsTrue) {
  const std::array<std::uint8_t, 4> bytes{0, 1, 2, 255};
  const Storage flags(Span(bytes.data(), 4, DType::bool_), DType::bool_);
  EXPECT_THAT(values_of<float>(flags), testing::ElementsAre(0, 1, 1, 1));
  EXPECT_TRUE(cast<bool>(flags.get(2)));
}

}  // namespace
}  // namespace tonnage::test
