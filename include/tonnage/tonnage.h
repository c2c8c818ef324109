/* Tonnage's C interface, for C99 and for bindings to other languages.
 *
 * - A call that returns a status changes nothing if it fails, unless a GPU or a disk failed under
 *   it, or a read was cancelled. `tn_last_error` then names the cause.
 * - Each handle that a call gives out is released once. Releasing null does nothing.
 * - A null stream is no stream: the call is complete when it returns.
 * - Set `struct_size` to `sizeof` the struct. Zero is the default of every other field, and null
 *   options are all defaults. In a result, fields that the library doesn't know yet are zero.
 * - The C++ class or function of the same name has the details.
 */
#ifndef TONNAGE_H
#define TONNAGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t tn_status;
enum {
  TN_OK,
  TN_ERROR, /* Of no kind below. */
  TN_ERROR_INDEX,
  TN_ERROR_VALUE,
  TN_ERROR_FORMAT,
  TN_ERROR_TYPE,
  TN_ERROR_STATE,
  TN_ERROR_OUT_OF_MEMORY,
  TN_ERROR_DEVICE,
  TN_ERROR_SYSTEM,
  TN_ERROR_CANCELLED
};

/* The calling thread's latest failure, valid until its next. Empty before the first. */
const char* tn_last_error(void);
const char* tn_version(void);

/* Dtypes and devices */

typedef int32_t tn_dtype;
enum {
  TN_NO_DTYPE,
  TN_BOOL,
  TN_UINT8,
  TN_INT8,
  TN_INT16,
  TN_UINT16,
  TN_INT32,
  TN_UINT32,
  TN_INT64,
  TN_UINT64,
  TN_FLOAT8_E4M3FN,
  TN_FLOAT8_E5M2,
  TN_FLOAT16,
  TN_BFLOAT16,
  TN_FLOAT32,
  TN_FLOAT64,
  TN_COMPLEX64,
  TN_COMPLEX128
};

tn_status tn_dtype_parse(const char* name, tn_dtype* out);
tn_status tn_dtype_name(tn_dtype dtype, const char** out);
tn_status tn_dtype_size(tn_dtype dtype, int64_t* out);

/* TN_CUDA is the current GPU, and TN_CUDA_0 + n is GPU n. */
typedef int32_t tn_device;
enum { TN_CPU, TN_PINNED, TN_CUDA, TN_CUDA_0 };

int32_t tn_cuda_device_count(void);
tn_status tn_device_parse(const char* name, tn_device* out);
tn_status tn_device_of(const void* data, tn_device* out);

/* Streams */

typedef struct tn_stream tn_stream;

tn_status tn_stream_new(tn_device device, tn_stream** out);
/* Takes a cudaStream_t, or one of CUDA's handles for its default streams. Call `tn_stream_forget`
 * before you destroy it. */
tn_status tn_stream_wrap(void* handle, tn_device device, tn_stream** out);
tn_status tn_stream_forget(void* handle);
tn_status tn_stream_handle(const tn_stream* stream, void** out);
/* Later work on `stream` waits for the work queued so far on `other`. */
tn_status tn_stream_wait(const tn_stream* stream, const tn_stream* other);
tn_status tn_stream_idle(const tn_stream* stream, int32_t* out);
tn_status tn_stream_synchronize(const tn_stream* stream);
void tn_stream_release(tn_stream* stream);

/* Allocators */

typedef struct tn_allocator tn_allocator;

typedef int32_t tn_allocator_kind;
enum {
  TN_ALLOCATOR_DEFAULT,      /* The one that the device's new storages use. */
  TN_ALLOCATOR_DEFAULT_POOL, /* The device's own pool, even if that is another. */
  TN_ALLOCATOR_CUDA_MALLOC,
  TN_ALLOCATOR_CUDA_MALLOC_ASYNC,
  TN_ALLOCATOR_CUDA_MANAGED
};

typedef struct tn_pool_options {
  size_t struct_size;
  int64_t limit;            /* 0: none. */
  int64_t max_cached_bytes; /* 0: 1 GiB. */
} tn_pool_options;

/* Calls come from any thread. `stream` is a cudaStream_t on a GPU, and null on the host. */
typedef struct tn_allocator_callbacks {
  size_t struct_size;
  void* context;
  /* Aligned to 256 bytes on a GPU and to 64 on the host. Null if there is no memory. */
  void* (*allocate)(void* context, size_t bytes, void* stream);
  void (*deallocate)(void* context, void* data, size_t bytes, void* stream);
  /* May be null. Called once nothing uses the allocator, if it was made. */
  void (*destroy)(void* context);
} tn_allocator_callbacks;

/* A pool gives no peak of live bytes and no counts: those are -1. */
typedef struct tn_usage {
  size_t struct_size;
  int64_t live_bytes;
  int64_t peak_live_bytes;
  int64_t reserved_bytes;
  int64_t peak_reserved_bytes;
  int64_t allocations;
  int64_t deallocations;
} tn_usage;

tn_status tn_allocator_get(tn_allocator_kind kind, tn_device device, tn_allocator** out);
tn_status tn_allocator_new_pool(tn_device device, const tn_pool_options* options,
                                tn_allocator** out);
tn_status tn_allocator_new_custom(tn_device device, const tn_allocator_callbacks* callbacks,
                                  tn_allocator** out);
tn_status tn_allocator_new_limit(const tn_allocator* upstream, int64_t bytes, tn_allocator** out);
tn_status tn_allocator_new_statistics(const tn_allocator* upstream, tn_allocator** out);
/* With no `report`, a fault goes to stderr and the program aborts. */
tn_status tn_allocator_new_guard(const tn_allocator* upstream,
                                 void (*report)(void* context, const char* fault), void* context,
                                 tn_allocator** out);
tn_status tn_allocator_new_recorder(const tn_allocator* upstream, const char* path,
                                    tn_allocator** out);
/* Storages keep their allocator alive. */
void tn_allocator_release(tn_allocator* allocator);

/* Null restores the pool. */
tn_status tn_set_default_allocator(tn_device device, const tn_allocator* allocator);
tn_status tn_allocator_allocate(const tn_allocator* allocator, int64_t bytes,
                                const tn_stream* stream, void** out);
tn_status tn_allocator_deallocate(const tn_allocator* allocator, void* data, int64_t bytes,
                                  const tn_stream* stream);
tn_status tn_allocator_trim(const tn_allocator* allocator);
/* For a pool, or an allocator from `tn_allocator_new_statistics`. */
tn_status tn_allocator_usage(const tn_allocator* allocator, tn_usage* out);
tn_status tn_recorder_flush(const tn_allocator* recorder);
/* 0: none. */
tn_status tn_pool_set_limit(const tn_allocator* pool, int64_t bytes);
/* The callback returns nonzero if it freed something. Null removes it. */
tn_status tn_pool_set_out_of_memory_callback(const tn_allocator* pool,
                                             int32_t (*callback)(void* context, size_t bytes),
                                             void* context);
/* A view of a GPU's pool for graphs that share their memory, and never run at the same time. */
tn_status tn_pool_for_graphs(const tn_allocator* pool, tn_allocator** out);

/* A region is a GPU pool that can give its memory back for a while, and return it at the same
 * addresses. Calls refuse its memory meanwhile. Sleeping waits for all of the GPU's work, and with
 * `keep` moves the contents to the host. After TN_ERROR_OUT_OF_MEMORY, nothing has changed. */
tn_status tn_allocator_new_region(tn_device device, tn_allocator** out);
tn_status tn_region_sleep(const tn_allocator* region, int32_t keep);
tn_status tn_region_wake(const tn_allocator* region);
tn_status tn_region_is_asleep(const tn_allocator* region, int32_t* out);
/* Between these, it is its GPU's default allocator in the calling thread. */
tn_status tn_region_enter(const tn_allocator* region);
tn_status tn_region_leave(const tn_allocator* region);

/* Spans */

typedef struct tn_storage tn_storage;

/* Elements with a shape and any strides: in `storage` if that is set, and else in your own memory.
 */
typedef struct tn_view {
  size_t struct_size;
  const tn_storage* storage;
  void* data; /* These three are for your own memory. */
  tn_dtype dtype;
  tn_device device;
  int64_t offset; /* The index of the element whose indices are all 0. */
  int64_t rank;
  const size_t* shape;
  const int64_t*
      strides; /* In elements. They may be negative, or 0 in a source. Null: row-major. */
  int64_t read_only;
} tn_view;

/* One side of a copy: your own memory, or all of `storage`, or `view`, if one of those is set. */
typedef struct tn_span {
  size_t struct_size;
  const tn_storage* storage;
  void* data;
  int64_t size; /* The elements in a row. */
  tn_dtype dtype;
  tn_device device;
  int64_t pitch; /* The bytes from one row's start to the next. 0: there is one row. */
  int64_t rows;  /* With a pitch, the number of rows. */
  int64_t read_only;
  const tn_view* view;
} tn_span;

tn_status tn_copy(const tn_span* dst, const tn_span* src, const tn_stream* stream);
/* Two arrays of `count` spans. */
tn_status tn_copy_many(const tn_span* dsts, const tn_span* srcs, int64_t count,
                       const tn_stream* stream);
/* A value is one element of `dtype` in host memory, and is converted. */
tn_status tn_fill(const tn_span* dst, tn_dtype dtype, const void* value, const tn_stream* stream);
/* dst[i] = src[rows[i]], and dst[rows[i]] = src[i]. The indices are integers on any device. */
tn_status tn_gather(const tn_span* dst, const tn_span* src, const tn_span* rows,
                    const tn_stream* stream);
tn_status tn_scatter(const tn_span* dst, const tn_span* rows, const tn_span* src,
                     const tn_stream* stream);

/* Jobs run in the background, and keep their storages alive. Releasing one doesn't cancel it. */

typedef struct tn_job tn_job;

tn_status tn_copy_async(const tn_span* dsts, const tn_span* srcs, int64_t count,
                        const tn_stream* stream, tn_job** out);
/* Waits for at most `seconds`, which may be 0, and gives whether the job is done. */
tn_status tn_job_done(const tn_job* job, double seconds, int32_t* out);
tn_status tn_job_progress(const tn_job* job, int64_t* done, int64_t* total);
tn_status tn_job_cancel(const tn_job* job);
/* Waits until the job is done, and returns its own status. */
tn_status tn_job_result(const tn_job* job);
void tn_job_release(tn_job* job);

typedef struct tn_pinning tn_pinning;

/* Until it is released, spans may give this memory's device as TN_PINNED. */
tn_status tn_pinning_new(void* data, int64_t bytes, tn_pinning** out);
void tn_pinning_release(tn_pinning* pinning);

/* Storages */

typedef struct tn_map_options {
  size_t struct_size;
  int64_t size;   /* In elements. 0: all of the file from the offset. */
  int64_t offset; /* In bytes. */
  int32_t shared;
  tn_device device;
  const tn_stream* stream;
} tn_map_options;

typedef struct tn_storage_info {
  size_t struct_size;
  void* data;
  int64_t size;
  int64_t nbytes;
  tn_dtype dtype;
  tn_device device;
  int32_t is_view;
  int32_t is_read_only;
  int32_t is_shared;
  int32_t is_resizable;
} tn_storage_info;

tn_status tn_storage_new(int64_t size, tn_dtype dtype, tn_device device, const tn_stream* stream,
                         tn_storage** out);
tn_status tn_storage_new_with_allocator(int64_t size, tn_dtype dtype, const tn_allocator* allocator,
                                        const tn_stream* stream, tn_storage** out);
tn_status tn_storage_from_values(const tn_span* values, tn_dtype dtype, tn_device device,
                                 const tn_stream* stream, tn_storage** out);
/* If one of these three fails, the memory is still the caller's. */
tn_status tn_storage_adopt(const tn_span* memory, void (*deleter)(void* context, void* data),
                           void* context, const tn_stream* stream, tn_storage** out);
tn_status tn_storage_adopt_with_allocator(const tn_span* memory, const tn_allocator* allocator,
                                          const tn_stream* stream, tn_storage** out);
tn_status tn_storage_borrow(const tn_span* memory, const tn_stream* stream, tn_storage** out);
tn_status tn_storage_map_file(const char* path, tn_dtype dtype, const tn_map_options* options,
                              tn_storage** out);
/* Another handle to the same storage. */
tn_status tn_storage_retain(const tn_storage* storage, tn_storage** out);
void tn_storage_release(tn_storage* storage);

tn_status tn_storage_get_info(const tn_storage* storage, tn_storage_info* out);
tn_status tn_storage_get(const tn_storage* storage, int64_t index, tn_dtype dtype, void* value,
                         const tn_stream* stream);
tn_status tn_storage_set(const tn_storage* storage, int64_t index, tn_dtype dtype,
                         const void* value, const tn_stream* stream);
tn_status tn_storage_fill(const tn_storage* storage, tn_dtype dtype, const void* value,
                          const tn_stream* stream);
tn_status tn_storage_copy(const tn_storage* dst, const tn_storage* src, const tn_stream* stream);
tn_status tn_storage_view(const tn_storage* storage, int64_t offset, int64_t size,
                          tn_storage** out);
tn_status tn_storage_view_as(const tn_storage* storage, tn_dtype dtype, tn_storage** out);
tn_status tn_storage_resize(const tn_storage* storage, int64_t size, const tn_stream* stream);
tn_status tn_storage_reserve(const tn_storage* storage, int64_t max_size, const tn_stream* stream);
tn_status tn_storage_clone(const tn_storage* storage, const tn_stream* stream, tn_storage** out);
tn_status tn_storage_to(const tn_storage* storage, tn_device device, tn_dtype dtype,
                        const tn_stream* stream, tn_storage** out);
tn_status tn_storage_flush(const tn_storage* storage);
tn_status tn_storage_record_stream(const tn_storage* storage, const tn_stream* stream);

/* Checkpoints. Their text and shapes live as long as the handle. Text is UTF-8 and ends in a zero,
 * but may hold others, so it comes with its length. */

typedef struct tn_checkpoint tn_checkpoint;
typedef struct tn_items tn_items;

typedef struct tn_checkpoint_info {
  size_t struct_size;
  int64_t tensor_count;
  int64_t metadata_count;
} tn_checkpoint_info;

typedef struct tn_tensor_info {
  size_t struct_size;
  const char* name;
  int64_t name_length;
  const size_t* shape;
  int32_t rank;
  tn_dtype dtype;
  int64_t nbytes;
  /* Null, or a dtype that is carried as bytes, such as "F4", with the shape that they stand for. */
  const char* opaque_dtype;
  const size_t* opaque_shape;
  int64_t opaque_rank;
} tn_tensor_info;

typedef struct tn_metadata {
  size_t struct_size;
  const char* key;
  int64_t key_length;
  const char* value;
  int64_t value_length;
} tn_metadata;

/* Any function may be null. All run on the calling thread. */
typedef struct tn_observer {
  size_t struct_size;
  void* context;
  /* Counts the source's bytes. Returns zero to cancel. */
  int32_t (*progress)(void* context, int64_t done, int64_t total);
  /* Names a tensor in which a float was too large for the float that it became, or that the option
   * `dtype` turned into all zeros. Without it, a load or a save fails with TN_ERROR_VALUE instead.
   */
  void (*on_overflow)(void* context, const char* name, int64_t name_length);
  /* Gets a line about something odd that doesn't stop the call. */
  void (*on_warning)(void* context, const char* message);
} tn_observer;

/* With a null `access_key_id`, requests go unsigned. */
typedef struct tn_credentials {
  size_t struct_size;
  const char* access_key_id;
  const char* secret_access_key;
  const char* session_token; /* It may be null. */
} tn_credentials;

/* How to reach a path that starts with https://, http://, s3:// or hf://. */
typedef struct tn_remote {
  size_t struct_size;
  const char* endpoint; /* For s3://. Null: from AWS_ENDPOINT_URL. */
  const char* region;   /* Null: from AWS_REGION, or from the server. */
  /* It must last until the checkpoint and its jobs, or the save's job, are done and released. */
  void* context;
  /* Null: AWS's variables. Any thread may call it, one at a time: before the first request, and
   * when the server refuses what it gave. The texts must stay valid until the next call. Returns 0,
   * or an errno that fails the request. */
  int32_t (*credentials)(void* context, tn_credentials* out);
  const tn_metadata* headers; /* For the URL's own host alone. */
  int64_t header_count;
  int64_t connections; /* 0: 160. */
  int64_t retries;     /* 0: 6 in a row. -1: none. */
  int64_t timeout_ms;  /* How long a connection may be silent. 0: 15 s. */
  double max_overread; /* 0: a read transfers at most 1.2 times what it needs. */
} tn_remote;

typedef struct tn_open_options {
  size_t struct_size;
  const char* variant; /* Such as "fp16", or null for the default. */
  const tn_observer* observer;
  const char* const* only; /* Null, or patterns of the only tensors that it then has. */
  int64_t only_count;
  const char* key;      /* Null, or the subtree that it then has, such as "state_dict". */
  int64_t dequantize;   /* Lists quantised weights as numbers, which loads and reads then decode. */
  int64_t skip_objects; /* Takes a PyTorch file's tensors though it holds other classes' objects. */
  const tn_remote* remote; /* For a path that is a URL. */
} tn_open_options;

typedef struct tn_load_options {
  size_t struct_size;
  tn_device device;
  tn_dtype dtype; /* A float, or none to convert nothing. */
  const char* const* keep;
  int64_t keep_count;
  const tn_stream* stream;
  const tn_observer* observer;
  int64_t direct_io;
  const char* const* only; /* Null, or patterns. The other tensors get a null storage. */
  int64_t only_count;
  int64_t mmap;
} tn_load_options;

typedef struct tn_read_options {
  size_t struct_size;
  const tn_stream* stream;
  const tn_observer* observer;
  int64_t direct_io;
} tn_read_options;

/* Text that you give with a length of 0 goes up to its first zero. */

typedef struct tn_read_request {
  size_t struct_size;
  const char* name;
  int64_t name_length;
  const tn_span* dst;
  int64_t sliced; /* 0: the whole tensor. Otherwise from `begin` up to `end` on `axis`. */
  int64_t axis;
  int64_t begin;
  int64_t end;
  const tn_span* rows; /* Null, or indices on the first axis, as for tn_gather. */
} tn_read_request;

typedef struct tn_array {
  size_t struct_size;
  const char* name;
  int64_t name_length;
  const tn_storage* storage;
  const size_t* shape; /* With an opaque dtype, the shape that the bytes stand for. */
  int64_t rank;
  const char* opaque_dtype;
  const tn_view* view; /* If it is set, it stands for the storage and the shape. */
} tn_array;

typedef struct tn_save_options {
  size_t struct_size;
  const tn_metadata* metadata;
  int64_t metadata_count;
  int64_t shard_bytes; /* 0: one file. */
  const char* const* keep;
  int64_t keep_count;
  const tn_stream* stream;
  const tn_observer* observer;
  tn_dtype dtype;   /* As for a load. */
  int32_t reserved; /* 0. */
  const char* variant;
  /* Allows a save that loses something, or rounds the float32 tensors of a 16-bit model. */
  int64_t force;
  int64_t budget;          /* For tn_save_async: the most bytes in its snapshot. 0: the default. */
  const char* quantize;    /* Null, "fp8-block" or "fp8-channel". */
  const tn_remote* remote; /* For a path that starts with s3://. */
} tn_save_options;

/* Where a save sends a safetensors file that has no path, such as a pipe or an upload. */
typedef struct tn_sink {
  size_t struct_size;
  const char* name; /* What errors call the file, or null. */
  void* context;
  /* Takes all of the file's next bytes, on the thread that called the save. Returns 0, or an errno
   * value, which ends the save with TN_ERROR_SYSTEM. The sink then has less than the whole file. */
  int32_t (*write)(void* context, const void* bytes, int64_t size);
} tn_sink;

/* One checkpoint file that has no path: `size` bytes at `data`, or else those that `read` gives.
 * Either must stay valid and unchanged until the checkpoint, its items and its jobs are released.
 */
typedef struct tn_source {
  size_t struct_size;
  const char* name; /* For messages. It may be null. */
  int64_t size;
  const void* data;
  void* context;
  /* Fills all of `dst`, and returns 0 or an errno value. It runs on any thread, one at a time. */
  int32_t (*read)(void* context, int64_t offset, void* dst, int64_t size);
  int64_t is_thread_safe; /* Lets several threads run `read` at once. */
} tn_source;

tn_status tn_checkpoint_open(const char* path, tn_checkpoint** out);
tn_status tn_checkpoint_open_with(const char* path, const tn_open_options* options,
                                  tn_checkpoint** out);
tn_status tn_checkpoint_open_source(const tn_source* source, const tn_open_options* options,
                                    tn_checkpoint** out);
tn_status tn_checkpoint_get_info(const tn_checkpoint* checkpoint, tn_checkpoint_info* out);
tn_status tn_checkpoint_tensor(const tn_checkpoint* checkpoint, int64_t index, tn_tensor_info* out);
tn_status tn_checkpoint_metadata(const tn_checkpoint* checkpoint, int64_t index, tn_metadata* out);
/* Gives "string", or for GGUF a type such as "uint32" or "string[]", whose value is JSON. */
tn_status tn_checkpoint_metadata_type(const tn_checkpoint* checkpoint, int64_t index,
                                      const char** out);
/* Gives a storage for each tensor, in their order. `count` is the tensor count. */
tn_status tn_checkpoint_load(const tn_checkpoint* checkpoint, const tn_load_options* options,
                             tn_storage** out, int64_t count);
/* The same in the background. tn_job_storages waits for such a job, and gives its storages. */
tn_status tn_checkpoint_load_async(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                   tn_job** out);
tn_status tn_job_storages(const tn_job* job, tn_storage** out, int64_t count);
/* Loads into your own memory. On the calling thread, `allocate` gets each tensor as the options
 * make it, valid for that call. It gives `nbytes` of new memory on the options' device, or null if
 * it has none. Once this returns, with any status, nothing writes to that memory. */
tn_status tn_checkpoint_load_into(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                  void* (*allocate)(void* context, const tn_tensor_info* tensor),
                                  void* context);
/* Loads the tensors one at a time, and reads ahead. tn_items_next gives a tensor's index and its
 * storage, or after the last one -1 and null. */
tn_status tn_checkpoint_items(const tn_checkpoint* checkpoint, const tn_load_options* options,
                              tn_items** out);
tn_status tn_items_next(tn_items* items, int64_t* index, tn_storage** out);
void tn_items_release(tn_items* items);
/* Gives the index of the tensor of that name. */
tn_status tn_checkpoint_find(const tn_checkpoint* checkpoint, const char* name, int64_t name_length,
                             int64_t* out);
tn_status tn_checkpoint_read(const tn_checkpoint* checkpoint, const tn_read_request* requests,
                             int64_t count, const tn_read_options* options);
/* The same in the background, once it has checked the requests. `on_read` may be null. On the job's
 * thread, it gets the index of each request whose destination is filled. */
tn_status tn_checkpoint_read_async(const tn_checkpoint* checkpoint, const tn_read_request* requests,
                                   int64_t count, const tn_read_options* options,
                                   void (*on_read)(void* context, int64_t request), void* context,
                                   tn_job** out);
tn_status tn_checkpoint_save(const tn_checkpoint* checkpoint, const char* path,
                             const tn_save_options* options);
tn_status tn_checkpoint_save_to_sink(const tn_checkpoint* checkpoint, const tn_sink* sink,
                                     const tn_save_options* options);
void tn_checkpoint_release(tn_checkpoint* checkpoint);

/* Decodes whole blocks of one of GGUF's encodings, such as "q4_k", to a float dtype, or to float32.
 */
tn_status tn_dequantize(const tn_storage* blocks, const char* encoding, tn_device device,
                        tn_dtype dtype, const tn_stream* stream, tn_storage** out);
tn_status tn_save(const char* path, const tn_array* arrays, int64_t count,
                  const tn_save_options* options);
tn_status tn_save_to_sink(const tn_sink* sink, const tn_array* arrays, int64_t count,
                          const tn_save_options* options);
/* Once it returns, the arrays may change. A job's observer runs on the job's thread too, and its
 * context must last until the job is both done and released. */
tn_status tn_save_async(const char* path, const tn_array* arrays, int64_t count,
                        const tn_save_options* options, tn_job** out);

/* Packed weights stay quantised in memory, and are decoded at each use. */

typedef struct tn_packed tn_packed;

/* The shape and the encoding live as long as the handle. */
typedef struct tn_packed_info {
  size_t struct_size;
  const size_t* shape; /* The shape of the numbers. */
  int64_t rank;
  const char* encoding;
  int64_t nbytes;
  tn_dtype dtype; /* The one that a load with `dequantize` would give. */
  tn_device device;
} tn_packed_info;

/* As tn_checkpoint_load, for a checkpoint that was opened with `dequantize`. A quantised weight
 * gets a handle in `packed`, any other tensor gets one in `storages`, and the other handle is null.
 */
tn_status tn_checkpoint_load_packed(const tn_checkpoint* checkpoint, const tn_load_options* options,
                                    tn_storage** storages, tn_packed** packed, int64_t count);
tn_status tn_packed_get_info(const tn_packed* packed, tn_packed_info* out);
/* `dst` has a float dtype. `rows` is null, or indices on the first axis, as for tn_gather. */
tn_status tn_dequantize_into(const tn_span* dst, const tn_packed* packed, const tn_span* rows,
                             const tn_stream* stream);
void tn_packed_release(tn_packed* packed);

/* A residency keeps a checkpoint's tensors within a budget of a device's memory, and lends them out
 * for each use. A weight's number is its index in the checkpoint. */

typedef struct tn_residency tn_residency;

typedef struct tn_residency_options {
  size_t struct_size;
  tn_device device;
  tn_dtype dtype;   /* As for a load, but a number that is too large for it is no error. */
  int64_t budget;   /* In bytes. 0: none. */
  double pin_share; /* 0: half of the host's free memory. -1: none. */
  int64_t compress; /* 0: pinned bfloat16 weights are kept in a lossless encoding. -1: plain. */
} tn_residency_options;

typedef struct tn_residency_usage {
  size_t struct_size;
  int64_t resident_bytes;
  int64_t peak_bytes;
  int64_t fetched_bytes;
  int64_t pinned_bytes;
} tn_residency_usage;

tn_status tn_residency_new(const tn_checkpoint* checkpoint, const tn_residency_options* options,
                           tn_residency** out);
/* Gives the weight's numbers, for later work on `stream`. Once that work is queued, release the
 * storage and then the weight. */
tn_status tn_residency_acquire_weight(tn_residency* residency, int64_t weight,
                                      const tn_stream* stream, tn_storage** out);
tn_status tn_residency_release_weight(tn_residency* residency, int64_t weight,
                                      const tn_stream* stream);
/* Writes the weight's numbers, or those of some rows, to `dst`. */
tn_status tn_residency_read(tn_residency* residency, int64_t weight, const tn_span* dst,
                            const tn_span* rows, const tn_stream* stream);
tn_status tn_residency_get_usage(const tn_residency* residency, tn_residency_usage* out);
void tn_residency_release(tn_residency* residency);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
