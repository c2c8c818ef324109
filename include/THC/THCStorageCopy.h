/* Copies to and from CUDA storages, between any two types. The sizes must match. */
#ifndef TONNAGE_THC_STORAGE_COPY_H
#define TONNAGE_THC_STORAGE_COPY_H

#include "THCStorage.h"

#define TONNAGE_TH_DECLARE_COPIES(Name, Host, Cuda, ...)                      \
  THC_API void Cuda##_copyCuda(THCState* state, Cuda* self, const Cuda* src); \
  THC_API void Cuda##_copyCPU(THCState* state, Cuda* self, const Host* src);  \
  THC_API void Host##_copyCuda(THCState* state, Host* self, const Cuda* src);

#define TONNAGE_TH_DECLARE_CONVERSIONS(From, FromHost, FromCuda, from_real, from_dtype, Host, \
                                       Cuda, ...)                                             \
  THC_API void Cuda##_copy##From(THCState* state, Cuda* self, const FromHost* src);           \
  THC_API void Cuda##_copyCuda##From(THCState* state, Cuda* self, const FromCuda* src);       \
  THC_API void Host##_copyCuda##From(THCState* state, Host* self, const FromCuda* src);

TONNAGE_TH_TYPES(TONNAGE_TH_DECLARE_COPIES, )
TONNAGE_TH_PAIRS(TONNAGE_TH_DECLARE_CONVERSIONS)

#endif
