// The storage functions of the THC headers, each a call to a Family.
#include <THC/THC.h>

#include <array>

#include "thc/errors.hpp"
#include "thc/family.hpp"

using tonnage::DType;
using namespace tonnage::thc;

namespace {

#define DEFINE_FAMILIES(Name, Host, Cuda, real, dtype, ...)                 \
  static_assert(sizeof(real) == tonnage::element_size(DType::dtype));       \
  constexpr Family family_of(const Host*) { return {DType::dtype, false}; } \
  constexpr Family family_of(const Cuda*) { return {DType::dtype, true}; }

TONNAGE_TH_TYPES(DEFINE_FAMILIES, )

template <class Storage>
constexpr Family family = family_of(static_cast<const Storage*>(nullptr));

template <class Real, class Storage>
Real get(const Storage* self, long index) {
  Real value{};
  family<Storage>.get(self, index, &value);
  return value;
}

template <class Storage, class... Values>
Storage* from_values(Values... values) {
  return static_cast<Storage*>(
      family<Storage>.make_from(std::array{values...}.data(), sizeof...(values)));
}

/// Host calls have no state, and find this one.
constexpr bool state = true;

void check(bool /*no_state*/) {}
void check(const THCState* given) { required(given, 0, "the state"); }

/// One body for several hundred functions.
template <class State>
[[gnu::noinline]] void copy(const char* function, State given, const Family& to, void* self,
                            const Family& from, const void* src) {
  reporting(function, [&] {
    check(given);
    to.copy(self, from, src);
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define BODY(...)                    \
  {                                  \
    return reporting(__func__, [&] { \
      check(state);                  \
      return __VA_ARGS__;            \
    });                              \
  }

#define MAKING(Storage, call) BODY(static_cast<Storage*>(family<Storage>.call))

#define DEFINE_COPY(function, To, From, ...)                     \
  void function(__VA_ARGS__ To* self, const From* src) {         \
    copy(#function, state, family<To>, self, family<From>, src); \
  }

// clang-format off
#define DEFINE_STORAGE(Storage, real, ...) \
  static_assert(sizeof(Storage) == sizeof(Record)); \
  real* Storage##_data(__VA_ARGS__ const Storage* self) \
    BODY(static_cast<real*>(Family::record(self).data)) \
  long Storage##_size(__VA_ARGS__ const Storage* self) BODY(Family::record(self).size) \
  real Storage##_get(__VA_ARGS__ const Storage* self, long index) BODY(get<real>(self, index)) \
  void Storage##_set(__VA_ARGS__ Storage* self, long index, real value) \
    BODY(family<Storage>.set(self, index, &value)) \
  Storage* Storage##_newWithSize(__VA_ARGS__ long size) MAKING(Storage, make(size)) \
  Storage* Storage##_newWithSize1(__VA_ARGS__ real a) BODY(from_values<Storage>(a)) \
  Storage* Storage##_newWithSize2(__VA_ARGS__ real a, real b) BODY(from_values<Storage>(a, b)) \
  Storage* Storage##_newWithSize3(__VA_ARGS__ real a, real b, real c) \
    BODY(from_values<Storage>(a, b, c)) \
  Storage* Storage##_newWithSize4(__VA_ARGS__ real a, real b, real c, real d) \
    BODY(from_values<Storage>(a, b, c, d)) \
  Storage* Storage##_newWithMapping(__VA_ARGS__ const char* filename, long size, int shared) \
    MAKING(Storage, map(filename, size, shared != 0)) \
  Storage* Storage##_newWithData(__VA_ARGS__ real* data, long size) \
    MAKING(Storage, adopt(data, size)) \
  Storage* Storage##_newWithAllocator(__VA_ARGS__ long size, THAllocator* allocator, \
                                      void* context) \
    MAKING(Storage, make(size, allocator, context)) \
  Storage* Storage##_newWithDataAndAllocator(__VA_ARGS__ real* data, long size, \
                                             THAllocator* allocator, void* context) \
    MAKING(Storage, adopt(data, size, allocator, context)) \
  void Storage##_setFlag(__VA_ARGS__ Storage* self, char flag) \
    BODY(void(Family::record(self).flag |= flag)) \
  void Storage##_clearFlag(__VA_ARGS__ Storage* self, char flag) \
    BODY(void(Family::record(self).flag &= ~flag)) \
  void Storage##_retain(__VA_ARGS__ Storage* self) BODY(Family::retain(self)) \
  void Storage##_free(__VA_ARGS__ Storage* self) BODY(family<Storage>.release(self)) \
  void Storage##_resize(__VA_ARGS__ Storage* self, long size) \
    BODY(family<Storage>.resize(self, size)) \
  void Storage##_fill(__VA_ARGS__ Storage* self, real value) \
    BODY(family<Storage>.fill(self, &value)) \
  void Storage##_rawCopy(__VA_ARGS__ Storage* self, const real* src) \
    BODY(family<Storage>.copy_raw(self, src)) \
  DEFINE_COPY(Storage##_copy, Storage, Storage, __VA_ARGS__)

#define DEFINE_TYPE(Name, Host, Cuda, real, ...) \
  DEFINE_STORAGE(Host, real, ) \
  DEFINE_STORAGE(Cuda, real, THCState* state, ) \
  Host* Host##_new() MAKING(Host, make(0)) \
  Cuda* Cuda##_new(THCState* state) MAKING(Cuda, make(0)) \
  size_t Host##_elementSize() BODY(sizeof(real)) \
  int Cuda##_elementSize(THCState* state) BODY(int{sizeof(real)}) \
  DEFINE_COPY(Cuda##_copyCuda, Cuda, Cuda, THCState* state, ) \
  DEFINE_COPY(Cuda##_copyCPU, Cuda, Host, THCState* state, ) \
  DEFINE_COPY(Host##_copyCuda, Host, Cuda, THCState* state, )
// clang-format on

#define DEFINE_PAIR(From, FromHost, FromCuda, from_real, from_dtype, Host, Cuda, ...) \
  DEFINE_COPY(Host##_copy##From, Host, FromHost, )                                    \
  DEFINE_COPY(Cuda##_copy##From, Cuda, FromHost, THCState* state, )                   \
  DEFINE_COPY(Cuda##_copyCuda##From, Cuda, FromCuda, THCState* state, )               \
  DEFINE_COPY(Host##_copyCuda##From, Host, FromCuda, THCState* state, )
// NOLINTEND(bugprone-macro-parentheses)

TONNAGE_TH_TYPES(DEFINE_TYPE, )
TONNAGE_TH_PAIRS(DEFINE_PAIR)
