#include "os/pages.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace tonnage::os {
namespace {

TEST(Prefault, ChangesNoByte) {
  using detail::page_bytes;
  const OwnedPages page(reserve_pages(page_bytes));
  ASSERT_TRUE(commit_pages(page.get(), page_bytes / 2));
  std::byte* const data = page.get();
  data[page_bytes / 4] = std::byte{7};
  prefault(data + 3, page_bytes / 2 - 3);
  prefault(data + page_bytes / 2 - 1, 1);
  EXPECT_EQ(data[page_bytes / 4], std::byte{7});
  EXPECT_EQ(std::count(data, data + page_bytes / 2, std::byte{0}), page_bytes / 2 - 1);
}

}  // namespace
}  // namespace tonnage::os
