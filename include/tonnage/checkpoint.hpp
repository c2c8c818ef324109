#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tonnage/array.hpp>
#include <tonnage/copy.hpp>
#include <tonnage/export.hpp>
#include <vector>

namespace tonnage {

namespace io {
struct Contents;
}

using Metadata = std::map<std::string, std::string>;

struct TensorInfo {
  std::string name;
  DType dtype{};
  Shape shape;
  std::size_t nbytes = 0;
  /// Set for a dtype that Tonnage doesn't convert. `dtype` and `shape` then describe its bytes.
  std::optional<Opaque> opaque{};
};

/// Hears how many of the source's bytes are done: first none, last all, and often between. It runs
/// on the calling thread. Returning false ends the call with CancelledError.
using Progress = std::function<bool(std::size_t done, std::size_t total)>;

/// Hears of each tensor in which a float was too large for the float that it became. It runs on
/// the calling thread once all data has moved, before the last call of Progress, and before a save
/// replaces anything.
using OverflowHandler = std::function<void(const std::string& name)>;

struct LoadOptions {
  Device device = Device::cpu();
  /// A float dtype for the float16, bfloat16, float32 and float64 tensors. The others load as
  /// they are, so that indices, masks and quantised weights survive.
  std::optional<DType> dtype{};
  /// Shell patterns, such as "*scale*", of the tensors that `dtype` doesn't apply to.
  std::vector<std::string> keep{};
  /// The stream that the arrays belong to. The load is complete on return either way.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  /// Reads files that aren't cached past the page cache: faster, but the next load is cold too.
  /// A checkpoint larger than the host's memory is always read so.
  bool direct_io = false;
};

/// The indices from `begin` up to `end` on one axis, and all of the other axes. They are those of
/// `TensorInfo::shape`, so they count bytes on the last axis of an opaque tensor.
struct Slice {
  std::size_t axis = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

struct ReadRequest {
  std::string name;
  /// Takes the elements in row-major order, converted to its dtype. A span may be pitched.
  Operand dst;
  /// Without one, the whole tensor.
  std::optional<Slice> slice{};
};

/// As in LoadOptions.
struct ReadOptions {
  /// The read follows this stream's earlier work, and is complete on return.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  bool direct_io = false;
};

struct SaveOptions {
  /// UTF-8. It adds to, and overrides, that of a checkpoint that is being saved.
  Metadata metadata{};
  /// As in LoadOptions.
  std::optional<DType> dtype{};
  std::vector<std::string> keep{};
  /// Writes shards of at most this much data, and their index. A larger tensor gets its own shard.
  std::optional<std::size_t> shard_bytes{};
  /// The save follows this stream's earlier work, and is complete on return.
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  /// Writes safetensors even under a name that stands for another format, such as "model.bin".
  bool any_name = false;
};

/// An open checkpoint. Copies share its files, and calls are safe from any thread.
class TONNAGE_API Checkpoint {
 public:
  /// Takes a safetensors file, an index of shards, a model's folder or a .npy file, and reads and
  /// checks the headers alone. Throws SystemError or FormatError.
  explicit Checkpoint(const std::filesystem::path& path);

  // A move is a copy, so that no handle is ever null.
  Checkpoint(const Checkpoint&) = default;
  Checkpoint& operator=(const Checkpoint&) = default;
  ~Checkpoint() = default;

  /// In the order of their data in the files.
  const std::vector<TensorInfo>& tensors() const& noexcept;
  /// Throws ValueError if there is none of that name.
  const TensorInfo& tensor(std::string_view name) const&;
  const Metadata& metadata() const& noexcept;
  // A temporary gives copies, so that a loop over `Checkpoint(path).tensors()` is safe.
  std::vector<TensorInfo> tensors() const&& { return tensors(); }
  TensorInfo tensor(std::string_view name) const&& { return tensor(name); }
  Metadata metadata() const&& { return metadata(); }
  bool contains(std::string_view name) const noexcept;

  /// Loads every tensor into memory of its own. After an error all of it is freed.
  std::map<std::string, Array> load(const LoadOptions& options = {}) const;

  /// Runs all requests as one job. An unknown name, a range outside a tensor, and a destination
  /// that has the wrong size or overlaps another are refused before anything is written. After a
  /// failed or cancelled read, the destinations hold a part of the data.
  void read(std::span<const ReadRequest> requests, const ReadOptions& options = {}) const;
  void read(std::initializer_list<ReadRequest> requests, const ReadOptions& options = {}) const {
    read(std::span(requests.begin(), requests.size()), options);
  }

  /// Streams the tensors and the metadata to `path`, in bounded memory, as `tonnage::save` does.
  /// `path` may be this checkpoint's own, and this handle goes on reading the old data.
  std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                          const SaveOptions& options = {}) const;

 private:
  std::shared_ptr<const io::Contents> contents_;
};

/// Opens a checkpoint and loads all of it.
TONNAGE_API std::map<std::string, Array> load(const std::filesystem::path& path,
                                              const LoadOptions& options = {});

/// Writes arrays from any devices as safetensors, or one array as .npy if `path` ends so. Until
/// the new checkpoint is whole and on the disk, `path` opens the old one, whatever goes wrong.
/// Returns the files that it wrote; the last is the one to open.
TONNAGE_API std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                                    const std::map<std::string, Array>& arrays,
                                                    const SaveOptions& options = {});

}  // namespace tonnage
