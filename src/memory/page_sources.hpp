// Where each device's pages come from.
#pragma once

#include <tonnage/device.hpp>

#include "memory/pages.hpp"

namespace tonnage::memory {

/// The best kind that the device has. A GPU has its index.
PageSource pages_for(Device device);

PageSource host_pages(std::size_t capacity);

/// For a GPU that can't map pages.
PageSource gpu_segments(int device);

/// For a GPU that has its index, and that maps pages.
AddressSpace gpu_addresses(Device gpu);

}  // namespace tonnage::memory
