#pragma once

#include <tonnage/source.hpp>

#include "io/source.hpp"

namespace tonnage::io {

/// The source that a caller has described. Throws ValueError if it can't be read.
SourcePtr open_callers(const tonnage::Source& described);

}  // namespace tonnage::io
