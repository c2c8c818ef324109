#include "support/files.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <tonnage/checkpoint.hpp>

namespace tonnage::test {

namespace fs = std::filesystem;

TemporaryFolder::TemporaryFolder(const fs::path& parent) {
  std::string name = parent / "tonnage-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw SystemError(name, errno);
  }
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code error;
  fs::remove_all(path_, error);
  EXPECT_FALSE(error) << error.message();
}

fs::path TemporaryFolder::write(const std::string& name, std::string_view contents) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream file(path_ / name, std::ios::binary);
  EXPECT_TRUE(file << contents << std::flush) << name;
  return path_ / name;
}

std::vector<std::string> TemporaryFolder::entries() const {
  std::vector<std::string> names;
  for (const fs::path& entry : fs::recursive_directory_iterator(path_)) {
    names.push_back(entry.lexically_relative(path_));
  }
  std::sort(names.begin(), names.end());
  return names;
}

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

std::string safetensors_with_header(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length))
      .append(header)
      .append(data);
}

std::string safetensors_of(const std::vector<Tensor>& tensors, std::size_t misalignment) {
  auto header = nlohmann::json::object();
  std::string data;
  for (const Tensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
    data += text_of(tensor.data);
  }
  std::string text = header.dump();
  text.append(8 - text.size() % 8 + misalignment, ' ');
  return safetensors_with_header(text, data);
}

std::string npy_with_header(std::string_view header, std::string_view data, int version) {
  const std::size_t length = header.size();
  return (std::string("\x93NUMPY") + static_cast<char>(version) + '\0')
      .append(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4)
      .append(header)
      .append(data);
}

std::string_view text_of(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void expect_malformed(const fs::path& path, const fs::path& file, const std::string& cause) {
  using testing::HasSubstr;
  const std::size_t descriptors = open_descriptors();
  EXPECT_THAT([&] { load(path); }, testing::ThrowsMessage<FormatError>(testing::AllOf(
                                       testing::StartsWith(file.string() + ": "), HasSubstr(cause),
                                       testing::Not(HasSubstr("\n")))));
  EXPECT_EQ(open_descriptors(), descriptors);
}

std::size_t open_descriptors() {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator("/proc/self/fd"), {}));
}

}  // namespace tonnage::test
