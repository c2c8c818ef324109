/* Memory, allocators and error handlers as a THC program has them. */
#ifndef TONNAGE_TESTS_THC_SUPPORT_H
#define TONNAGE_TESTS_THC_SUPPORT_H

#include <THC/THCStorage.h>
#include <setjmp.h>

#include "c/check.h"

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)

/* cudaMalloc and cudaFree, reached so that the simulated device has them too. */
static void* raw_malloc(bool on_gpu, long bytes) {
  if (!on_gpu) {
    return malloc(bytes);
  }
  tn_allocator* heap = NULL;
  void* data = NULL;
  CHECK(tn_allocator_get(TN_ALLOCATOR_CUDA_MALLOC, TN_CUDA, &heap) == TN_OK);
  CHECK(tn_allocator_allocate(heap, bytes, NULL, &data) == TN_OK);
  tn_allocator_release(heap);
  return data;
}

static void raw_free(bool on_gpu, void* data) {
  if (!on_gpu) {
    free(data);
    return;
  }
  tn_allocator* heap = NULL;
  CHECK(tn_allocator_get(TN_ALLOCATOR_CUDA_MALLOC, TN_CUDA, &heap) == TN_OK);
  CHECK(tn_allocator_deallocate(heap, data, 0, NULL) == TN_OK);
  tn_allocator_release(heap);
}

/* False once it is freed. On the host, LeakSanitizer does this check. */
static bool is_on_gpu(const void* data) {
  tn_device device = TN_CPU;
  CHECK(tn_device_of(data, &device) == TN_OK);
  return device >= TN_CUDA_0;
}

/* The context of a custom allocator. Its blocks are roomy, so that realloc never moves one. */
typedef struct {
  bool on_gpu;
  bool is_full;
  int mallocs, reallocs, frees;
  long last_bytes;
} Heap;

static void* heap_malloc(void* context, long bytes) {
  Heap* const heap = context;
  heap->last_bytes = bytes;
  heap->mallocs += !heap->is_full;
  return heap->is_full ? NULL : raw_malloc(heap->on_gpu, 1024);
}

static void* heap_realloc(void* context, void* data, long bytes) {
  Heap* const heap = context;
  heap->last_bytes = bytes;
  heap->reallocs += !heap->is_full;
  return heap->is_full ? NULL : data;
}

static void heap_free(void* context, void* data) {
  Heap* const heap = context;
  ++heap->frees;
  raw_free(heap->on_gpu, data);
}

static THAllocator with_realloc = {heap_malloc, heap_realloc, heap_free};
static THAllocator without_realloc = {heap_malloc, NULL, heap_free};

enum { no_argument = -1 };

static struct {
  jmp_buf* target; /* Null: the handler returns. */
  int argument;
  char message[512];
} caught;

static void on_argument_error(int argument, const char* message, void* data) {
  CHECK(data == &caught);
  caught.argument = argument;
  snprintf(caught.message, sizeof caught.message, "%s", message);
  if (caught.target != NULL) {
    longjmp(*caught.target, 1);
  }
}

static void on_error(const char* message, void* data) {
  on_argument_error(no_argument, message, data);
}

/* The handlers are set only here, so that any other error ends the program. */
#define FAILS(call, number, text)                                                                \
  do {                                                                                           \
    jmp_buf target;                                                                              \
    caught.target = &target;                                                                     \
    THSetErrorHandler(on_error, &caught);                                                        \
    THSetArgErrorHandler(on_argument_error, &caught);                                            \
    if (setjmp(target) == 0) {                                                                   \
      call;                                                                                      \
      check(0, "failure of " #call, __func__, __LINE__);                                         \
    }                                                                                            \
    caught.target = NULL;                                                                        \
    THSetErrorHandler(NULL, NULL);                                                               \
    THSetArgErrorHandler(NULL, NULL);                                                            \
    check(caught.argument == (number) && strstr(caught.message, text), caught.message, __func__, \
          __LINE__);                                                                             \
  } while (0)

#endif
