// The CRC kernel's arithmetic, lane by lane. tests/contract runs the kernel itself.
#include "cuda/crc_lanes.hpp"

#include <gtest/gtest.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

namespace tonnage::cuda {
namespace {

TEST(CrcLanes, GiveZlibsCrcAtAnyLengthAndAlignment) {
  std::array<std::uint32_t, crc_table_size> table{};
  for (std::uint32_t index = 0; index < crc_table_size; ++index) {
    table.at(index) = crc_table_entry(index);
  }
  std::vector<std::uint32_t> words(300'000);
  std::ranges::generate(words, std::mt19937(1));
  for (const std::uint32_t about : {0, 8, 1020, 2044, 9001, 1 << 20}) {
    for (std::uint32_t size = about; size < about + 9; ++size) {
      for (std::size_t shift = 0; shift < 4; ++shift) {
        const std::byte* const data = reinterpret_cast<const std::byte*>(words.data()) + shift;
        const CrcRange range(data, size);
        std::uint32_t lanes = 0;
        for (std::uint32_t lane = 0; lane < crc_lanes; ++lane) {
          lanes ^= range.of_lane(lane, table.data());
        }
        ASSERT_EQ(range.finish(lanes), crc32_z(0, reinterpret_cast<const Bytef*>(data), size))
            << size << " bytes from " << shift;
      }
    }
  }
}

}  // namespace
}  // namespace tonnage::cuda
