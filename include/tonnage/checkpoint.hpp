#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tonnage/array.hpp>
#include <tonnage/export.hpp>
#include <vector>

namespace tonnage {

struct TensorInfo {
  std::string name;
  DType dtype{};
  Shape shape;
  std::size_t nbytes = 0;
};

struct LoadOptions {
  Device device = Device::cpu();
  /// A float dtype for the float16, bfloat16, float32 and float64 tensors. The others load as
  /// they are, so that indices, masks and quantised weights survive.
  std::optional<DType> dtype{};
  /// Shell patterns, such as "*scale*", of the tensors that `dtype` doesn't apply to.
  std::vector<std::string> keep{};
  /// The stream that the arrays belong to. The load is complete on return either way.
  Stream stream{};
};

/// An open safetensors file. Copies share the file, and calls are safe from any thread.
class TONNAGE_API Checkpoint {
 public:
  /// Reads and checks the header alone. Throws SystemError or FormatError.
  explicit Checkpoint(const std::filesystem::path& path);

  // A move is a copy, so that no handle is ever null.
  Checkpoint(const Checkpoint&) = default;
  Checkpoint& operator=(const Checkpoint&) = default;
  ~Checkpoint() = default;

  /// In the order of their data in the file.
  const std::vector<TensorInfo>& tensors() const& noexcept;
  const std::map<std::string, std::string>& metadata() const& noexcept;
  // A temporary gives copies, so that a loop over `Checkpoint(path).tensors()` is safe.
  std::vector<TensorInfo> tensors() const&& { return tensors(); }
  std::map<std::string, std::string> metadata() const&& { return metadata(); }

  /// Loads every tensor into memory of its own. After an error all of it is freed.
  std::map<std::string, Array> load(const LoadOptions& options = {}) const;

 private:
  struct Body;
  std::shared_ptr<const Body> body_;
};

/// Opens a checkpoint and loads all of it.
TONNAGE_API std::map<std::string, Array> load(const std::filesystem::path& path,
                                              const LoadOptions& options = {});

}  // namespace tonnage
