#include <THC/THCStorage.h>
#include <tonnage/tonnage.h>

#include "THCStorageCopy.h"

int main(void) {
  THFloatStorage* const floats = THFloatStorage_newWithSize1(2.5F);
  THIntStorage* const ints = THIntStorage_newWithSize(1);
  THIntStorage_copyFloat(ints, floats);
  const int value = THIntStorage_get(ints, 0);
  THFloatStorage_free(floats);
  THIntStorage_free(ints);
  return value == 2 && tn_version()[0] != '\0' ? 0 : 1;
}
