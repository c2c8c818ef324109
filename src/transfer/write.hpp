// Streams elements from any device, or from files, into new files.
#pragma once

#include <span>

#include "cpu/new_file.hpp"
#include "transfer/source.hpp"

namespace tonnage::transfer {

/// `size` elements from `src`, which become `dtype` at an offset that is a multiple of its size.
struct Write {
  const cpu::NewFile* file;
  std::uint64_t offset;
  DType dtype;
  std::size_t size;
  Source src;
};

/// Runs the writes as one job, in no stream's order. Neighbours in a file share system calls.
void write(std::span<const Write> writes, Meter* meter = nullptr);

}  // namespace tonnage::transfer
