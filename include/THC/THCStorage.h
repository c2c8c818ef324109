/* Torch's CUDA storages: THCudaStorage for float, THCudaDoubleStorage and its like for the rest.
 * They have the fields and calls in THStorage.h. Each call runs after the work on the legacy
 * default stream, and is complete when it returns. */
#ifndef TONNAGE_THC_STORAGE_H
#define TONNAGE_THC_STORAGE_H

#include "THCGeneral.h"

#define TONNAGE_TH_DECLARE_CUDA(Name, Host, Cuda, real, ...) \
  TONNAGE_TH_DECLARE_STORAGE(Cuda, real, THCState* state, )  \
  THC_API Cuda* Cuda##_new(THCState* state);                 \
  THC_API int Cuda##_elementSize(THCState* state);

#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif
TONNAGE_TH_TYPES(TONNAGE_TH_DECLARE_CUDA, )
#ifdef __clang__
#pragma clang diagnostic pop
#endif

#endif
