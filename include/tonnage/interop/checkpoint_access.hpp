// What a binding needs to rebuild a PyTorch file's object, or to share a load among processes.
#pragma once

#include <span>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/conversion_losses.hpp>
#include <tonnage/loader.hpp>
#include <variant>
#include <vector>

namespace tonnage::detail {

/// A PyTorch file, as a checkpoint whose tensors are its storages, and the pickle that refers to
/// them.
struct PickledStorages {
  Checkpoint storages;
  std::string pickle;
  /// All that the pickle names, such as "collections.OrderedDict".
  std::vector<std::string> globals;
  /// The byte after the last that belongs to it.
  std::uint64_t end;
  /// False for the format from before zip.
  bool is_zip;
  // For each storage: its key in the pickle, the device that it was saved from, and what it
  // becomes.
  std::vector<std::string> keys{};
  std::vector<std::string> locations{};
  std::vector<DType> dtypes{};
};

struct TONNAGE_API CheckpointAccess {
  static const std::shared_ptr<const checkpoint::Contents>& contents_of(
      const Checkpoint& checkpoint) {
    return checkpoint.contents_;
  }
  static Checkpoint checkpoint_of(std::shared_ptr<const checkpoint::Contents> contents) {
    return Checkpoint(std::move(contents));
  }

  /// `dtype` and `keep` are a load's, and apply to a storage if they do to all of its tensors.
  static PickledStorages open_storages(const std::filesystem::path& path,
                                       std::optional<DType> dtype,
                                       const std::vector<std::string>& keep,
                                       const Remote& remote = {});
  static PickledStorages open_storages(const Source& source, std::optional<DType> dtype,
                                       const std::vector<std::string>& keep);
  /// Opens a distributed checkpoint as if its index at `path` held these bytes. A rank of a large
  /// job describes only its own shards so, and doesn't pay for the others. What isn't a plain
  /// tensor is left out.
  static Checkpoint open_with_index(const std::filesystem::path& path, std::string index,
                                    const Remote& remote = {});

  // The steps of a load in which each process reads a share of the bytes. Dtypes and losses come
  // one for each of the checkpoint's tensors.

  /// Throws OutOfMemoryError for a load to the host that can't fit.
  static void require_room(const Checkpoint& checkpoint, std::span<const LoadRequest> requests,
                           Device device);
  /// Does `Checkpoint::read`. The losses of several reads combine with `|=`.
  static std::vector<ConversionLosses> read_watched(const Checkpoint& checkpoint,
                                                    std::span<const ReadRequest> requests,
                                                    ReadOptions options);
  /// Checks the CRCs that a load of these tensors would. Throws FormatError.
  static void check(const Checkpoint& checkpoint, std::span<const std::size_t> tensors);
  /// Throws ValueError, or tells `on_overflow`, if the conversion has damaged a tensor.
  static void check_losses(const Checkpoint& checkpoint, std::span<const DType> dtypes,
                           std::span<const ConversionLosses> losses,
                           const OverflowHandler& on_overflow);
};

/// What `Checkpoint::load` gives, without the cost of sorting by name: the tensors that the options
/// select, and an array for each.
TONNAGE_API std::pair<Checkpoint, std::vector<Array>> load_in_order(const Checkpoint& checkpoint,
                                                                    const LoadOptions& options);

/// As the public call. It also lists the tensors, if the checkpoint opens. If it `packs`, they are
/// those of `list_packed`.
TONNAGE_API LoadJob load_async(const std::variant<std::filesystem::path, Source>& from,
                               const LoadOptions& options, bool packs,
                               std::vector<TensorInfo>& tensors);

/// Whether `path` has that variant.
TONNAGE_API bool has_variant(const std::filesystem::path& path, const std::string& variant,
                             const Remote& remote = {});

/// Throws ValueError if a pattern in `keep` matches no tensor, or with `force` only warns. `file`
/// starts the message.
TONNAGE_API void check_keep(const std::string& file, std::span<const TensorInfo> tensors,
                            const std::vector<std::string>& keep, bool force,
                            const WarningHandler& on_warning);

}  // namespace tonnage::detail
