/* What the tests that are C programs share. */
#ifndef TONNAGE_TESTS_CHECK_H
#define TONNAGE_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tonnage/tonnage.h>
#include <unistd.h>

#define CHECK(condition) check((condition), #condition, __func__, __LINE__)

static inline void check(int holds, const char* text, const char* function, int line) {
  if (!holds) {
    fprintf(stderr, "%s, line %d: %s is false. Last error: %s\n", function, line, text,
            tn_last_error());
    abort();
  }
}

/* The argument is "cpu" or "cuda". Exits as a skipped test if the GPU is missing. */
static inline int wants_gpu(int argc, char** argv) {
  CHECK(argc == 2);
  const int wanted = strcmp(argv[1], "cuda") == 0;
  if (wanted && tn_cuda_device_count() == 0) {
    puts("skipped: there is no GPU");
    exit(77); /* NOLINT(*-mt-unsafe) */
  }
  return wanted;
}

typedef struct {
  char path[32];
} TemporaryFile;

static inline TemporaryFile file_with(const void* contents, size_t bytes) {
  TemporaryFile file = {"/tmp/tonnage-test-XXXXXX"};
  const int descriptor = mkstemp(file.path);
  CHECK(descriptor >= 0 && write(descriptor, contents, bytes) == (ssize_t)bytes);
  CHECK(close(descriptor) == 0);
  return file;
}

/* Whether the file is exactly these bytes. */
static inline int file_holds(const TemporaryFile* file, const void* contents, size_t bytes) {
  char found[256];
  FILE* const stream = fopen(file->path, "rb");
  CHECK(stream != NULL);
  const size_t count = fread(found, 1, sizeof found, stream);
  CHECK(fclose(stream) == 0);
  return count == bytes && memcmp(found, contents, bytes) == 0;
}

#endif
