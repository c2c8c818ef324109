#pragma once

#include <tonnage/allocator.hpp>
#include <tonnage/array.hpp>
#include <tonnage/checkpoint.hpp>
#include <tonnage/copy.hpp>
#include <tonnage/device.hpp>
#include <tonnage/dtype.hpp>
#include <tonnage/error.hpp>
#include <tonnage/memory_resource.hpp>
#include <tonnage/pinning.hpp>
#include <tonnage/pool.hpp>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <tonnage/storage.hpp>
#include <tonnage/stream.hpp>
#include <tonnage/typed_storage.hpp>
#include <tonnage/wrappers.hpp>
