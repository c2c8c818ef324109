// The steps of a load, for a binding that allocates the destinations itself, or shares the reading
// among processes.
#pragma once

#include <map>
#include <span>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/conversion_losses.hpp>
#include <tonnage/interop/loading.hpp>
#include <vector>

namespace tonnage::detail {

/// `count` indices on one axis, `step` apart.
struct Steps {
  std::size_t begin;
  std::size_t count;
  std::size_t step;
};

/// A read of only these indices on the first axes. Its `rows` picks among those.
struct BoxRequest {
  ReadRequest request;
  std::vector<Steps> box;
};

/// A PyTorch file, as a checkpoint whose tensors are its storages, and the pickle that refers to
/// them.
struct PickledStorages {
  Checkpoint storages;
  std::string pickle;
  /// All that the pickle names, such as "collections.OrderedDict".
  std::vector<std::string> globals;
  /// The byte after the last that belongs to it.
  std::uint64_t end;
  // For each storage: its key in the pickle, the device that it was saved from, and what it
  // becomes.
  std::vector<std::string> keys{};
  std::vector<std::string> locations{};
  std::vector<DType> dtypes{};
};

/// Dtypes, losses and mapped arrays come one for each of the checkpoint's tensors.
struct TONNAGE_API CheckpointAccess {
  static const std::shared_ptr<const checkpoint::Contents>& contents_of(
      const Checkpoint& checkpoint) {
    return checkpoint.contents_;
  }

  /// As the option `only`. A pattern that matches nothing is a ValueError, or with `force` a
  /// warning.
  static Checkpoint select(Checkpoint checkpoint, const std::vector<std::string>& only, bool force,
                           const WarningHandler& on_warning);
  /// As the option `dequantize`.
  static Checkpoint decode(const Checkpoint& checkpoint);
  /// `dtype` and `keep` are a load's, and apply to a storage if they do to all of its tensors.
  static PickledStorages open_storages(const std::filesystem::path& path,
                                       std::optional<DType> dtype,
                                       const std::vector<std::string>& keep);
  /// The ranges of a file that each hold what torch.save makes of one tensor. A tensor's name is
  /// its range's offset. A range that holds anything but a plain tensor is left out.
  static Checkpoint open_embedded(
      const std::filesystem::path& path,
      std::span<const std::pair<std::uint64_t, std::uint64_t>> offsets_and_sizes);
  /// What a load of all the tensors reads of the files.
  static std::size_t stored_bytes(const Checkpoint& checkpoint);
  /// True even if the entry for it is empty.
  static bool has_metadata(const Checkpoint& checkpoint);
  /// The files' sizes and times of change, when they were opened.
  static std::string stamp(const Checkpoint& checkpoint);

  /// As `Checkpoint::load`, in the order of the files.
  static std::vector<Item> load_in_order(const Checkpoint& checkpoint, const LoadOptions& options);

  /// What a load makes of each tensor.
  static std::vector<DType> plan_dtypes(const Checkpoint& checkpoint, std::optional<DType> dtype,
                                        const std::vector<std::string>& keep);
  /// For each tensor whose memory a load shares with an earlier one's, the number of that one.
  static std::map<std::size_t, std::size_t> ties(const Checkpoint& checkpoint,
                                                 std::span<const DType> dtypes);
  /// Throws OutOfMemoryError for a load to the host that can't fit.
  static void require_room(const Checkpoint& checkpoint, const LoadPlan& plan);
  /// The arrays that the option `mmap` can give without a copy.
  static std::vector<std::optional<Array>> map(const Checkpoint& checkpoint,
                                               std::span<const DType> dtypes);

  /// Checks the CRCs that a load of these tensors would, where no one process reads them whole.
  /// Throws FormatError.
  static void check(const Checkpoint& checkpoint, std::span<const std::size_t> tensors);

  /// As `Checkpoint::read`.
  static void read_boxes(const Checkpoint& checkpoint, std::span<const BoxRequest> requests);

  /// As `Checkpoint::read`. The losses of several reads combine with `|=`.
  static std::vector<ConversionLosses> read_watched(const Checkpoint& checkpoint,
                                                    std::span<const ReadRequest> requests,
                                                    const ReadOptions& options);

  /// Throws ValueError, or tells `on_overflow`, if the conversion has damaged a tensor.
  static void check_losses(const Checkpoint& checkpoint, std::span<const DType> dtypes,
                           std::span<const ConversionLosses> losses,
                           const OverflowHandler& on_overflow);
};

/// As the public call. It also lists the tensors, if the checkpoint opens.
TONNAGE_API LoadJob load_async(const std::filesystem::path& path, const LoadOptions& options,
                               std::vector<TensorInfo>& tensors);

/// Whether `path` has that variant.
TONNAGE_API bool has_variant(const std::filesystem::path& path, const std::string& variant);

/// Throws ValueError if a pattern in `keep` matches no tensor, or with `force` only warns. `file`
/// starts the message.
TONNAGE_API void check_keep(const std::string& file, std::span<const TensorInfo> tensors,
                            const std::vector<std::string>& keep, bool force,
                            const WarningHandler& on_warning);

}  // namespace tonnage::detail
