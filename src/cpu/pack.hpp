#pragma once

#include "core/strided.hpp"

namespace tonnage::cpu {

/// Runs on the calling thread. There is at least one axis.
void pack(const detail::Packing& job);

}  // namespace tonnage::cpu
