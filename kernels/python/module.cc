#include "kernels/python/module.h"

#include "kernels/c/dlpack.h"

namespace normd::python {
namespace {

PyObject* WriteDims(const Dims& dims) {
  Owned tuple(PyTuple_New(std::ssize(dims)));
  for (Py_ssize_t i = 0; tuple && i < std::ssize(dims); ++i)
    PyTuple_SetItem(tuple.get(), i, PyLong_FromLongLong(dims[i]));
  return tuple.release();
}

}  // namespace

PyObject* Raise(const absl::Status& status) {
  PyObject* type = absl::IsInvalidArgument(status)     ? PyExc_ValueError
                   : absl::IsResourceExhausted(status) ? PyExc_MemoryError
                                                       : PyExc_RuntimeError;
  PyErr_SetString(type, std::string(status.message()).c_str());
  return nullptr;
}

int ReadDims(PyObject* sequence, Dims* dims) {
  return ForEachItem(sequence, [&](PyObject* item) {
    dims->push_back(PyLong_AsLongLong(item));
    return PyErr_Occurred() == nullptr;
  });
}

int ReadLayout(PyObject* layout, TensorSpec* spec) {
  const char* dtype = nullptr;
  return PyArg_ParseTuple(layout, "sO&O&", &dtype, ReadDims, &spec->shape, ReadDims,
                          &spec->strides) &&
         ReadName(dtype, internal::kTensorTypes, "a tensor's type", &spec->dtype);
}

PyObject* WriteLayout(const TensorSpec& spec) {
  return Py_BuildValue("sNN", Name(spec.dtype), WriteDims(spec.shape),
                       WriteDims(spec.EffectiveStrides()));
}

}  // namespace normd::python

// Python fixes this name.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__native() {
  namespace python = normd::python;
  static PyMethodDef functions[] = {
      {"plan", python::Plan, METH_VARARGS},
      {"operands", python::Operands, METH_NOARGS},
      {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(python::Call)),
       METH_FASTCALL},
      {"take_tensors_of", python::TakeTensorsOf, METH_O},
      {"copy", python::Copy, METH_VARARGS},
      {"allocate", python::Allocate, METH_VARARGS},
      {"export", python::Export, METH_VARARGS},
      {"wait", python::Wait, METH_VARARGS},
      {"version", [](PyObject*, PyObject*) { return PyUnicode_FromString(NORMD_VERSION); },
       METH_NOARGS},
      {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, functions};
  return PyModuleDef_Init(&definition);
}
