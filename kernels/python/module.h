// The functions of normd_kernels._native, which src/normd_kernels/_native.pyi describes.

#ifndef KERNELS_PYTHON_MODULE_H_
#define KERNELS_PYTHON_MODULE_H_

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "normd/kernels/tensor_spec.h"

namespace normd::python {

PyObject* Plan(PyObject* module, PyObject* arguments);
PyObject* Operands(PyObject* module, PyObject* arguments);
PyObject* Call(PyObject* module, PyObject* const* arguments, Py_ssize_t count);
PyObject* TakeTensorsOf(PyObject* module, PyObject* type);
PyObject* Copy(PyObject* module, PyObject* arguments);
PyObject* Allocate(PyObject* module, PyObject* arguments);
PyObject* Export(PyObject* module, PyObject* arguments);
PyObject* Wait(PyObject* module, PyObject* arguments);

// What follows is shared by those. A function that returns null or 0 has set Python's exception.

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

PyObject* Raise(const absl::Status& status);

// These are converters for PyArg_ParseTuple's O&.
int ReadDims(PyObject* sequence, Dims* dims);
int ReadLayout(PyObject* layout, TensorSpec* spec);

PyObject* WriteLayout(const TensorSpec& spec);

// Calls visit(item) for each item of a sequence, until that returns 0.
template <typename Visit>
int ForEachItem(PyObject* sequence, const Visit& visit) {
  const Owned items(PySequence_Tuple(sequence));
  if (!items) return 0;
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i) {
    if (!visit(PyTuple_GetItem(items.get(), i))) return 0;
  }
  return 1;
}

// Finds the one of `values` that has this name. `what` is the field that an error blames.
template <typename Values, typename Enum>
int ReadName(const char* name, const Values& values, const char* what, Enum* result) {
  std::string names;
  for (const Enum value : values) {
    *result = value;
    if (std::string_view(name) == Name(value)) return 1;
    names += (names.empty() ? "" : ", ") + std::string(Name(value));
  }
  PyErr_Format(PyExc_ValueError, "%s is '%s'; expected one of %s", what, name, names.c_str());
  return 0;
}

// Returns body(), and lets other Python threads run meanwhile.
template <typename Body>
auto WithoutGil(const Body& body) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> state(PyEval_SaveThread(),
                                                                       PyEval_RestoreThread);
  return body();
}

}  // namespace normd::python

#endif  // KERNELS_PYTHON_MODULE_H_
