// A save of a pipeline to a folder: one save for each of its models, and copies of the rest.
//
// Every model is written and checked before the first is committed, so a refusal, an overflow, a
// full disk or a cancel changes nothing. No one step can switch several folders, so the index
// guards the commits: an old one goes before them, and the new one comes last. A folder therefore
// never opens as a mixture of two pipelines. A save in place, or of a variant, keeps the index.
#pragma once

#include <list>

#include "checkpoint/saving.hpp"

namespace tonnage::checkpoint {

/// Its calls are those of Saving.
class PipelineSaving {
 public:
  /// `target` is a folder, and `source` must outlive the save.
  PipelineSaving(const Target& target, const Contents& source, const SaveRequest& request);

  std::string what() const { return name_ + ": the save"; }
  std::size_t source_bytes() const { return source_.bytes; }
  void write(std::span<const std::optional<detail::Elements>> tensors,
             const transfer::Context& context);
  detail::SaveResult commit(const transfer::Meter& meter);

 private:
  std::string name_;
  const Contents& source_;
  std::filesystem::path index_;
  std::vector<Model> models_;
  /// It outlives the models' folders, so that a new one goes again after an error.
  std::unique_ptr<io::FolderWriter> folder_;
  std::list<Saving> savings_;
  /// For each component without weights, and last for the pipeline's own folder.
  std::vector<SideFiles> side_files_;
};

}  // namespace tonnage::checkpoint
