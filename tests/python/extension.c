/* An extension module, as an author would write it against <tonnage/python.h>. */
#include <tonnage/python.h>

#define EACH_CLASS(use, prefix)                                                               \
  use(prefix, Double) use(prefix, Float) use(prefix, Half) use(prefix, Long) use(prefix, Int) \
      use(prefix, Short) use(prefix, Char) use(prefix, Byte) use(prefix, Bool)                \
          use(prefix, BFloat16) use(prefix, ComplexDouble) use(prefix, ComplexFloat)

/* The names of the checks that pass and give the storage's handle. */
static PyObject* checks(PyObject* module, PyObject* object) {
  char names[1024] = "";
  (void)module;
#define TRY(prefix, type)                                                                \
  if (prefix##type##Storage_Check(object) || prefix##type##Storage_CData(object)) {      \
    const int agrees = prefix##type##Storage_Check(object) &&                            \
                       prefix##type##Storage_CData(object) == tn_python_storage(object); \
    strncat(names, agrees ? #prefix #type : "?", sizeof names - strlen(names) - 1);      \
  }
  EACH_CLASS(TRY, THCP)
  EACH_CLASS(TRY, THP)
  return PyUnicode_FromString(names);
}

/* Fills any storage with 7 through the C interface, and returns a view of its first element. */
static PyObject* fill_and_view(PyObject* module, PyObject* object) {
  const tn_storage* const storage = tn_python_storage(object);
  const int32_t seven = 7;
  tn_storage* view = NULL;
  PyObject* result = NULL;
  (void)module;
  if (!storage) {
    return NULL;
  }
  if (tn_storage_fill(storage, TN_INT32, &seven, NULL) != TN_OK ||
      tn_storage_view(storage, 0, 1, &view) != TN_OK) {
    return PyErr_Format(PyExc_RuntimeError, "%s", tn_last_error());
  }
  result = tn_python_wrap(view);
  tn_storage_release(view);
  return result;
}

static PyMethodDef methods[] = {{"checks", checks, METH_O, NULL},
                                {"fill_and_view", fill_and_view, METH_O, NULL},
                                {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension",
                                 .m_methods = methods};

/* NOLINTNEXTLINE(readability-identifier-naming) */
PyMODINIT_FUNC PyInit_extension(void) { return PyModule_Create(&definition); }
