#include <gmock/gmock.h>

#include <tonnage/interop/urls.hpp>

namespace tonnage::detail {
namespace {

TEST(Urls, StartWithAScheme) {
  for (const char* const url : {"s3://b/k", "hf://o/n", "gs://b", "HTTPS://host/", "s3:/b"}) {
    EXPECT_TRUE(is_url(url)) << url;
  }
  for (const char* const path : {"", "c:/b", "s3", "./s3://b", "://b", "a/b://c", "org/name"}) {
    EXPECT_FALSE(is_url(path)) << path;
  }
}

TEST(Urls, AreShownWithoutTheirSecrets) {
  EXPECT_EQ(shown("https://host:8443/a@b?Signature=x#y"), "https://host:8443/a@b");
  EXPECT_EQ(shown("https://me:word@host/a"), "https://host/a");
  EXPECT_EQ(shown("https://me:wo/rd@host/a"), "https://host/a");
  EXPECT_EQ(shown("https://me:wo?rd@host/a"), "https://...");
  EXPECT_EQ(shown("http://[::1]:80/a"), "http://[::1]:80/a");
  EXPECT_EQ(shown("s3://key:se/cret@bucket/why?"), "s3://bucket/why?");
  EXPECT_EQ(shown("hf://org/name@main/a"), "hf://org/name@main/a");
  EXPECT_EQ(shown("folder/why?"), "folder/why?");
}

}  // namespace
}  // namespace tonnage::detail
