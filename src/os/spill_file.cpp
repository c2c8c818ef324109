#include "os/spill_file.hpp"

#include <cstdlib>
#include <tonnage/interop/sizes.hpp>
#include <vector>

namespace tonnage::os {

File spill(std::uint64_t size,
           const std::function<void(std::span<std::byte> dst, std::uint64_t offset)>& read) {
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "tonnage-XXXXXX";
  if (error) {
    throw SystemError("there is no folder for temporary files; set TMPDIR", error.value());
  }
  Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (file.get() < 0 || unlink(path.c_str()) != 0) {
    fail_at(path, errno, "can't make a temporary file; set TMPDIR");
  }
  const std::string name = checked_name(path);
  std::vector<std::byte> step(256 * detail::kib);
  for (std::uint64_t offset = 0; offset < size; offset += step.size()) {
    step.resize(std::min<std::uint64_t>(step.size(), size - offset));
    read(step, offset);
    for (std::span rest(step); !rest.empty();) {
      const ssize_t count =
          uninterrupted([&] { return write(file.get(), rest.data(), rest.size()); });
      if (count < 0) {
        throw SystemError(name + ": can't write a temporary file", errno);
      }
      rest = rest.subspan(static_cast<std::size_t>(count));
    }
  }
  return {std::move(file), name};
}

}  // namespace tonnage::os
