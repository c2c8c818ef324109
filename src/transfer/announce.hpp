#pragma once

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// Tells the context's remote sources which ranges the plan will read, in about that order, so that
/// they can fetch those ahead.
void announce_reads(const Plan& plan, const Context& context);

}  // namespace tonnage::transfer
