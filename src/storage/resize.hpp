// Storage::resize and Storage::reserve.
#pragma once

#include "storage/body.hpp"

namespace tonnage::detail {

void resize(StorageBody& body, std::size_t size, const Stream& stream);
void reserve(StorageBody& body, std::size_t max_size, const Stream& stream);

}  // namespace tonnage::detail
