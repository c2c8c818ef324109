// What a checkpoint holds, in terms that don't depend on its format.
#pragma once

#include <memory>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <unordered_map>

#include "checkpoint/locate.hpp"
#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::checkpoint {

struct OpenedFiles {
  /// Takes in a file and the sources of its listing, and numbers the listing's places anew.
  void add(io::SourcePtr file, formats::Listing& listing);

  std::vector<io::SourcePtr> files;
  /// What the places name by number: the files, and archives' deflated entries.
  std::vector<io::SourcePtr> sources;
};

struct Contents;

/// A component of a pipeline that has weights.
struct Model {
  std::string name;
  std::shared_ptr<const Contents> contents;
};

/// The tensors and metadata of all a checkpoint's files.
struct Contents : formats::Listing {
  std::string name;  // The path, fit for a message.
  Location location;
  bool is_sharded = false;
  /// Set if the option `dequantize` has been applied.
  bool is_decoded = false;
  std::shared_ptr<OpenedFiles> opened = std::make_shared<OpenedFiles>();
  /// By the names in `tensors`.
  std::unordered_map<std::string_view, std::size_t> numbers;
  /// Of all the tensors.
  std::uint64_t bytes = 0;
  /// Set if this has only some of a checkpoint's tensors.
  std::shared_ptr<const Contents> whole;
  /// Set if this is a whole pipeline, whose tensors are those of its models, in order.
  std::vector<Model> models;

  const std::vector<io::SourcePtr>& files() const { return opened->files; }
  const io::Source& source(std::size_t number) const { return *opened->sources[number]; }
  /// The ids that their store gives the files.
  std::set<std::string> file_ids() const;
  /// With the tensors that `only` left out.
  const Contents& all() const { return whole ? *whole : *this; }
  const std::vector<TensorInfo>& all_tensors() const { return all().tensors; }

  /// Takes in a tensor whose name isn't here yet.
  void add(TensorInfo tensor, const formats::Place& place);
  /// Fills `numbers`, once all tensors have been added.
  void number_tensors();
  /// Throws ValueError if there is no such tensor.
  std::size_t number_of(std::string_view tensor) const;
  /// Throws the ValueError for asking for something that is no tensor.
  [[noreturn]] void refuse(const formats::LeftOut& asked) const;
};

/// The same files and metadata, for other tensors to be added to.
std::shared_ptr<Contents> without_tensors(const Contents& contents);

/// The same files with only the tensors that are `chosen`.
std::shared_ptr<const Contents> narrowed(const std::shared_ptr<const Contents>& contents,
                                         const std::vector<bool>& chosen);

}  // namespace tonnage::checkpoint
