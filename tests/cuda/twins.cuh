// Pairs of kernels that differ only in using LocalMemory or a plain array.
#pragma once

#include <tonnage/local_memory.hpp>

constexpr unsigned twin_width = 8;

// Indices that the compiler knows: the elements stay in registers.

extern "C" __global__ void reverse_local(int* rows) {
  int* const row = rows + threadIdx.x * twin_width;
  tonnage::LocalMemory<int, twin_width> values;
  for (unsigned index = 0; index < values.size(); ++index) {
    values[index] = row[index];
  }
  for (unsigned index = 0; index < values.size(); ++index) {
    row[index] = values[values.size() - 1 - index];
  }
}

extern "C" __global__ void reverse_plain(int* rows) {
  int* const row = rows + threadIdx.x * twin_width;
  int values[twin_width];
  for (unsigned index = 0; index < twin_width; ++index) {
    values[index] = row[index];
  }
  for (unsigned index = 0; index < twin_width; ++index) {
    row[index] = values[twin_width - 1 - index];
  }
}

// Indices that depend on the data.

extern "C" __global__ void gather_local(int* rows) {
  int* const row = rows + threadIdx.x * twin_width;
  tonnage::LocalMemory<int, twin_width> values;
  for (unsigned index = 0; index < values.size(); ++index) {
    values[index] = row[index];
  }
  for (unsigned index = 0; index < values.size(); ++index) {
    row[index] = values[values[index] % twin_width];
  }
}

extern "C" __global__ void gather_plain(int* rows) {
  int* const row = rows + threadIdx.x * twin_width;
  int values[twin_width];
  for (unsigned index = 0; index < twin_width; ++index) {
    values[index] = row[index];
  }
  for (unsigned index = 0; index < twin_width; ++index) {
    row[index] = values[values[index] % twin_width];
  }
}

// A size that depends on the data: the elements are on the stack.

extern "C" __global__ void filter_local(int* rows) {
  int* row = rows + threadIdx.x * twin_width;
  tonnage::LocalMemory<int, twin_width> odd(0);
  for (unsigned index = 0; index < twin_width; ++index) {
    if (row[index] % 2 != 0) {
      odd.push_back(row[index]);
    }
  }
  for (; !odd.empty(); odd.pop_back()) {
    *row++ = odd.back();
  }
}

extern "C" __global__ void filter_plain(int* rows) {
  int* row = rows + threadIdx.x * twin_width;
  int odd[twin_width];
  unsigned size = 0;
  for (unsigned index = 0; index < twin_width; ++index) {
    if (row[index] % 2 != 0) {
      odd[size++] = row[index];
    }
  }
  for (; size != 0; --size) {
    *row++ = odd[size - 1];
  }
}
