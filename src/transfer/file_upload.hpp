// Uploads from cached files at the link's speed, however few the cores are.
//
// One core copies only a seventh of what the link carries. So where staging is too slow, the caller
// pins windows of the page cache where they lie, and the GPU reads those with no copy on the host.
// The other threads stage further chunks meanwhile.
//
// Pinning keeps all other threads out of the driver, and unpinning also waits for the whole GPU. So
// only a blocking call pins, and only while the GPU and the program's other threads are idle. It
// unpins everything before it returns or throws.
#pragma once

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// As `upload`, but it may pin if the stage reads files.
void upload_or_pin(const Stage& stage, const Context& context);

}  // namespace tonnage::transfer
