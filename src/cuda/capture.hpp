// CUDA graph capture. `Backend` describes each call.
#pragma once

#include <memory>

#include "core/backend.hpp"

namespace tonnage::cuda {

bool capturing(detail::StreamRef stream);
std::weak_ptr<const void> graph_token(detail::StreamRef stream);

}  // namespace tonnage::cuda
