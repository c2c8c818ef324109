/* The checks of one type's two families, and of all copies to them. It needs REAL, NAME and CUDA. */
#define HOST JOIN(JOIN(TH, NAME), Storage)
#define V JOIN(value_, NAME)

#define STORAGE HOST
#define ON_GPU 0
#include "family.inc"

#define STORAGE CUDA
#define ON_GPU 1
#include "family.inc"

/* Each copy starts from other values, so one that does nothing shows. */
#define COPIES(Storage, storage, digits, copy) \
  JOIN(Storage, _rawCopy)(STATE_##storage storage, other_values); \
  copy; \
  CHECK(JOIN(Storage, _holds)(storage, digits));
#define STATE_host
#define STATE_cuda state,

#define CHECK_COPIES_FROM(From, FromCuda) \
  { \
    TH##From##Storage* const src = TH##From##Storage_newWithSize3(value_##From(0), value_##From(1), value_##From(3)); \
    const char* const digits = strcmp(#From, "Bool") == 0 ? "011" : "013"; \
    COPIES(HOST, host, digits, JOIN(HOST, _copy##From)(host, src)) \
    if (state != NULL) { \
      FromCuda* const on_gpu = FromCuda##_newWithSize(state, 3); \
      FromCuda##_copyCPU(state, on_gpu, src); \
      COPIES(CUDA, cuda, digits, JOIN(CUDA, _copy##From)(state, cuda, src)) \
      COPIES(CUDA, cuda, digits, JOIN(CUDA, _copyCuda##From)(state, cuda, on_gpu)) \
      COPIES(HOST, host, digits, JOIN(HOST, _copyCuda##From)(state, host, on_gpu)) \
      FromCuda##_free(state, on_gpu); \
    } \
    TH##From##Storage_free(src); \
  }

static void JOIN(check_, NAME)(void) {
  const REAL other_values[] = {V(2), V(0), V(0)};
  HOST* const host = JOIN(HOST, _newWithSize)(3);
  CUDA* const cuda = state != NULL ? JOIN(CUDA, _newWithSize)(state, 3) : NULL;
  JOIN(HOST, _check)();
  FOR_EACH_TYPE(CHECK_COPIES_FROM)
  if (state != NULL) {
    JOIN(CUDA, _check)();
    CUDA* const src = JOIN(CUDA, _newWithSize3)(state, V(0), V(4), V(1));
    COPIES(CUDA, cuda, "041", JOIN(CUDA, _copyCuda)(state, cuda, src))
    COPIES(HOST, host, "041", JOIN(HOST, _copyCuda)(state, host, src))
    JOIN(CUDA, _free_last)(src);
    JOIN(CUDA, _free_last)(cuda);
  }
  JOIN(HOST, _free)(host);
}

#undef HOST
#undef V
#undef REAL
#undef NAME
#undef CUDA
