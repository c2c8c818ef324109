/* Stores floats as bfloat16, on the GPU if there is one, and reads one back. */
#include <stdio.h>
#include <tonnage/tonnage.h>

int main(void) {
  float values[] = {1.0F, 3.14159F, -2.5F};
  const tn_span span = {.struct_size = sizeof span, .data = values, .size = 3, .dtype = TN_FLOAT32};
  const tn_device device = tn_cuda_device_count() > 0 ? TN_CUDA : TN_CPU;

  tn_storage* storage = NULL;
  double pi = 0;
  if (tn_storage_from_values(&span, TN_BFLOAT16, device, NULL, &storage) != TN_OK ||
      tn_storage_get(storage, 1, TN_FLOAT64, &pi, NULL) != TN_OK) {
    fprintf(stderr, "%s\n", tn_last_error());
  }
  tn_storage_release(storage);

  printf("In bfloat16, pi is %f\n", pi);
  return pi == 3.140625 ? 0 : 1;
}
