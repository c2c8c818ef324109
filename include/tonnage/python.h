/* Tonnage's Python storages, for extension modules in C or C++.
 *
 * Compile with `tonnage.get_include()`, and link `tonnage.get_library()` to use the handles with
 * <tonnage/tonnage.h>. These calls need the GIL, and import tonnage when they are first made.
 */
#ifndef TONNAGE_PYTHON_H
#define TONNAGE_PYTHON_H

#include <Python.h>
#include <tonnage/tonnage.h>

#define TN_PYTHON_CAPSULE "tonnage._core._C_FUNCTIONS"

/* Use the functions below, not these. */
typedef struct tn_python_functions {
  size_t struct_size;
  tn_storage* (*storage)(PyObject* object);
  tn_storage* (*typed_storage)(PyObject* object, tn_dtype dtype, int on_gpu);
  PyObject* (*wrap)(const tn_storage* storage);
} tn_python_functions;

/* Null, with an exception set, if tonnage can't be imported. */
static inline const tn_python_functions* tn_python_import(void) {
  static const tn_python_functions* functions;
  if (!functions) {
    functions = (const tn_python_functions*)PyCapsule_Import(TN_PYTHON_CAPSULE, 0);
  }
  return functions;
}

/* The handle of any tonnage.Storage. It is the object's: don't release it. Null, with an exception
 * set, for anything else. */
static inline tn_storage* tn_python_storage(PyObject* object) {
  tn_storage* storage = tn_python_import() ? tn_python_import()->storage(object) : NULL;
  if (!storage && !PyErr_Occurred()) {
    PyErr_Format(PyExc_TypeError, "expected a tonnage.Storage, not %R", Py_TYPE(object));
  }
  return storage;
}

/* A new tonnage.Storage that shares the handle's elements, or null with an exception set. The
 * handle stays the caller's. */
static inline PyObject* tn_python_wrap(const tn_storage* storage) {
  return tn_python_import() ? tn_python_import()->wrap(storage) : NULL;
}

/* The handle of a storage with that dtype, on a GPU or on the host. Null for anything else, with no
 * exception set. */
static inline tn_storage* tn_python_typed_storage(PyObject* object, tn_dtype dtype, int on_gpu) {
  if (!tn_python_import()) {
    PyErr_Clear();
    return NULL;
  }
  return tn_python_import()->typed_storage(object, dtype, on_gpu);
}

/* THCPFloatStorage_Check(object) is 1 for a tonnage.cuda.FloatStorage and else 0, and
 * THCPFloatStorage_CData(object) is its handle or else null. The other typed classes have the same,
 * and THP in place of THCP means the class for the host. */
#define TN_PYTHON_TYPED_CLASS(name, dtype, on_gpu)                    \
  static inline tn_storage* name##_CData(void* object) {              \
    return tn_python_typed_storage((PyObject*)object, dtype, on_gpu); \
  }                                                                   \
  static inline int name##_Check(void* object) { return name##_CData(object) != NULL; }
#define TN_PYTHON_TYPED_CLASSES(type, dtype)           \
  TN_PYTHON_TYPED_CLASS(THCP##type##Storage, dtype, 1) \
  TN_PYTHON_TYPED_CLASS(THP##type##Storage, dtype, 0)

TN_PYTHON_TYPED_CLASSES(Double, TN_FLOAT64)
TN_PYTHON_TYPED_CLASSES(Float, TN_FLOAT32)
TN_PYTHON_TYPED_CLASSES(Half, TN_FLOAT16)
TN_PYTHON_TYPED_CLASSES(Long, TN_INT64)
TN_PYTHON_TYPED_CLASSES(Int, TN_INT32)
TN_PYTHON_TYPED_CLASSES(Short, TN_INT16)
TN_PYTHON_TYPED_CLASSES(Char, TN_INT8)
TN_PYTHON_TYPED_CLASSES(Byte, TN_UINT8)
TN_PYTHON_TYPED_CLASSES(Bool, TN_BOOL)
TN_PYTHON_TYPED_CLASSES(BFloat16, TN_BFLOAT16)
TN_PYTHON_TYPED_CLASSES(ComplexDouble, TN_COMPLEX128)
TN_PYTHON_TYPED_CLASSES(ComplexFloat, TN_COMPLEX64)

#undef TN_PYTHON_TYPED_CLASSES
#undef TN_PYTHON_TYPED_CLASS

#endif
