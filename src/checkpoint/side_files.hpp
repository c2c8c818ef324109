// The files that make a checkpoint a model: its config, its tokenizer and the like.
//
// A save from a model's folder to a folder takes them along, so that `from_pretrained` opens the
// result as it is. It leaves out other copies of the weights, which would be stale, and
// links that lead out of the folder, as the result is often published.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/replacement.hpp"

namespace tonnage::checkpoint {

/// Whether an entry beside the checkpoint `name` holds that model's weights, in any format.
bool is_copy_of_weights(const std::string& entry, const Name& name);

class SideFiles {
 public:
  struct Weights {
    /// Before any is quantised.
    std::span<const TensorInfo> tensors;
    /// What the option `dtype` makes of each.
    std::span<const DType> dtypes;
    /// The JSON for the config, if the save quantises.
    std::string_view quantization;
  };

  /// Lists what there is to write, and writes nothing. `source` may be null. Throws ValueError if a
  /// file of the user's would be replaced, and `plan` replaces no checkpoint that it belongs to.
  /// Also throws if the save would leave a config that misdescribes `weights`.
  SideFiles(const Contents* source, const Target& target, const Replacement& plan,
            const SaveRequest& options, const Weights& weights);
  /// The same for a pipeline's `subfolder` that has no weights, or if that is empty for its own
  /// folder, whose index is then written last.
  SideFiles(const Contents& pipeline, const std::string& subfolder, const Target& target,
            bool may_replace);

  bool copies(std::string_view entry) const;
  const std::vector<std::string>& warnings() const { return warnings_; }
  /// The files in the target's folder that `write` will replace.
  std::vector<std::string> replaced() const;
  /// Each file appears whole or not at all, and the config comes last. A copy is no more readable
  /// than its source.
  void write() const;

 private:
  struct Copy {
    std::filesystem::path entry;  // Within both folders.
    /// What to write, where that isn't the source's own bytes.
    std::optional<std::string> text{};
  };

  void list_copies(const Contents* source, const Target& target, const Replacement& plan,
                   const SaveOptions& options, const Weights& weights);
  void check_config(const Contents* source, const Target& target, const SaveOptions& options,
                    const Weights& weights);
  /// Null if the file is left out.
  Copy* add_copy(const std::filesystem::path& entry);
  /// The text of a copy, to be edited. Null if the file is left out, or is too large to edit.
  std::string* add_text(std::string_view entry);
  void leave_out(const std::filesystem::path& entry, std::string_view why);
  void add_config(const Contents* source, const Name& name, const SaveOptions& options,
                  const Weights& weights);
  void add_decoded_params();
  bool kept_tensors_fit(const Contents& source, DType dtype, std::span<const DType> saved);
  void note_leftovers(const Name& name, const Replacement& plan);
  /// `source` is a model, or a pipeline whose `components` are copied apart.
  void list_folder(const Contents& source, std::span<const Component> components = {});
  /// Drops the copies that aren't needed, and refuses those that would replace a user's file.
  void settle_copies(const Name& name, bool may_replace);
  void list_subfolder(const std::string& subfolder);
  bool is_there_already(const Copy& copy) const;

  io::StoredPath from_;
  io::StoredPath to_;
  std::vector<Copy> copies_;
  std::vector<std::string> warnings_;
};

}  // namespace tonnage::checkpoint
