#include <THC/THCGeneral.h>

#include <tonnage/stream.hpp>

#include "thc/errors.hpp"

using tonnage::thc::reporting;
using tonnage::thc::required;

THCState* THCState_alloc() {
  return reporting(__func__, [] { return new THCState{}; });
}

void THCState_free(THCState* state) { delete state; }

void THCudaInit(THCState* state) {
  reporting(__func__, [&] {
    THCState& fresh = required(state, 0, "the state");
    tonnage::Stream::legacy();  // Says why there is no GPU.
    fresh = {tonnage::cuda_device_count()};
  });
}

void THCudaShutdown(THCState* state) {
  reporting(__func__, [&] { required(state, 0, "the state") = {}; });
}
