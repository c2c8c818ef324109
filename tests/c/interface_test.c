/* Calls every function of the C interface, on the device that its argument names. */
#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "check.h"

#define OK(call) CHECK((call) == TN_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(tn_last_error(), text))

static tn_device device;
static tn_stream* stream; /* Null on the host. */

static tn_span ints(int32_t* data, int64_t size) {
  return (tn_span){.struct_size = sizeof(tn_span), .data = data, .size = size, .dtype = TN_INT32};
}

static tn_span all_of(const tn_storage* storage) {
  return (tn_span){.struct_size = sizeof(tn_span), .storage = storage};
}

static tn_storage_info info_of(const tn_storage* storage) {
  tn_storage_info info = {.struct_size = sizeof info};
  OK(tn_storage_get_info(storage, &info));
  return info;
}

static tn_storage* with_digits(const char* digits, tn_dtype dtype) {
  int32_t values[16];
  const tn_span span = ints(values, (int64_t)strlen(digits));
  for (int index = 0; index < span.size; ++index) {
    values[index] = digits[index] - '0';
  }
  tn_storage* storage = NULL;
  OK(tn_storage_from_values(&span, dtype, device, stream, &storage));
  return storage;
}

static int holds(const tn_storage* storage, const char* digits) {
  int same = info_of(storage).size == (int64_t)strlen(digits);
  for (int index = 0; same && digits[index] != '\0'; ++index) {
    int32_t value = -1;
    OK(tn_storage_get(storage, index, TN_INT32, &value, NULL));
    same = value == digits[index] - '0';
  }
  return same;
}

static void count(void* context, void* data) { *(int*)context += data != NULL; }

static void names_round_trip(void) {
  const char* const names[] = {"bool",        "uint8",     "int8",     "int16",   "uint16",
                               "int32",       "uint32",    "int64",    "uint64",  "float8_e4m3fn",
                               "float8_e5m2", "float16",   "bfloat16", "float32", "float64",
                               "complex64",   "complex128"};
  const tn_dtype dtypes[] = {
      TN_BOOL,     TN_UINT8,   TN_INT8,    TN_INT16,         TN_UINT16,      TN_INT32,
      TN_UINT32,   TN_INT64,   TN_UINT64,  TN_FLOAT8_E4M3FN, TN_FLOAT8_E5M2, TN_FLOAT16,
      TN_BFLOAT16, TN_FLOAT32, TN_FLOAT64, TN_COMPLEX64,     TN_COMPLEX128};
  for (int index = 0; index < 17; ++index) {
    tn_dtype dtype = -1;
    const char* name = NULL;
    OK(tn_dtype_parse(names[index], &dtype));
    OK(tn_dtype_name(dtype, &name));
    CHECK(dtype == dtypes[index] && strcmp(name, names[index]) == 0);
  }
  int64_t size = 0;
  tn_device parsed = 0;
  CHECK(tn_dtype_size(TN_COMPLEX128, &size) == TN_OK && size == 16);
  CHECK(tn_device_parse("cuda:3", &parsed) == TN_OK && parsed == TN_CUDA_0 + 3);
  CHECK(tn_device_parse("cuda", &parsed) == TN_OK && parsed == TN_CUDA);
  FAILS(tn_dtype_size(18, &size), TN_ERROR_VALUE, "18 is not a tn_dtype");
  FAILS(tn_device_parse("gpu", &parsed), TN_ERROR_VALUE, "gpu");
  CHECK(strchr(tn_version(), '.') != NULL);
}

static void storages_change_and_share(void) {
  tn_storage* storage = NULL;
  tn_storage* made[5] = {NULL};
  OK(tn_storage_new(3, TN_FLOAT16, device, stream, &storage));
  OK(tn_storage_retain(storage, &made[0]));
  OK(tn_storage_reserve(storage, 100, stream));
  OK(tn_storage_fill(storage, TN_FLOAT64, &(double){7}, stream));
  OK(tn_storage_clone(storage, stream, &made[1]));
  OK(tn_storage_view(storage, 1, 2, &made[2]));
  OK(tn_storage_resize(storage, 4, stream));
  OK(tn_storage_set(storage, 3, TN_INT8, &(int8_t){5}, stream));
  OK(tn_storage_fill(made[2], TN_INT8, &(int8_t){0}, stream));
  OK(tn_storage_to(storage, TN_CPU, TN_INT64, stream, &made[3]));
  OK(tn_storage_view_as(made[2], TN_UINT8, &made[4]));
  FAILS(tn_storage_resize(storage, 1, stream), TN_ERROR_STATE, "view");
  FAILS(tn_storage_flush(storage), TN_ERROR_STATE, "shared mapping");
  const tn_storage_info info = info_of(made[2]);
  tn_device found = -1;
  OK(tn_device_of(info.data, &found));
  CHECK(info.nbytes == 4 && info.dtype == TN_FLOAT16 && info.device == device && found == device);
  CHECK(info.is_view && !info.is_resizable && !info.is_read_only && !info.is_shared);
  tn_storage_release(storage);
  const char* const expected[] = {"7005", "777", "00", "7005", "0000"};
  for (int index = 0; index < 5; ++index) {
    CHECK(holds(made[index], expected[index]));
    tn_storage_release(made[index]);
  }
}

static void spans_copy_and_fill(void) {
  int32_t grid[] = {1, 2, 9, 3, 4, 9};
  tn_storage* const first = with_digits("0000", TN_FLOAT32);
  tn_storage* const second = with_digits("0000", TN_UINT8);
  tn_span rows = ints(grid, 2);
  rows.rows = 2;
  rows.pitch = 12;
  const tn_span dsts[] = {all_of(first), all_of(second)};
  const tn_span srcs[] = {ints(grid, 4), ints(grid + 2, 4)};
  OK(tn_copy(&dsts[0], &rows, stream));
  OK(tn_storage_copy(second, first, stream));
  CHECK(holds(second, "1234"));
  OK(tn_fill(&rows, TN_FLOAT32, &(float){5.5F}, NULL));
  OK(tn_copy_many(dsts, srcs, 2, stream));
  CHECK(holds(first, "5595") && holds(second, "9559"));
  OK(tn_fill(&dsts[0], TN_INT32, &grid[2], stream));
  CHECK(holds(first, "9999"));
  tn_storage_release(first);
  tn_storage_release(second);
}

static void memory_is_adopted_and_borrowed(void) {
  int32_t values[] = {4, 2};
  tn_span span = ints(values, 2);
  tn_storage* storage = NULL;
  int deleted = 0;
  OK(tn_storage_adopt(&span, count, &deleted, NULL, &storage));
  CHECK(holds(storage, "42") && deleted == 0);
  tn_storage_release(storage);
  CHECK(deleted == 1);

  span.read_only = 1;
  OK(tn_storage_borrow(&span, NULL, &storage));
  CHECK(info_of(storage).data == values && info_of(storage).is_read_only);
  FAILS(tn_storage_set(storage, 0, TN_INT32, &deleted, NULL), TN_ERROR_VALUE, "read-only");
  tn_storage_release(storage);
}

static void files_are_mapped(void) {
  const TemporaryFile file = file_with("\1\2\3", 3);
  tn_map_options options = {.struct_size = sizeof options, .offset = 1, .device = device};
  tn_storage* storage = NULL;
  OK(tn_storage_map_file(file.path, TN_UINT8, &options, &storage));
  CHECK(holds(storage, "23") && info_of(storage).device == device);
  tn_storage_release(storage);
  options = (tn_map_options){.struct_size = sizeof options, .size = 2, .offset = 2, .shared = 1};
  OK(tn_storage_map_file(file.path, TN_UINT8, &options, &storage));
  OK(tn_storage_fill(storage, TN_UINT8, "\7", NULL));
  OK(tn_storage_flush(storage));
  tn_storage_release(storage);
  CHECK(file_holds(&file, "\1\2\7\7", 4) && remove(file.path) == 0);
  FAILS(tn_storage_map_file(file.path, TN_UINT8, NULL, &storage), TN_ERROR_SYSTEM, file.path);
}

static void checkpoints_are_listed_and_loaded(void) {
  char contents[] =
      "?\0\0\0\0\0\0\0{\"__metadata__\":{\"k\":\"v\\u0000w\"},"
      "\"w\":{\"dtype\":\"F16\",\"shape\":[1,2],\"data_offsets\":[0,4]}}\0\x3C\0\x40";
  contents[0] = sizeof contents - 13;
  const TemporaryFile file = file_with(contents, sizeof contents - 1);
  tn_checkpoint* checkpoint = NULL;
  tn_checkpoint_info info = {.struct_size = sizeof info};
  tn_tensor_info tensor = {.struct_size = sizeof tensor};
  tn_metadata entry = {.struct_size = sizeof entry};
  OK(tn_checkpoint_open(file.path, &checkpoint));
  OK(tn_checkpoint_get_info(checkpoint, &info));
  OK(tn_checkpoint_tensor(checkpoint, 0, &tensor));
  OK(tn_checkpoint_metadata(checkpoint, 0, &entry));
  CHECK(info.tensor_count == 1 && info.metadata_count == 1 && strcmp(tensor.name, "w") == 0);
  CHECK(tensor.rank == 2 && tensor.shape[1] == 2 && tensor.dtype == TN_FLOAT16);
  CHECK(strcmp(entry.key, "k") == 0 && entry.value_length == 3 && entry.value[2] == 'w');
  const char* type = NULL;
  OK(tn_checkpoint_metadata_type(checkpoint, 0, &type));
  CHECK(strcmp(type, "string") == 0);
  FAILS(tn_checkpoint_tensor(checkpoint, 1, &tensor), TN_ERROR_INDEX, "index 1");

  const char* const keep = "w*";
  tn_load_options options = {sizeof options, device, TN_FLOAT64, &keep, 0, stream,
                             NULL,           0,      NULL,       0,     0};
  tn_storage* storage = NULL;
  FAILS(tn_checkpoint_load(checkpoint, &options, &storage, 2), TN_ERROR_VALUE, "count is 2");
  for (; options.keep_count < 2; ++options.keep_count) {
    OK(tn_checkpoint_load(checkpoint, &options, &storage, 1));
    CHECK(holds(storage, "12") && info_of(storage).device == device);
    CHECK(info_of(storage).dtype == (options.keep_count == 0 ? TN_FLOAT64 : TN_FLOAT16));
    tn_storage_release(storage);
  }
  tn_checkpoint_release(checkpoint);
  CHECK(truncate(file.path, 20) == 0);
  FAILS(tn_checkpoint_open(file.path, &checkpoint), TN_ERROR_FORMAT, file.path);
  CHECK(remove(file.path) == 0);
}

/* GGUF with one tensor "w", which is one block of Q8_0: the scale 2, and codes of 3. */
static TemporaryFile quantised_file(void) {
  char contents[64 + 34] =
      "GGUF\3\0\0\0\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0w\1\0\0\0\x20\0\0\0\0\0\0\0\x08";
  contents[65] = 0x40;
  memset(contents + 66, 3, 32);
  return file_with(contents, sizeof contents);
}

static void quantised_weights_are_decoded(void) {
  const TemporaryFile file = quantised_file();
  const tn_load_options onto = {.struct_size = sizeof onto, .device = device};
  for (tn_open_options options = {.struct_size = sizeof options}; options.dequantize < 2;
       ++options.dequantize) {
    tn_checkpoint* checkpoint = NULL;
    tn_storage* storage = NULL;
    OK(tn_checkpoint_open_with(file.path, &options, &checkpoint));
    OK(tn_checkpoint_load(checkpoint, &onto, &storage, 1));
    if (options.dequantize == 0) {
      tn_storage* const blocks = storage;
      FAILS(tn_dequantize(blocks, "q4_0", device, TN_FLOAT16, stream, &storage), TN_ERROR_VALUE,
            "whole blocks");
      OK(tn_dequantize(blocks, "q8_0", device, TN_FLOAT16, stream, &storage));
      tn_storage_release(blocks);
    }
    CHECK(holds(storage, "66666666666666666666666666666666"));
    tn_storage_release(storage);
    tn_checkpoint_release(checkpoint);
  }
  CHECK(remove(file.path) == 0);
}

static void quantised_weights_stay_packed(void) {
  const TemporaryFile file = quantised_file();
  const tn_open_options options = {.struct_size = sizeof options, .dequantize = 1};
  const tn_load_options onto = {.struct_size = sizeof onto, .device = device, .dtype = TN_FLOAT16};
  tn_checkpoint* checkpoint = NULL;
  tn_storage* plain = NULL;
  tn_packed* packed = NULL;
  OK(tn_checkpoint_open_with(file.path, &options, &checkpoint));
  FAILS(tn_checkpoint_load_packed(checkpoint, &onto, &plain, NULL, 1), TN_ERROR_VALUE, "null");
  OK(tn_checkpoint_load_packed(checkpoint, &onto, &plain, &packed, 1));
  tn_checkpoint_release(checkpoint);
  tn_packed_info info = {.struct_size = sizeof info};
  OK(tn_packed_get_info(packed, &info));
  CHECK(plain == NULL && info.rank == 1 && info.shape[0] == 32 && info.nbytes == 34);
  CHECK(strcmp(info.encoding, "q8_0") == 0 && info.dtype == TN_FLOAT16 && info.device == device);

  tn_storage* const numbers = with_digits("00", TN_FLOAT32);
  int32_t indices[] = {31, 0};
  const tn_span dst = all_of(numbers);
  const tn_span rows = ints(indices, 2);
  FAILS(tn_dequantize_into(&dst, packed, NULL, stream), TN_ERROR_VALUE, "32");
  OK(tn_dequantize_into(&dst, packed, &rows, stream));
  tn_packed_release(packed);
  CHECK(holds(numbers, "66"));
  tn_storage_release(numbers);
  CHECK(remove(file.path) == 0);
}

static void a_residency_lends_weights_within_its_budget(void) {
  const char contents[] =
      "\x6B\0\0\0\0\0\0\0{\"a\":{\"dtype\":\"U8\",\"shape\":[2],\"data_offsets\":[0,2]},"
      "\"b\":{\"dtype\":\"F16\",\"shape\":[1],\"data_offsets\":[2,4]}} \1\2\0\x42";
  const TemporaryFile file = file_with(contents, sizeof contents - 1);
  tn_checkpoint* checkpoint = NULL;
  tn_residency* residency = NULL;
  tn_residency_options options = {sizeof options, device, TN_FLOAT32, .budget = 1, .pin_share = -1};
  OK(tn_checkpoint_open(file.path, &checkpoint));
  FAILS(tn_residency_new(checkpoint, &options, &residency), TN_ERROR_VALUE, "works is 512");
  options.budget = 512;
  OK(tn_residency_new(checkpoint, &options, &residency));
  tn_checkpoint_release(checkpoint);
  for (int64_t weight = 0; weight < 2; ++weight) {
    tn_storage* numbers = NULL;
    OK(tn_residency_acquire_weight(residency, weight, stream, &numbers));
    CHECK(holds(numbers, weight == 0 ? "12" : "3") && info_of(numbers).device == device);
    CHECK(info_of(numbers).dtype == (weight == 0 ? TN_UINT8 : TN_FLOAT32));
    tn_storage_release(numbers);
    OK(tn_residency_release_weight(residency, weight, stream));
  }
  FAILS(tn_residency_release_weight(residency, 0, stream), TN_ERROR_STATE, "more often");
  FAILS(tn_residency_release_weight(residency, 2, stream), TN_ERROR_INDEX, "no weight 2");
  int32_t index = 1;
  int32_t value = 0;
  const tn_span dst = ints(&value, 1);
  const tn_span rows = ints(&index, 1);
  OK(tn_residency_read(residency, 0, &dst, &rows, NULL));
  tn_residency_usage usage = {.struct_size = sizeof usage};
  OK(tn_residency_get_usage(residency, &usage));
  CHECK(value == 2 && usage.peak_bytes == 512 && usage.fetched_bytes >= 4);
  CHECK(usage.resident_bytes == 0 && usage.pinned_bytes == 0);
  tn_residency_release(residency);
  CHECK(remove(file.path) == 0);
}

static int32_t read_unless_null(void* context, int64_t offset, void* dst, int64_t size) {
  const char* const* const contents = (const char* const*)context;
  if (*contents == NULL) {
    return EIO;
  }
  memcpy(dst, *contents + offset, (size_t)size);
  return 0;
}

static void a_checkpoint_opens_from_memory_or_a_function(void) {
  const char contents[] =
      "\x35\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"U8\",\"shape\":[2],\"data_offsets\":[0,2]}}\1\2";
  const char* readable = contents;
  const tn_load_options onto = {.struct_size = sizeof onto, .device = device};
  tn_source source = {.struct_size = sizeof source, .name = "mine", .size = sizeof contents - 1};
  tn_checkpoint* checkpoint = NULL;
  tn_storage* storage = NULL;
  FAILS(tn_checkpoint_open_source(&source, NULL, &checkpoint), TN_ERROR_VALUE, "either");
  for (int by_function = 0; by_function < 2; ++by_function) {
    tn_checkpoint_release(checkpoint);
    source.data = by_function ? NULL : contents;
    source.read = by_function ? read_unless_null : NULL;
    source.context = (void*)&readable;
    OK(tn_checkpoint_open_source(&source, NULL, &checkpoint));
    OK(tn_checkpoint_load(checkpoint, &onto, &storage, 1));
    CHECK(holds(storage, "12"));
    tn_storage_release(storage);
  }
  readable = NULL;
  FAILS(tn_checkpoint_load(checkpoint, &onto, &storage, 1), TN_ERROR_SYSTEM, "mine: can't read");
  tn_checkpoint_release(checkpoint);
}

static int32_t go_on_while_set(void* context, int64_t done, int64_t total) {
  CHECK(done <= total);
  return *(const int*)context;
}

static void count_overflow(void* context, const char* name, int64_t length) {
  CHECK(length == 1 && strcmp(name, "w") == 0);
  ++*(int*)context;
}

typedef struct Received {
  char bytes[256];
  size_t size;
  size_t room;
} Received;

static int32_t receive(void* context, const void* bytes, int64_t size) {
  Received* const received = context;
  if ((size_t)size > received->room - received->size) {
    return ENOSPC;
  }
  memcpy(received->bytes + received->size, bytes, (size_t)size);
  received->size += (size_t)size;
  return 0;
}

static void checkpoints_are_saved_and_read_in_slices(void) {
  const TemporaryFile file = file_with("", 0);
  int32_t values[] = {1, 2, 3, 100000};
  const tn_span span = ints(values, 4);
  tn_storage* weights = NULL;
  OK(tn_storage_from_values(&span, TN_FLOAT32, device, stream, &weights));
  const size_t square[] = {2, 2};
  const size_t packed[] = {32};
  tn_array arrays[] = {{sizeof *arrays, "w", 0, weights, square, 2, NULL, NULL},
                       {sizeof *arrays, "w", 0, weights, packed, 1, "F4", NULL}};
  const tn_metadata entry = {sizeof entry, "k", 0, "v\0w", 3};
  int state = 0;
  const tn_observer observer = {sizeof observer, &state, go_on_while_set, count_overflow, NULL};
  const tn_save_options options = {.struct_size = sizeof options,
                                   .metadata = &entry,
                                   .metadata_count = 1,
                                   .stream = stream,
                                   .observer = &observer,
                                   .dtype = TN_FLOAT16};
  FAILS(tn_save(file.path, arrays, 2, NULL), TN_ERROR_VALUE, "twice");
  arrays[1].name = "packed";
  FAILS(tn_save(file.path, arrays, 2, &options), TN_ERROR_CANCELLED, "cancelled");
  CHECK(file_holds(&file, "", 0));
  state = 1;
  OK(tn_save(file.path, arrays, 2, &options));
  CHECK(state == 2);

  tn_checkpoint* checkpoint = NULL;
  OK(tn_checkpoint_open(file.path, &checkpoint));
  OK(tn_checkpoint_save(checkpoint, file.path, NULL));
  Received received = {.room = sizeof received.bytes};
  tn_sink sink = {sizeof sink, "upload", &received, receive};
  OK(tn_checkpoint_save_to_sink(checkpoint, &sink, NULL));
  CHECK(file_holds(&file, received.bytes, received.size));
  received.room = received.size;
  FAILS(tn_save_to_sink(&sink, arrays, 2, NULL), TN_ERROR_SYSTEM, "upload: can't write: No space");
  sink.write = NULL;
  FAILS(tn_save_to_sink(&sink, arrays, 2, NULL), TN_ERROR_VALUE, "write");
  tn_checkpoint_release(checkpoint);
  OK(tn_checkpoint_open(file.path, &checkpoint));
  int64_t index = -1;
  tn_tensor_info tensor = {.struct_size = sizeof tensor};
  tn_metadata kept = {.struct_size = sizeof kept};
  FAILS(tn_checkpoint_find(checkpoint, "gone", 0, &index), TN_ERROR_VALUE, "no tensor");
  OK(tn_checkpoint_find(checkpoint, "packed!", 6, &index));
  OK(tn_checkpoint_tensor(checkpoint, index, &tensor));
  OK(tn_checkpoint_metadata(checkpoint, 0, &kept));
  CHECK(strcmp(tensor.opaque_dtype, "F4") == 0 && tensor.opaque_shape[0] == 32 &&
        tensor.shape[0] == 16);
  CHECK(kept.value_length == 3);

  const tn_span column = ints(values, 2);
  tn_read_request request = {sizeof request, "w", 0, &column, 0, 1, 0, 1, NULL};
  FAILS(tn_checkpoint_read(checkpoint, &request, 1, NULL), TN_ERROR_VALUE, "sliced");
  request.sliced = 1;
  OK(tn_checkpoint_read(checkpoint, &request, 1, NULL));
  CHECK(values[0] == 1 && values[1] == 3);
  tn_checkpoint_release(checkpoint);
  tn_storage_release(weights);
  CHECK(remove(file.path) == 0);
}

static void views_turn_gather_and_scatter(void) {
  tn_storage* const matrix = with_digits("123456", TN_INT16);
  tn_storage* const result = with_digits("000000", TN_FLOAT32);
  const size_t shape[] = {3, 2};
  const int64_t strides[] = {-1, 3};
  tn_view view = {.struct_size = sizeof view,
                  .storage = matrix,
                  .offset = 2,
                  .rank = 2,
                  .shape = shape,
                  .strides = strides};
  const tn_span turned = {.struct_size = sizeof turned, .view = &view};
  tn_span flat = all_of(result);
  flat.struct_size = offsetof(tn_span, view); /* As a program built with an older header has it. */
  OK(tn_copy(&flat, &turned, stream));
  CHECK(holds(result, "362514"));
  int32_t indices[] = {2, 2, 0};
  const tn_span rows = ints(indices, 3);
  OK(tn_gather(&flat, &turned, &rows, stream));
  CHECK(holds(result, "141436"));
  indices[1] = 1;
  OK(tn_scatter(&turned, &rows, &flat, stream));
  CHECK(holds(matrix, "113446"));
  indices[1] = 3;
  FAILS(tn_gather(&flat, &turned, &rows, stream), TN_ERROR_INDEX, "out of range");
  view.offset = 1;
  FAILS(tn_copy(&flat, &turned, stream), TN_ERROR_INDEX, "fit");
  tn_storage_release(matrix);
  tn_storage_release(result);
}

static void* give_own_memory(void* context, const tn_tensor_info* tensor) {
  CHECK(strcmp(tensor->name, "w") == 0 && tensor->dtype == TN_INT8 && tensor->nbytes == 3);
  return context;
}

static void note_request(void* context, int64_t request) { *(int64_t*)context = request; }

static void jobs_copy_save_and_load(void) {
  const TemporaryFile file = file_with("", 0);
  tn_storage* const digits = with_digits("123", TN_INT32);
  tn_storage* copied = with_digits("000", TN_INT8);
  const tn_span dst = all_of(copied);
  const tn_span src = all_of(digits);
  tn_job* job = NULL;
  int32_t is_done = 0;
  int64_t done = 0;
  int64_t total = 0;
  OK(tn_copy_async(&dst, &src, 1, stream, &job));
  OK(tn_job_done(job, 600, &is_done));
  OK(tn_job_cancel(job)); /* Too late. */
  OK(tn_job_result(job));
  OK(tn_job_progress(job, &done, &total));
  CHECK(is_done && done == 12 && total == 12 && holds(copied, "123"));
  FAILS(tn_job_storages(job, &copied, 1), TN_ERROR_TYPE, "load");
  tn_job_release(job);

  const size_t shape[] = {3};
  const tn_array array = {sizeof array, "w", 0, copied, shape, 1, NULL, NULL};
  OK(tn_save_async("/dev/null/a", &array, 1, NULL, &job));
  FAILS(tn_job_result(job), TN_ERROR_SYSTEM, "/dev/null");
  tn_job_release(job);
  OK(tn_save_async(file.path, &array, 1, NULL, &job));
  tn_storage_release(copied);
  OK(tn_job_result(job));
  tn_job_release(job);

  tn_checkpoint* checkpoint = NULL;
  OK(tn_checkpoint_open(file.path, &checkpoint));
  int32_t index = 2;
  int32_t value = 0;
  const tn_span rows = ints(&index, 1);
  const tn_span picked = ints(&value, 1);
  const tn_read_request request = {
      .struct_size = sizeof request, .name = "w", .dst = &picked, .rows = &rows};
  OK(tn_checkpoint_read(checkpoint, &request, 1, NULL));
  CHECK(value == 3);
  value = 0;
  int64_t reported = -1;
  OK(tn_checkpoint_read_async(checkpoint, &request, 1, NULL, note_request, &reported, &job));
  OK(tn_job_result(job));
  tn_job_release(job);
  int8_t own[3] = {0};
  FAILS(tn_checkpoint_load_into(checkpoint, NULL, NULL, own), TN_ERROR_VALUE, "allocate");
  FAILS(tn_checkpoint_load_into(checkpoint, NULL, give_own_memory, NULL), TN_ERROR_OUT_OF_MEMORY,
        "no memory");
  OK(tn_checkpoint_load_into(checkpoint, NULL, give_own_memory, own));
  CHECK(reported == 0 && memcmp(own, "\1\2\3", 3) == 0);
  OK(tn_checkpoint_load_async(checkpoint, NULL, &job));
  tn_checkpoint_release(checkpoint);
  OK(tn_job_storages(job, &copied, 1));
  tn_job_release(job);
  CHECK(value == 3 && holds(copied, "123"));
  tn_storage_release(copied);
  tn_storage_release(digits);
  CHECK(remove(file.path) == 0);
}

static void views_are_saved_and_tensors_come_one_by_one(void) {
  const TemporaryFile file = file_with("", 0);
  int32_t values[] = {1, 2, 3};
  const tn_view backwards = {.struct_size = sizeof backwards,
                             .data = values,
                             .dtype = TN_INT32,
                             .offset = 2,
                             .rank = 1,
                             .shape = (const size_t[]){3},
                             .strides = (const int64_t[]){-1}};
  const tn_array arrays[] = {{.struct_size = sizeof *arrays, .name = "a", .view = &backwards},
                             {.struct_size = sizeof *arrays, .name = "b", .view = &backwards}};
  OK(tn_save(file.path, arrays, 2, NULL));

  tn_checkpoint* checkpoint = NULL;
  OK(tn_checkpoint_open(file.path, &checkpoint));
  tn_load_options options = {.struct_size = sizeof options,
                             .only = (const char* const[]){"b*"},
                             .only_count = 1,
                             .mmap = 1};
  tn_storage* storages[2] = {NULL, NULL};
  OK(tn_checkpoint_load(checkpoint, &options, storages, 2));
  CHECK(storages[0] == NULL && holds(storages[1], "321"));
  tn_storage_release(storages[1]);

  options.mmap = 0;
  options.device = device;
  tn_items* items = NULL;
  OK(tn_checkpoint_items(checkpoint, &options, &items));
  tn_checkpoint_release(checkpoint);
  int64_t index = 0;
  OK(tn_items_next(items, &index, storages));
  CHECK(index == 1 && holds(storages[0], "321") && info_of(storages[0]).device == device);
  tn_storage_release(storages[0]);
  OK(tn_items_next(items, &index, storages));
  CHECK(index == -1 && storages[0] == NULL);
  tn_items_release(items);
  CHECK(remove(file.path) == 0);
}

static void count_warning(void* context, const char* message) {
  CHECK(strstr(message, "matches no tensor") != NULL);
  ++*(int*)context;
}

static void saves_are_safe_by_default_and_name_variants(void) {
  char folder[] = "/tmp/tonnage-XXXXXX";
  CHECK(mkdtemp(folder) != NULL);
  tn_storage* weights = NULL;
  const tn_span span = ints(&(int32_t){100000}, 1);
  OK(tn_storage_from_values(&span, TN_FLOAT32, device, stream, &weights));
  const tn_array array = {sizeof array, "w", 0, weights, (const size_t[]){1}, 1, NULL, NULL};
  tn_save_options options = {.struct_size = sizeof options, .dtype = TN_FLOAT16, .variant = "x"};
  FAILS(tn_save(folder, &array, 1, &options), TN_ERROR_VALUE, "overflow float16");
  options.dtype = TN_BFLOAT16;
  OK(tn_save(folder, &array, 1, &options));

  tn_checkpoint* checkpoint = NULL;
  tn_open_options opening = {.struct_size = sizeof opening, .variant = "y"};
  FAILS(tn_checkpoint_open_with(folder, &opening, &checkpoint), TN_ERROR_FORMAT, "no variant");
  opening.variant = "x";
  OK(tn_checkpoint_open_with(folder, &opening, &checkpoint));
  int warnings = 0;
  const tn_observer observer = {sizeof observer, &warnings, NULL, NULL, count_warning};
  options.keep = (const char* const[]){"typo"};
  options.keep_count = 1;
  options.observer = &observer;
  options.force = 1;
  OK(tn_checkpoint_save(checkpoint, folder, &options));
  CHECK(warnings == 1);
  /* A program that was built before the struct had these fields. */
  options.struct_size = offsetof(tn_save_options, variant);
  FAILS(tn_checkpoint_save(checkpoint, folder, &options), TN_ERROR_VALUE, "matches no tensor");

  char file[64];
  CHECK(snprintf(file, sizeof file, "%s/model.x.safetensors", folder) > 0);
  CHECK(remove(file) == 0 && remove(folder) == 0);
  tn_checkpoint_release(checkpoint);
  tn_storage_release(weights);
}

static void* allocate_from(void* context, size_t bytes, void* handle) {
  void* data = NULL;
  CHECK((handle == NULL) == (device == TN_CPU));
  return tn_allocator_allocate(context, (int64_t)bytes, NULL, &data) == TN_OK ? data : NULL;
}

static void give_back(void* context, void* data, size_t bytes, void* handle) {
  CHECK((handle == NULL) == (device == TN_CPU));
  OK(tn_allocator_deallocate(context, data, (int64_t)bytes, NULL));
}

static void release(void* context) { tn_allocator_release(context); }

static int32_t lift_limit(void* context, size_t bytes) {
  return bytes > 0 && tn_pool_set_limit(context, 0) == TN_OK;
}

static void unexpected(void* context, const char* fault) { check(0, fault, context, __LINE__); }

static void allocators_wrap_each_other(void) {
  const TemporaryFile trace = file_with("", 0);
  const tn_pool_options options = {.struct_size = sizeof options, .limit = 4 << 20};
  tn_allocator* chain[6] = {NULL};
  OK(tn_allocator_new_pool(device, &options, &chain[0]));
  const tn_allocator_callbacks callbacks = {sizeof callbacks, chain[0], allocate_from, give_back,
                                            release};
  OK(tn_allocator_new_custom(device, &callbacks, &chain[1]));
  OK(tn_allocator_new_guard(chain[1], unexpected, "the guard", &chain[2]));
  OK(tn_allocator_new_limit(chain[2], 16 << 20, &chain[3]));
  OK(tn_allocator_new_statistics(chain[3], &chain[4]));
  OK(tn_allocator_new_recorder(chain[4], trace.path, &chain[5]));

  tn_storage* storage = NULL;
  FAILS(tn_storage_new_with_allocator(8 << 20, TN_INT8, chain[5], NULL, &storage),
        TN_ERROR_OUT_OF_MEMORY, "gave null");
  OK(tn_pool_set_out_of_memory_callback(chain[0], lift_limit, chain[0]));
  OK(tn_set_default_allocator(device, chain[5]));
  OK(tn_storage_new(8 << 20, TN_INT8, device, NULL, &storage));
  OK(tn_set_default_allocator(device, NULL));
  tn_storage_release(storage);

  tn_span memory = {.struct_size = sizeof memory, .size = 64, .dtype = TN_INT8, .device = device};
  OK(tn_allocator_allocate(chain[4], 64, NULL, &memory.data));
  OK(tn_storage_adopt_with_allocator(&memory, chain[4], NULL, &storage));
  tn_storage_release(storage);

  tn_usage usage = {.struct_size = sizeof usage};
  OK(tn_allocator_usage(chain[4], &usage));
  CHECK(usage.live_bytes == 0 && usage.peak_live_bytes == 8 << 20 && usage.deallocations == 2);
  OK(tn_allocator_trim(chain[0]));
  OK(tn_allocator_usage(chain[0], &usage));
  CHECK(usage.reserved_bytes == 0 && usage.peak_reserved_bytes >= 8 << 20);
  FAILS(tn_pool_set_limit(chain[4], 1), TN_ERROR_TYPE, "not a pool");
  OK(tn_recorder_flush(chain[5]));
  const char lines[] = "op,id,bytes\na,0,8388608\nf,0,8388608\n";
  CHECK(file_holds(&trace, lines, strlen(lines)) && remove(trace.path) == 0);
  for (int index = 1; index < 6; ++index) {
    tn_allocator_release(chain[index]);
  }
}

static void regions_sleep_and_wake(void) {
  tn_allocator* region = NULL;
  tn_allocator* shared = NULL;
  int32_t is_asleep = 0;
  OK(tn_allocator_new_region(device, &region));
  OK(tn_region_enter(region));
  tn_storage* const storage = with_digits("31", TN_INT32);
  OK(tn_region_leave(region));
  FAILS(tn_region_leave(region), TN_ERROR_STATE, "not entered");
  OK(tn_region_sleep(region, 1));
  OK(tn_region_is_asleep(region, &is_asleep));
  CHECK(is_asleep);
  tn_storage* clone = NULL;
  FAILS(tn_storage_clone(storage, NULL, &clone), TN_ERROR_STATE, "asleep");
  OK(tn_region_wake(region));
  CHECK(holds(storage, "31"));
  OK(tn_pool_for_graphs(region, &shared));
  FAILS(tn_region_wake(shared), TN_ERROR_TYPE, "not a region");
  tn_storage_release(storage);
  tn_allocator_release(shared);
  tn_allocator_release(region);
}

static void streams_order_work_on_pinned_memory(void) {
  static int32_t values[1024];
  tn_storage* const storage = with_digits("31", TN_INT32);
  tn_stream* other = NULL;
  tn_stream* wrapped = NULL;
  tn_pinning* pinning = NULL;
  void* handle = NULL;
  int32_t idle = 0;
  OK(tn_stream_new(TN_CUDA, &other));
  OK(tn_stream_handle(other, &handle));
  OK(tn_stream_wrap(handle, device, &wrapped));
  OK(tn_pinning_new(values, sizeof values, &pinning));
  tn_span dst = ints(values, 2);
  dst.device = TN_PINNED;
  const tn_span src = all_of(storage);
  OK(tn_storage_set(storage, 1, TN_INT32, &(int32_t){8}, stream));
  OK(tn_stream_wait(wrapped, stream));
  OK(tn_copy(&dst, &src, wrapped));
  OK(tn_storage_record_stream(storage, other));
  tn_storage_release(storage);
  OK(tn_stream_synchronize(other));
  CHECK(tn_stream_idle(wrapped, &idle) == TN_OK && idle && values[0] == 3 && values[1] == 8);
  tn_pinning_release(pinning);
  tn_stream_release(wrapped);
  OK(tn_stream_forget(handle));
  tn_stream_release(other);
}

static void bad_arguments_change_nothing(void) {
  tn_storage* const storage = with_digits("12", TN_INT32);
  tn_storage* const longer = with_digits("345", TN_INT32);
  tn_storage* out = longer;
  int32_t value = 6;
  FAILS(tn_storage_new(-1, TN_INT8, device, NULL, &out), TN_ERROR_VALUE, "negative");
  FAILS(tn_storage_new(INT64_MAX, TN_INT32, device, NULL, &out), TN_ERROR_VALUE, "overflow");
  FAILS(tn_storage_new(1, TN_NO_DTYPE, device, NULL, &out), TN_ERROR_VALUE, "tn_dtype");
  FAILS(tn_storage_new(1, TN_INT8, -1, NULL, &out), TN_ERROR_VALUE, "tn_device");
  FAILS(tn_storage_new(1, TN_INT8, TN_CUDA_0 + 99, NULL, &out), TN_ERROR_DEVICE, "");
  FAILS(tn_storage_new(1, TN_INT8, device, NULL, NULL), TN_ERROR_VALUE, "out is null");
  FAILS(tn_storage_new_with_allocator(1, TN_INT8, NULL, NULL, &out), TN_ERROR_VALUE, "is null");
  FAILS(tn_storage_clone(NULL, NULL, &out), TN_ERROR_VALUE, "storage is null");
  FAILS(tn_storage_view(storage, 1, 2, &out), TN_ERROR_INDEX, "");
  FAILS(tn_storage_view(storage, 0, -1, &out), TN_ERROR_VALUE, "negative");
  FAILS(tn_storage_resize(storage, -1, NULL), TN_ERROR_VALUE, "negative");
  FAILS(tn_storage_get(storage, 2, TN_INT32, &value, NULL), TN_ERROR_INDEX, "index 2");
  FAILS(tn_storage_set(storage, -1, TN_INT32, &value, NULL), TN_ERROR_INDEX, "index -1");
  FAILS(tn_storage_fill(storage, TN_INT32, NULL, NULL), TN_ERROR_VALUE, "value is null");
  FAILS(tn_storage_copy(storage, longer, NULL), TN_ERROR_VALUE, "3");
  FAILS(tn_storage_copy(storage, NULL, NULL), TN_ERROR_VALUE, "src is null");
  FAILS(tn_stream_synchronize(NULL), TN_ERROR_VALUE, "stream is null");
  FAILS(tn_checkpoint_open(NULL, NULL), TN_ERROR_VALUE, "is null");

  const tn_span dsts[] = {ints(&value, 1), all_of(storage)};
  const tn_span srcs[] = {ints(&(int32_t){0}, 1), all_of(longer)};
  FAILS(tn_copy_many(dsts, srcs, 2, NULL), TN_ERROR_VALUE, "3");
  FAILS(tn_copy_many(dsts, srcs, -1, NULL), TN_ERROR_VALUE, "negative");
  FAILS(tn_copy_many(dsts, srcs, INT64_MAX, NULL), TN_ERROR_VALUE, "count");
  FAILS(tn_copy_many(dsts, NULL, 1, NULL), TN_ERROR_VALUE, "srcs is null");
  FAILS(tn_copy(dsts, &(tn_span){0}, NULL), TN_ERROR_VALUE, "struct_size");
  CHECK(out == longer && value == 6 && holds(storage, "12"));
  tn_storage_release(storage);
  tn_storage_release(longer);
  tn_storage_release(NULL);
}

static int32_t give_credentials(void* context, tn_credentials* out) {
  out->access_key_id = "my-key";
  out->secret_access_key = "my-secret";
  out->session_token = "my-token";
  return *(const int32_t*)context;
}

/* The server never answers, and reads the request only once the call has given up. */
static void a_remote_shapes_the_requests_to_a_bucket(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  const int server = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  CHECK(server >= 0 && bind(server, (struct sockaddr*)&address, length) == 0);
  CHECK(listen(server, 8) == 0 && getsockname(server, (struct sockaddr*)&address, &length) == 0);
  char endpoint[32];
  CHECK(snprintf(endpoint, sizeof endpoint, "http://127.0.0.1:%d", ntohs(address.sin_port)) > 0);
  CHECK(setenv("no_proxy", "127.0.0.1", 1) == 0); /* NOLINT(*-mt-unsafe) */

  int32_t error = 0;
  const tn_metadata header = {sizeof header, "X-Mine", 0, "yes", 0};
  tn_remote remote = {.struct_size = sizeof remote,
                      .endpoint = endpoint,
                      .region = "my-region",
                      .context = &error,
                      .credentials = give_credentials,
                      .headers = &header,
                      .header_count = 1,
                      .retries = -1,
                      .timeout_ms = 500};
  const char* const url = "s3://bucket/m.safetensors";
  tn_open_options opening = {.struct_size = sizeof opening, .remote = &remote};
  tn_checkpoint* checkpoint = NULL;
  FAILS(tn_checkpoint_open_with(url, &opening, &checkpoint), TN_ERROR_SYSTEM, url);
  char request[4096] = {0};
  const int client = accept(server, NULL, NULL);
  CHECK(client >= 0 && read(client, request, sizeof request - 1) > 0);
  CHECK(strstr(request, "/bucket") && strstr(request, "x-mine: yes"));
  CHECK(strstr(request, "=my-key/") && strstr(request, "/my-region/s3/"));
  CHECK(strstr(request, "my-token") && !strstr(request, "my-secret"));
  CHECK(accept(server, NULL, NULL) < 0); /* There was no retry. */

  error = EACCES;
  const tn_save_options saving = {.struct_size = sizeof saving, .remote = &remote};
  FAILS(tn_save(url, NULL, 0, &saving), TN_ERROR_SYSTEM, "the credentials callback failed");
  remote.connections = -1;
  FAILS(tn_checkpoint_open_with(url, &opening, &checkpoint), TN_ERROR_VALUE, "connections");
  /* A program that was built before the struct had this field. */
  opening.struct_size = offsetof(tn_open_options, remote);
  FAILS(tn_checkpoint_open_with("/missing", &opening, &checkpoint), TN_ERROR_SYSTEM, "/missing");
  CHECK(close(client) == 0 && close(server) == 0);
}

static void a_later_versions_structs_work_unless_they_ask_for_more(void) {
  int32_t values[] = {1, 2, 0, 0};
  struct {
    tn_span span;
    int64_t added;
  } spans[4];
  for (int index = 0; index < 4; ++index) {
    spans[index].span = ints(&values[index], 1);
    spans[index].span.struct_size = sizeof spans[0];
    spans[index].added = 0;
  }
  OK(tn_copy_many(&spans[2].span, &spans[0].span, 2, NULL));
  CHECK(values[2] == 1 && values[3] == 2);
  spans[0].added = 1;
  FAILS(tn_copy(&spans[1].span, &spans[0].span, NULL), TN_ERROR_VALUE, "later version");
}

int main(int argc, char** argv) {
  CHECK(strcmp(tn_last_error(), "") == 0);
  if (wants_gpu(argc, argv)) {
    device = TN_CUDA_0;
    OK(tn_stream_new(device, &stream));
    streams_order_work_on_pinned_memory();
    regions_sleep_and_wake();
  } else {
    a_remote_shapes_the_requests_to_a_bucket();
  }
  names_round_trip();
  storages_change_and_share();
  spans_copy_and_fill();
  memory_is_adopted_and_borrowed();
  files_are_mapped();
  checkpoints_are_listed_and_loaded();
  quantised_weights_are_decoded();
  quantised_weights_stay_packed();
  a_residency_lends_weights_within_its_budget();
  a_checkpoint_opens_from_memory_or_a_function();
  checkpoints_are_saved_and_read_in_slices();
  views_turn_gather_and_scatter();
  jobs_copy_save_and_load();
  views_are_saved_and_tensors_come_one_by_one();
  saves_are_safe_by_default_and_name_variants();
  allocators_wrap_each_other();
  bad_arguments_change_nothing();
  a_later_versions_structs_work_unless_they_ask_for_more();
  tn_stream_release(stream);
  return 0;
}
