#include "checkpoint/file_plan.hpp"

#include <fmt/format.h>

#include <tonnage/interop/text.hpp>

#include "formats/npy.hpp"
#include "formats/safetensors.hpp"

namespace tonnage::checkpoint {

std::vector<FilePlan> plan_files(std::span<const Result> tensors, const Target& target,
                                 const Contents* source, const SaveOptions& options) {
  if (target.is_npy && !options.metadata.empty()) {
    throw ValueError("a .npy file can't hold metadata");
  }
  if (target.is_npy && tensors.size() != 1) {
    throw ValueError(fmt::format("a .npy file holds one array, and there are {}", tensors.size()));
  }
  std::vector<FilePlan> plans(1);
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const Result& tensor = tensors[at];
    if (tensor.shape_of_numbers().size() > max_axes) {
      throw ValueError(
          fmt::format("tensor {} has more than {} axes", detail::quote(tensor.name), max_axes));
    }
    if (at != 0 &&
        (target.keeps_shards
             ? source->places[tensor.origin].file != source->places[tensors[at - 1].origin].file
             : plans.back().data_bytes + tensor.nbytes > target.shard_bytes.value_or(SIZE_MAX))) {
      plans.emplace_back();
    }
    plans.back().tensors.push_back(&tensor);
    plans.back().data_bytes += tensor.nbytes;
  }
  if (target.is_raw) {
    return plans;
  }
  Metadata metadata = options.metadata;
  if (source != nullptr) {
    metadata.insert(source->metadata.begin(), source->metadata.end());
  }
  const bool has_metadata = !metadata.empty() || options.writes_empty_metadata;
  for (FilePlan& plan : plans) {
    formats::order_as_safetensors(plan.tensors);
    plan.header = target.is_npy ? formats::npy_header(tensors.front())
                                : formats::safetensors_header(plan.tensors,
                                                              has_metadata ? &metadata : nullptr);
  }
  return plans;
}

}  // namespace tonnage::checkpoint
