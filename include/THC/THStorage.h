/* Torch's host storages: THFloatStorage and its like. */
#ifndef TONNAGE_TH_STORAGE_H
#define TONNAGE_TH_STORAGE_H

#include "THGeneral.h"

#define TH_STORAGE_REFCOUNTED 1 /* Without it, retain and free do nothing. */
#define TH_STORAGE_RESIZABLE 2  /* Without it, resize is an error. */
#define TH_STORAGE_FREEMEM 4    /* Without it, no data is freed, not even what a resize made. */
#define TH_STORAGE_VIEW 8       /* Freeing the storage releases `view`. */

/* Sizes are in bytes, and never 0. Null means that there is no memory. `realloc` may be null. */
typedef struct THAllocator {
  void* (*malloc)(void* context, long size);
  void* (*realloc)(void* context, void* data, long size);
  void (*free)(void* context, void* data);
} THAllocator;

/* The C library's heap. */
TH_API THAllocator THDefaultAllocator;

/* The calls that host and CUDA storages share. The variable argument is the state, if they take
 * one. */
#define TONNAGE_TH_DECLARE_STORAGE(Storage, real, ...)                                      \
  typedef struct Storage {                                                                  \
    real* data;                                                                             \
    long size;                                                                              \
    int refcount;                                                                           \
    char flag;                                                                              \
    THAllocator* allocator;                                                                 \
    void* allocatorContext;                                                                 \
    struct Storage* view;                                                                   \
  } Storage;                                                                                \
  TH_API real* Storage##_data(__VA_ARGS__ const Storage* self);                             \
  TH_API long Storage##_size(__VA_ARGS__ const Storage* self);                              \
  TH_API real Storage##_get(__VA_ARGS__ const Storage* self, long index);                   \
  TH_API void Storage##_set(__VA_ARGS__ Storage* self, long index, real value);             \
  TH_API Storage* Storage##_newWithSize(__VA_ARGS__ long size);                             \
  TH_API Storage* Storage##_newWithSize1(__VA_ARGS__ real a);                               \
  TH_API Storage* Storage##_newWithSize2(__VA_ARGS__ real a, real b);                       \
  TH_API Storage* Storage##_newWithSize3(__VA_ARGS__ real a, real b, real c);               \
  TH_API Storage* Storage##_newWithSize4(__VA_ARGS__ real a, real b, real c, real d);       \
  TH_API Storage* Storage##_newWithMapping(__VA_ARGS__ const char* filename, long size,     \
                                           int shared);                                     \
  TH_API Storage* Storage##_newWithData(__VA_ARGS__ real* data, long size);                 \
  TH_API Storage* Storage##_newWithAllocator(__VA_ARGS__ long size, THAllocator* allocator, \
                                             void* context);                                \
  TH_API Storage* Storage##_newWithDataAndAllocator(__VA_ARGS__ real* data, long size,      \
                                                    THAllocator* allocator, void* context); \
  TH_API void Storage##_setFlag(__VA_ARGS__ Storage* self, char flag);                      \
  TH_API void Storage##_clearFlag(__VA_ARGS__ Storage* self, char flag);                    \
  TH_API void Storage##_retain(__VA_ARGS__ Storage* self);                                  \
  TH_API void Storage##_free(__VA_ARGS__ Storage* self);                                    \
  TH_API void Storage##_resize(__VA_ARGS__ Storage* self, long size);                       \
  TH_API void Storage##_fill(__VA_ARGS__ Storage* self, real value);                        \
  TH_API void Storage##_rawCopy(__VA_ARGS__ Storage* self, const real* src);                \
  TH_API void Storage##_copy(__VA_ARGS__ Storage* self, const Storage* src);

#define TONNAGE_TH_DECLARE_HOST(Name, Host, Cuda, real, ...) \
  TONNAGE_TH_DECLARE_STORAGE(Host, real, )                   \
  TH_API Host* Host##_new(void);                             \
  TH_API size_t Host##_elementSize(void);

#define TONNAGE_TH_DECLARE_HOST_COPY(From, FromHost, FromCuda, from_real, from_dtype, Host, ...) \
  TH_API void Host##_copy##From(Host* self, const FromHost* src);

/* std::complex is passed as C's complex types are. */
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif
TONNAGE_TH_TYPES(TONNAGE_TH_DECLARE_HOST, )
#ifdef __clang__
#pragma clang diagnostic pop
#endif
TONNAGE_TH_PAIRS(TONNAGE_TH_DECLARE_HOST_COPY)

#endif
