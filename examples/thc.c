/* A program for Torch's THC: doubles go to the GPU as floats, and come back as ints. */
#include <tonnage/tonnage.h>

#include "THCStorageCopy.h"

int main(void) {
  if (tn_cuda_device_count() == 0) {
    puts("This example needs a GPU.");
    return 77;
  }
  THCState* state = THCState_alloc();
  THCudaInit(state);

  THDoubleStorage* doubles = THDoubleStorage_newWithSize3(1.5, -2.5, 300.25);
  THCudaStorage* floats = THCudaStorage_newWithSize(state, 3);
  THCudaStorage_copyDouble(state, floats, doubles);
  THCudaStorage_resize(state, floats, 4);
  THCudaStorage_set(state, floats, 3, 7.0F);

  THIntStorage* ints = THIntStorage_newWithSize(4);
  THIntStorage_copyCudaFloat(state, ints, floats);
  printf("%d %d %d %d\n", ints->data[0], ints->data[1], ints->data[2], ints->data[3]);
  const int wrong = memcmp(ints->data, (int[]){1, -2, 300, 7}, 4 * sizeof(int));

  THIntStorage_free(ints);
  THCudaStorage_free(state, floats);
  THDoubleStorage_free(doubles);
  THCudaShutdown(state);
  THCState_free(state);
  return wrong != 0;
}
