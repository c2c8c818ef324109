#include <THC/THC.h>

#ifdef WANTED_STANDARD
static_assert(__cplusplus == WANTED_STANDARD, "THC must not raise a program's standard");
#endif

int main() {
  THComplexFloatStorage* const storage = THComplexFloatStorage_newWithSize1({1, 2});
  const float part = THComplexFloatStorage_get(storage, 0).imag();
  THComplexFloatStorage_free(storage);
  return part == 2 ? 0 : 1;
}
