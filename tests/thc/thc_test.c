/* Calls every THC function for every type. With "cpu" it calls those that need no GPU. */
#include <complex.h>
#include <sys/wait.h>

#include "THCStorageCopy.h"
#include "support.h"

static THCState* state;

/* Written out, so that a mistake in the headers' own table shows. */
#define FOR_EACH_TYPE(X)                     \
  X(Byte, THCudaByteStorage)                 \
  X(Char, THCudaCharStorage)                 \
  X(Short, THCudaShortStorage)               \
  X(Int, THCudaIntStorage)                   \
  X(Long, THCudaLongStorage)                 \
  X(Half, THCudaHalfStorage)                 \
  X(Bool, THCudaBoolStorage)                 \
  X(Float, THCudaStorage)                    \
  X(Double, THCudaDoubleStorage)             \
  X(BFloat16, THCudaBFloat16Storage)         \
  X(ComplexFloat, THCudaComplexFloatStorage) \
  X(ComplexDouble, THCudaComplexDoubleStorage)

/* The numbers 0 to 4 in each type. */
#define PLAIN(Name, real)                                       \
  static real value_##Name(int number) { return (real)number; } \
  static bool is_##Name(real value, int number) { return value == (real)number; }
#define BITS(Name, ...)                                         \
  static TH##Name value_##Name(int number) {                    \
    return (TH##Name){(unsigned short[]){__VA_ARGS__}[number]}; \
  }                                                             \
  static bool is_##Name(TH##Name value, int number) { return value.x == value_##Name(number).x; }

PLAIN(Byte, unsigned char)
PLAIN(Char, char)
PLAIN(Short, short)
PLAIN(Int, int)
PLAIN(Long, long)
PLAIN(Bool, bool)
PLAIN(Float, float)
PLAIN(Double, double)
PLAIN(ComplexFloat, float _Complex)
PLAIN(ComplexDouble, double _Complex)
BITS(Half, 0, 0x3C00, 0x4000, 0x4200, 0x4400)
BITS(BFloat16, 0, 0x3F80, 0x4000, 0x4040, 0x4080)

/* NOLINTBEGIN(readability-identifier-naming) */
#define NAME Byte
#define REAL unsigned char
#define CUDA THCudaByteStorage
#include "type.inc"

#define NAME Char
#define REAL char
#define CUDA THCudaCharStorage
#include "type.inc"

#define NAME Short
#define REAL short
#define CUDA THCudaShortStorage
#include "type.inc"

#define NAME Int
#define REAL int
#define CUDA THCudaIntStorage
#include "type.inc"

#define NAME Long
#define REAL long
#define CUDA THCudaLongStorage
#include "type.inc"

#define NAME Half
#define REAL THHalf
#define CUDA THCudaHalfStorage
#include "type.inc"

#define NAME Bool
#define REAL bool
#define CUDA THCudaBoolStorage
#include "type.inc"

#define NAME Float
#define REAL float
#define CUDA THCudaStorage
#include "type.inc"

#define NAME Double
#define REAL double
#define CUDA THCudaDoubleStorage
#include "type.inc"

#define NAME BFloat16
#define REAL THBFloat16
#define CUDA THCudaBFloat16Storage
#include "type.inc"

#define NAME ComplexFloat
#define REAL float _Complex
#define CUDA THCudaComplexFloatStorage
#include "type.inc"

#define NAME ComplexDouble
#define REAL double _Complex
#define CUDA THCudaComplexDoubleStorage
#include "type.inc"

/* NOLINTEND(readability-identifier-naming) */

static void copies_follow_the_conversion_rules(void) {
  THComplexDoubleStorage* const host =
      THComplexDoubleStorage_newWithSize3(63343.99805 + 2 * I, -1.5 * I, -300.75);
  THCudaComplexFloatStorage* const pairs = THCudaComplexFloatStorage_newWithSize(state, 3);
  THCudaHalfStorage* const halves = THCudaHalfStorage_newWithSize(state, 3);
  THCudaBoolStorage* const truths = THCudaBoolStorage_newWithSize(state, 3);
  THCharStorage* const chars = THCharStorage_newWithSize(3);
  THCudaComplexFloatStorage_copyComplexDouble(state, pairs, host);
  THCudaHalfStorage_copyComplexDouble(state, halves, host);
  THCudaBoolStorage_copyCudaComplexFloat(state, truths, pairs);
  THCharStorage_copyCudaComplexFloat(state, chars, pairs);
  CHECK(THCudaComplexFloatStorage_get(state, pairs, 1) == -1.5F * I);
  CHECK(THCudaHalfStorage_get(state, halves, 0).x == 0x7BBB);
  CHECK(THCudaBoolStorage_holds(truths, "111"));
  CHECK(memcmp(chars->data, "\x7F\x00\x80", 3) == 0);
  THCudaComplexFloatStorage_fill(state, pairs, 3 - 4 * I);
  THComplexDoubleStorage_copyCudaComplexFloat(state, host, pairs);
  CHECK(host->data[2] == 3 - 4 * I);

  FAILS(THCudaHalfStorage_resize(state, halves, 1L << 50), no_argument, "can't allocate");
  FAILS(THCudaHalfStorage_resize(state, halves, LONG_MAX), 2, "overflow");
  CHECK(halves->size == 3 && THCudaHalfStorage_get(state, halves, 0).x == 0x7BBB);
  THComplexDoubleStorage_free(host);
  THCudaComplexFloatStorage_free(state, pairs);
  THCudaHalfStorage_free(state, halves);
  THCudaBoolStorage_free(state, truths);
  THCharStorage_free(chars);
}

static void a_mapping_leaves_out_a_partial_element(void) {
  const TemporaryFile file = file_with("\1\0\2\0\3", 5);
  THShortStorage* const shorts = THShortStorage_newWithMapping(file.path, 0, 0);
  THLongStorage* const longs = THLongStorage_newWithMapping(file.path, 0, 1);
  THBoolStorage* const bools = THBoolStorage_newWithMapping(file.path, 0, 0);
  CHECK(THShortStorage_holds(shorts, "12") && longs->size == 0);
  CHECK(THBoolStorage_holds(bools, "10101") && file_holds(&file, "\1\0\2\0\3", 5));
  THShortStorage_free(shorts);
  THLongStorage_free(longs);
  THBoolStorage_free(bools);
  CHECK(remove(file.path) == 0);
}

static void a_handler_may_return(void) {
  THSetErrorHandler(on_error, &caught);
  CHECK(THIntStorage_newWithSize(-2) == NULL && caught.argument == no_argument);
  CHECK(strcmp(caught.message, "THIntStorage_newWithSize: invalid size: -2 is negative") == 0);
  THSetErrorHandler(NULL, NULL);
}

static void the_default_handler_prints_and_exits(void) {
  const TemporaryFile file = file_with("", 0);
  const pid_t child = fork();
  if (child == 0) {
    CHECK(freopen(file.path, "w", stderr) != NULL);
    THIntStorage_size(NULL);
    _exit(0);
  }
  int status = 0;
  const char line[] = "THIntStorage_size: the storage is null\n";
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 1);
  CHECK(file_holds(&file, line, strlen(line)) && remove(file.path) == 0);
}

int main(int argc, char** argv) {
  the_default_handler_prints_and_exits();
  if (wants_gpu(argc, argv)) {
    state = THCState_alloc();
    THCudaInit(state);
    CHECK(state->numDevices == tn_cuda_device_count());
  } else if (tn_cuda_device_count() == 0) {
    THCState own;
    FAILS(THCudaInit(&own), no_argument, "cuda");
  }
#define CHECK_TYPE(Name, Cuda) check_##Name();
  FOR_EACH_TYPE(CHECK_TYPE)
  a_mapping_leaves_out_a_partial_element();
  a_handler_may_return();
  if (state != NULL) {
    copies_follow_the_conversion_rules();
    THCudaShutdown(state);
    THCState_free(state);
  }
  return 0;
}
