#include "io/save.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/profiled.hpp"
#include "core/text.hpp"
#include "io/conversion.hpp"
#include "io/destination.hpp"
#include "io/formats.hpp"
#include "io/npy.hpp"
#include "io/reporter.hpp"
#include "io/safetensors.hpp"
#include "transfer/write.hpp"

namespace tonnage::io {
namespace {

using transfer::Write;

struct FilePlan {
  std::vector<const TensorInfo*> tensors;  // In the order of their data.
  std::size_t data_bytes = 0;
  std::string header;
};

std::vector<TensorInfo> converted(std::span<const TensorInfo> tensors,
                                  const Conversion& conversion) {
  std::vector<TensorInfo> results(tensors.begin(), tensors.end());
  for (TensorInfo& tensor : results) {
    const DType dtype = conversion.dtype_for(tensor);
    tensor.nbytes = tensor.nbytes / element_size(tensor.dtype) * element_size(dtype);
    tensor.dtype = dtype;
  }
  return results;
}

std::vector<FilePlan> plan_files(std::span<const TensorInfo> tensors, const Target& target,
                                 const Metadata& metadata) {
  if (target.is_npy() && tensors.size() != 1) {
    throw ValueError(fmt::format("a .npy file holds one array, and there are {}", tensors.size()));
  }
  std::vector<FilePlan> plans(1);
  for (const TensorInfo& tensor : tensors) {
    if ((tensor.opaque ? tensor.opaque->shape : tensor.shape).size() > max_axes) {
      throw ValueError(
          fmt::format("tensor {} has more than {} axes", detail::quote(tensor.name), max_axes));
    }
    if (!plans.back().tensors.empty() &&
        plans.back().data_bytes + tensor.nbytes > target.shard_bytes.value_or(SIZE_MAX)) {
      plans.emplace_back();
    }
    plans.back().tensors.push_back(&tensor);
    plans.back().data_bytes += tensor.nbytes;
  }
  for (FilePlan& plan : plans) {
    // The format allows no padding, so this order is what keeps each tensor aligned.
    std::stable_sort(plan.tensors.begin(), plan.tensors.end(), [](const auto* a, const auto* b) {
      return element_size(a->dtype) > element_size(b->dtype);
    });
    plan.header =
        target.is_npy() ? npy_header(tensors.front()) : safetensors_header(plan.tensors, metadata);
  }
  return plans;
}

void write_transposed(const Write& whole, const std::vector<transfer::Axis>& axes,
                      transfer::Meter& meter) {
  const auto take = [&](std::span<const transfer::Run> runs) {
    std::vector<Write> writes;
    for (const auto& [first, elements] : runs) {
      writes.push_back({whole.file, whole.offset + first * element_size(whole.dtype), whole.dtype,
                        elements.size(), transfer::Source(elements)});
    }
    transfer::write(writes);
  };
  transfer::transpose(whole.src, axes, take, meter);
}

}  // namespace

std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                        std::span<const TensorInfo> tensors, const Origins& origins,
                                        const Contents* source, const SaveOptions& options) {
  const std::string name = cpu::checked_name(path);
  const Target target =
      choose_target(path, options, source != nullptr ? &source->location : nullptr);
  if (target.is_npy() && !options.metadata.empty()) {
    throw ValueError(name + ": a .npy file can't hold metadata");
  }
  Metadata metadata = options.metadata;
  if (source != nullptr) {
    metadata.insert(source->metadata.begin(), source->metadata.end());
  }
  const std::vector<TensorInfo> saved = converted(tensors, Conversion(options.dtype, options.keep));
  const std::vector<FilePlan> plans = naming<TypeError>(name, [&] {
    return naming<ValueError>(name, [&] { return plan_files(saved, target, metadata); });
  });

  std::size_t total_bytes = 0;
  for (const FilePlan& plan : plans) {
    total_bytes += plan.data_bytes;
  }
  const detail::Profiled scope("save", total_bytes);
  Destination destination(target);
  Reporter reporter(name + ": the save", options);

  std::vector<Shard> shards;
  std::vector<Write> writes;
  std::vector<std::pair<Write, std::vector<transfer::Axis>>> transposed;
  for (const FilePlan& plan : plans) {
    std::uint64_t offset = plan.header.size();
    cpu::NewFile& file = destination.create(offset + plan.data_bytes);
    file.write(0, plan.header);
    shards.push_back({&file, {}});
    for (const TensorInfo* tensor : plan.tensors) {
      const auto number = static_cast<std::size_t>(tensor - saved.data());
      const std::size_t size = tensor->nbytes / element_size(tensor->dtype);
      Origin origin = origins(number, reporter.expect(tensors[number], size, tensor->dtype));
      const Write write{&file, offset, tensor->dtype, size, origin.source};
      if (origin.axes.empty()) {
        writes.push_back(write);
      } else {
        transposed.emplace_back(write, std::move(origin.axes));
      }
      shards.back().tensors.push_back(tensor->name);
      offset += tensor->nbytes;
    }
  }

  reporter.start();
  transfer::write(writes, &reporter.meter());
  for (const auto& [write, axes] : transposed) {
    write_transposed(write, axes, reporter.meter());
  }
  for (const Shard& shard : shards) {
    shard.file->sync();
  }
  reporter.finish();
  destination.lock([&] { reporter.report_all(); });
  // An index can't name a shard that has no tensor, and so would lose the metadata.
  return target.shard_bytes && !saved.empty() ? destination.commit(std::move(shards), total_bytes)
                                              : destination.commit(*shards.front().file);
}

}  // namespace tonnage::io
