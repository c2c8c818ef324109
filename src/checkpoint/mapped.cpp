// Arrays that are a checkpoint's own pages in the page cache.
#include <tonnage/checkpoint.hpp>

#include "checkpoint/conversion.hpp"
#include "checkpoint/open_sources.hpp"
#include "os/mapping.hpp"

namespace tonnage {

// Each call maps anew, so that writes to one load's arrays don't show in another's.
std::vector<std::optional<Array>> Checkpoint::map(std::span<const DType> dtypes) const {
  const checkpoint::Contents& contents = *contents_;
  check_dtype_count(contents, dtypes);
  std::vector<std::shared_ptr<os::Mapping>> mappings(contents.opened->sources.size());
  std::vector<std::optional<Array>> arrays(contents.tensors.size());
  std::vector<std::size_t> mapped;
  for (std::size_t at = 0; at < arrays.size(); ++at) {
    const TensorInfo& tensor = contents.tensors[at];
    const formats::Place& place = contents.places[at];
    const std::size_t element = element_size(tensor.dtype);
    const os::File* const file = contents.source(place.file).local_file();
    if ((!dtypes.empty() && dtypes[at] != tensor.dtype) || tensor.nbytes == 0 ||
        !place.is_as_in_memory() || place.offset % element != 0 || file == nullptr) {
      continue;
    }
    std::shared_ptr<os::Mapping>& mapping = mappings[place.file];
    if (!mapping) {
      file->check_unchanged();
      mapping = std::make_shared<os::Mapping>(*file);
    }
    const Span memory(static_cast<std::byte*>(mapping->span().writable_data()) + place.offset,
                      tensor.nbytes / element, tensor.dtype);
    const Storage storage = Storage::adopt(memory, [mapping](void*) {});
    arrays[at] = Array(storage, tensor.shape_of_numbers(), tensor.encoding());
    mapped.push_back(at);
  }
  check_tensors(contents, mapped);
  return arrays;
}

}  // namespace tonnage
