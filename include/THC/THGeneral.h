/* What Torch's host and CUDA storages share: element types and error handlers. */
#ifndef TONNAGE_TH_GENERAL_H
#define TONNAGE_TH_GENERAL_H

/* Programs written for Torch count on all of these. */
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef __cplusplus
extern "C++" {
#include <complex>
}
#define TH_API extern "C" __attribute__((visibility("default")))
typedef std::complex<float> THComplexFloat;
typedef std::complex<double> THComplexDouble;
#else
#define TH_API extern __attribute__((visibility("default")))
typedef float _Complex THComplexFloat;
typedef double _Complex THComplexDouble;
#endif

/* `x` holds the bits. */
typedef struct THHalf {
  unsigned short x;
} THHalf;

typedef struct THBFloat16 {
  unsigned short x;
} THBFloat16;

/* Each type's name, host storage, CUDA storage, element and Tonnage dtype. */
#define TONNAGE_TH_TYPES(X, ...)                                                               \
  X(Byte, THByteStorage, THCudaByteStorage, unsigned char, uint8, __VA_ARGS__)                 \
  X(Char, THCharStorage, THCudaCharStorage, char, int8, __VA_ARGS__)                           \
  X(Short, THShortStorage, THCudaShortStorage, short, int16, __VA_ARGS__)                      \
  X(Int, THIntStorage, THCudaIntStorage, int, int32, __VA_ARGS__)                              \
  X(Long, THLongStorage, THCudaLongStorage, long, int64, __VA_ARGS__)                          \
  X(Half, THHalfStorage, THCudaHalfStorage, THHalf, float16, __VA_ARGS__)                      \
  X(Bool, THBoolStorage, THCudaBoolStorage, bool, bool_, __VA_ARGS__)                          \
  X(Float, THFloatStorage, THCudaStorage, float, float32, __VA_ARGS__)                         \
  X(Double, THDoubleStorage, THCudaDoubleStorage, double, float64, __VA_ARGS__)                \
  X(BFloat16, THBFloat16Storage, THCudaBFloat16Storage, THBFloat16, bfloat16, __VA_ARGS__)     \
  X(ComplexFloat, THComplexFloatStorage, THCudaComplexFloatStorage, THComplexFloat, complex64, \
    __VA_ARGS__)                                                                               \
  X(ComplexDouble, THComplexDoubleStorage, THCudaComplexDoubleStorage, THComplexDouble,        \
    complex128, __VA_ARGS__)

/* X gets one type's row, then another's two storages, element and dtype. A macro can't expand
 * within itself, so the inner table waits for a second scan. */
#define TONNAGE_TH_PAIRS(X) TONNAGE_TH_SCAN(TONNAGE_TH_TYPES(TONNAGE_TH_PAIRS_WITH, X))
#define TONNAGE_TH_PAIRS_WITH(Name, Host, Cuda, real, dtype, X) \
  TONNAGE_TH_TABLE TONNAGE_TH_WAIT()()(X, Host, Cuda, real, dtype)
#define TONNAGE_TH_TABLE() TONNAGE_TH_TYPES
#define TONNAGE_TH_WAIT()
#define TONNAGE_TH_SCAN(...) __VA_ARGS__

/* A handler serves the thread that set it, and may longjmp or throw. If it returns, so does the
 * failed call, with zero or null and nothing changed. Null restores the default, which prints the
 * message and exits with 1. */
typedef void (*THErrorHandlerFunction)(const char* message, void* data);
TH_API void THSetErrorHandler(THErrorHandlerFunction handler, void* data);

/* Arguments count from 1, and the state is 0. With no such handler, the other one is called. */
typedef void (*THArgErrorHandlerFunction)(int argument, const char* message, void* data);
TH_API void THSetArgErrorHandler(THArgErrorHandlerFunction handler, void* data);

#endif
