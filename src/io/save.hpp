// Lays tensors out in new files, and streams them there.
#pragma once

#include <functional>
#include <span>

#include "io/origin.hpp"

namespace tonnage::io {

/// Says where the tensor of that number comes from. Its elements are to pass the watch.
using Origins = std::function<Origin(std::size_t tensor, cpu::OverflowWatch* watch)>;

/// `source` is the checkpoint that the tensors belong to, or null.
std::vector<std::filesystem::path> save(const std::filesystem::path& path,
                                        std::span<const TensorInfo> tensors, const Origins& origins,
                                        const Contents* source, const SaveOptions& options);

}  // namespace tonnage::io
