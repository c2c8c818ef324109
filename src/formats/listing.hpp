// What a file holds, in terms that don't depend on its format.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "encodings/quantised.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

/// Where and how a tensor's data lies.
struct Place {
  /// Whether the bytes from `offset` on are the elements, row-major and little-endian.
  bool is_as_in_memory() const { return !layout && !big_endian && !joined && !is_skipped; }

  /// The first byte, in the source.
  std::uint64_t offset = 0;
  bool big_endian = false;
  /// Nothing for a row-major tensor. No stride is negative.
  std::optional<Layout> layout{};
  /// The number of the source that holds it.
  std::size_t file = 0;
  /// In PyTorch's files, the number of its storage, which other tensors may share.
  std::optional<std::size_t> storage{};
  /// Set for a tensor that is decoded. `layout` then counts the weight's numbers.
  std::shared_ptr<const detail::Quantised> quantised{};
  /// Set for a tensor that is made of pieces, which have places of their own.
  std::shared_ptr<const detail::Joined> joined{};
  /// Set if the place is unknown, because it costs time to find and the tensor wasn't selected.
  bool is_skipped = false;
  /// If all of the tensor is decoded, what `Packed::encoding` calls its stored form.
  std::string_view packed_as{};
};

/// Something in a file that can't be listed as a tensor.
struct LeftOut {
  enum class Kind {
    value,   // A plain value, such as a step's number. Nobody expects it among the tensors.
    entry,   // An archive's entry that holds no numbers. It is an error only if it is selected.
    tensor,  // One that no array can stand for. As an object, but `only` can avoid it too.
    object,  // What only running code could rebuild. The file opens only with `skip_objects`.
  };

  std::string name;
  /// Such as "an int".
  std::string what;
  Kind kind;
};

/// The tensors and metadata that one file declares.
struct Listing {
  std::vector<TensorInfo> tensors{};
  std::vector<Place> places{};
  Metadata metadata{};
  /// By the keys of `metadata`, in a format whose values have types.
  Metadata metadata_types{};
  /// Set even if the entry for it is empty.
  bool has_metadata = false;
  /// Describes data in the file that none of the tensors covers. Empty if there is none.
  std::string unread{};
  std::vector<LeftOut> left_out{};
  /// The sources that the places name by number, if they are not just the parsed file.
  std::vector<io::SourcePtr> sources{};
};

/// A new file: its header, and then its tensors' data, row-major and back to back.
struct FileLayout {
  std::string header{};
  /// In the order of their data.
  std::vector<const TensorInfo*> tensors{};
  /// False if the format has no place for metadata.
  bool holds_metadata = false;
};

}  // namespace tonnage::formats
