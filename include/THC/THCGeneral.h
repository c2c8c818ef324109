/* The state that every call on a CUDA storage takes first. */
#ifndef TONNAGE_THC_GENERAL_H
#define TONNAGE_THC_GENERAL_H

#include "THStorage.h"

#define THC_API TH_API

typedef struct THCState {
  int numDevices;
} THCState;

THC_API THCState* THCState_alloc(void);
THC_API void THCState_free(THCState* state);
/* An error where there is no GPU. */
THC_API void THCudaInit(THCState* state);
THC_API void THCudaShutdown(THCState* state);

#endif
