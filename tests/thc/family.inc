/* The checks of one family. It needs REAL, NAME, STORAGE and ON_GPU. */
#define TH(name) JOIN(STORAGE, _##name)
#if ON_GPU
#define CALL(name, ...) TH(name)(state, __VA_ARGS__)
#define CALL0(name) TH(name)(state)
#else
#define CALL(name, ...) TH(name)(__VA_ARGS__)
#define CALL0(name) TH(name)()
#endif

/* Whether it starts with the values of these digits. */
static bool TH(starts)(const STORAGE* storage, const char* digits) {
  for (long index = 0; digits[index] != '\0'; ++index) {
    if (!JOIN(is_, NAME)(CALL(get, storage, index), digits[index] - '0')) {
      return false;
    }
  }
  return true;
}

static bool TH(holds)(const STORAGE* storage, const char* digits) {
  return CALL(size, storage) == (long)strlen(digits) && TH(starts)(storage, digits);
}

static void TH(free_last)(STORAGE* storage) {
  const void* const data = storage->data;
  CHECK(data == NULL || is_on_gpu(data) == ON_GPU);
  CALL(free, storage);
  CHECK(!ON_GPU || !is_on_gpu(data));
}

static void TH(is_made_read_and_written)(void) {
  STORAGE* const made[] = {CALL0(new), CALL(newWithSize, 0), CALL(newWithSize1, V(3)),
                           CALL(newWithSize2, V(0), V(2)), CALL(newWithSize3, V(1), V(0), V(3)),
                           CALL(newWithSize4, V(4), V(3), V(0), V(1))};
  const char* const values[] = {"", "", "3", "02", "103", "4301"};
  for (int index = 0; index < 6; ++index) {
    STORAGE* const storage = made[index];
    CHECK(TH(holds)(storage, values[index]) && CALL(data, storage) == storage->data);
    CHECK(storage->refcount == 1 && storage->flag == 7 && storage->view == NULL);
    CALL(resize, storage, 7);
    CHECK(TH(starts)(storage, values[index]));
    CALL(fill, storage, V(2));
    CALL(set, storage, 5, V(0));
    CHECK(TH(holds)(storage, "2222202"));
    CALL(resize, storage, 6 - index);
    CHECK(storage->size == 6 - index && TH(starts)(storage, "2"));
    TH(free_last)(storage);
  }
  CHECK(CALL0(elementSize) == sizeof(REAL));
}

static void TH(copies)(void) {
  const REAL values[] = {V(1), V(0), V(4)};
  STORAGE* const first = CALL(newWithData, raw_malloc(ON_GPU, sizeof values), 3);
  STORAGE* const second = CALL(newWithSize, 3);
  CALL(rawCopy, first, values);
  CALL(rawCopy, second, first->data);
  CHECK(TH(holds)(second, "104"));
  CALL(set, first, 0, V(0));
  CALL(copy, second, first);
  CHECK(TH(holds)(second, "004"));
  TH(free_last)(first);
  TH(free_last)(second);
}

static void TH(maps_files)(void) {
  REAL values[] = {V(1), V(0), V(3), V(0)};
  const TemporaryFile file = file_with(values, 3 * sizeof(REAL));
  STORAGE* const whole = CALL(newWithMapping, file.path, 0, 0);
  STORAGE* const part = CALL(newWithMapping, file.path, 2, 0);
  CHECK(TH(holds)(whole, "103") && TH(holds)(part, "10"));
  CALL(fill, whole, V(2));
  CHECK(file_holds(&file, values, 3 * sizeof(REAL)));
  FAILS(CALL(newWithMapping, file.path, 4, 0), no_argument, "too short");
#if ON_GPU
  FAILS(CALL(newWithMapping, file.path, 0, 1), 3, "must be on the host");
#else
  STORAGE* const shared = CALL(newWithMapping, file.path, 4, 1);
  CALL(set, shared, 3, values[3] = V(4));
  CHECK(file_holds(&file, values, sizeof values));
  FAILS(CALL(resize, shared, 2), no_argument, "not resizable");
  CALL(free, shared);
#endif
  TH(free_last)(whole);
  TH(free_last)(part);
  CHECK(remove(file.path) == 0);
  FAILS(CALL(newWithMapping, file.path, 0, 0), no_argument, file.path);
}

static void TH(uses_an_allocator)(THAllocator* allocator) {
  Heap heap = {.on_gpu = ON_GPU};
  const int in_place = allocator->realloc != NULL;
  STORAGE* const storage = CALL(newWithAllocator, 2, allocator, &heap);
  CHECK(storage->allocator == allocator && storage->allocatorContext == &heap);
  CHECK(heap.mallocs == 1 && heap.last_bytes == 2 * sizeof(REAL));
  CALL(fill, storage, V(3));
  CALL(resize, storage, 9);
  CHECK(TH(starts)(storage, "33") && heap.last_bytes == 9 * sizeof(REAL));
  CHECK(heap.reallocs == in_place && heap.mallocs == 2 - in_place && heap.frees == 1 - in_place);

  heap.is_full = true;
  FAILS(CALL(resize, storage, 20), no_argument, "the allocator gave null");
  FAILS(CALL(newWithAllocator, 1, allocator, &heap), no_argument, "the allocator gave null");
  CHECK(storage->size == 9 && TH(starts)(storage, "33"));
  heap.is_full = false;

  CALL(resize, storage, 0);
  CHECK(storage->data == NULL && heap.frees == heap.mallocs);
  CALL(free, storage);
  TH(free_last)(CALL(newWithDataAndAllocator, heap_malloc(&heap, 1), 1, allocator, &heap));
  CHECK(heap.frees == heap.mallocs);
}

static void TH(obeys_its_flags)(void) {
  Heap heap = {.on_gpu = ON_GPU};
  STORAGE* const base = CALL(newWithAllocator, 4, &with_realloc, &heap);
  CALL(fill, base, V(0));

  CALL(clearFlag, base, TH_STORAGE_REFCOUNTED | TH_STORAGE_RESIZABLE);
  CALL(retain, base);
  CALL(free, base);
  CALL(free, base);
  FAILS(CALL(resize, base, 8), no_argument, "not resizable");
  CHECK(base->flag == TH_STORAGE_FREEMEM && base->refcount == 1 && TH(holds)(base, "0000"));
  CALL(setFlag, base, TH_STORAGE_REFCOUNTED);

  /* Without FREEMEM, neither a resize nor the end frees or reallocates the data. */
  STORAGE* const guest = CALL(newWithDataAndAllocator, base->data, 4, &with_realloc, &heap);
  CALL(clearFlag, guest, TH_STORAGE_FREEMEM);
  CALL(resize, guest, 5);
  REAL* const grown = guest->data;
  CHECK(grown != base->data && TH(starts)(guest, "0000"));
  CALL(free, guest);
  CHECK(heap.frees == 0 && heap.reallocs == 0);
  raw_free(ON_GPU, grown);

  /* A view, made by writing the fields. */
  STORAGE* const view = CALL0(new);
  view->data = base->data + 1;
  view->size = 2;
  view->flag = TH_STORAGE_REFCOUNTED | TH_STORAGE_VIEW;
  view->view = base;
  CALL(retain, base);
  CALL(fill, view, V(4));
  CHECK(base->refcount == 2 && TH(holds)(base, "0440"));
  CALL(free, base);
  CHECK(heap.frees == 0 && TH(holds)(view, "44"));
  CALL(free, view);
  CHECK(heap.frees == 1);
}

static void TH(refuses_bad_arguments)(void) {
  STORAGE* const storage = CALL(newWithSize2, V(1), V(0));
  STORAGE* const longer = CALL(newWithSize3, V(0), V(2), V(2));
  FAILS(CALL(get, storage, 2), 2, "index out of bounds");
  FAILS(CALL(set, storage, -1, V(0)), 2, "index out of bounds");
  FAILS(CALL(resize, storage, -1), 2, "negative");
  FAILS(CALL(newWithSize, -1), 1, "negative");
  FAILS(CALL(newWithData, NULL, 1), 1, "null");
  FAILS(CALL(newWithData, storage->data, -1), 2, "negative");
  FAILS(CALL(newWithAllocator, 1, NULL, NULL), 2, "the allocator is null");
  FAILS(CALL(newWithMapping, NULL, 0, 0), 1, "null");
  FAILS(CALL(copy, storage, longer), 2, "size does not match");
  FAILS(CALL(copy, storage, NULL), 2, "the source is null");
  FAILS(CALL(rawCopy, storage, NULL), 2, "null");
  FAILS(CALL(size, NULL), 1, "the storage is null");
  FAILS(CALL(fill, NULL, V(0)), 1, "the storage is null");
#if ON_GPU
  FAILS(CALL(newWithData, (REAL[]){V(0)}, 1), 1, "must come from cudaMalloc");
  FAILS(TH(fill)(NULL, storage, V(0)), 0, "the state is null");
#endif
  CHECK(TH(holds)(storage, "10"));
  CALL(free, NULL);
  TH(free_last)(storage);
  TH(free_last)(longer);
}

static void TH(check)(void) {
  TH(is_made_read_and_written)();
  TH(copies)();
  TH(maps_files)();
  TH(uses_an_allocator)(&with_realloc);
  TH(uses_an_allocator)(&without_realloc);
  TH(obeys_its_flags)();
  TH(refuses_bad_arguments)();
}

#undef TH
#undef CALL
#undef CALL0
#undef STORAGE
#undef ON_GPU
