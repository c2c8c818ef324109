#include "checkpoint/file_plan.hpp"

#include <fmt/format.h>

#include <tonnage/interop/text.hpp>

namespace tonnage::checkpoint {

std::vector<FilePlan> plan_files(std::span<const Result> tensors, const Target& target,
                                 const Contents* source, const SaveRequest& request) {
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
    plans.back().layout.tensors.push_back(&tensor);
    plans.back().data_bytes += tensor.nbytes;
  }
  Metadata metadata = request.metadata;
  if (source != nullptr) {
    metadata.insert(source->metadata.begin(), source->metadata.end());
  }
  const bool has_metadata = !metadata.empty() || request.has_metadata;
  for (FilePlan& plan : plans) {
    plan.layout =
        target.format->lay_out(std::move(plan.layout.tensors), has_metadata ? &metadata : nullptr);
    if (!request.metadata.empty() && !plan.layout.holds_metadata) {
      throw ValueError(fmt::format("a {} file can't hold metadata", target.format->endings));
    }
  }
  return plans;
}

}  // namespace tonnage::checkpoint
