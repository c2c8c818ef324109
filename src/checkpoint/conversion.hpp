// Which tensors the option `dtype` of a load or a save applies to.
//
// The option rounds weights, and must do nothing worse. So it leaves alone the counters and the
// parts of quantised weights, which are told by the names and dtypes of their siblings, since a
// file often comes without its config.
#pragma once

#include <span>
#include <tonnage/checkpoint.hpp>

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// The dtype that each tensor gets. Throws TypeError unless `dtype` is absent or a float. `all`
/// has these tensors and their siblings.
std::vector<DType> choose_dtypes(std::span<const TensorInfo> tensors, std::optional<DType> dtype,
                                 const std::vector<std::string>& keep,
                                 std::span<const TensorInfo> all);

/// Throws ValueError unless there is a dtype for each tensor, or none at all.
void check_dtype_count(const Contents& contents, std::span<const DType> dtypes);

/// What `choose_dtypes` gives, with one more exception, as a save's rounding can't be undone. If
/// most of a model's stored bytes are in 16 bits or fewer, its wider tensors were kept so on
/// purpose, as a router's bias is, and only `force` rounds them to 16 bits. `source` may be null.
/// If any stay, it adds to `warnings`.
std::vector<DType> choose_saved_dtypes(std::span<const TensorInfo> tensors, const Contents* source,
                                       const SaveOptions& options,
                                       std::vector<std::string>& warnings);

/// One of the tensors that make up a quantised weight, or null if there is no such weight.
const TensorInfo* find_quantised(std::span<const TensorInfo> tensors);

}  // namespace tonnage::checkpoint
