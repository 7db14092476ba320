// GPU memory and its DLPack capsules, for the arrays of libraries that the normd package does not
// know.

#include "kernels/c/dlpack.h"
#include "kernels/python/dlpack_abi.h"
#include "kernels/python/module.h"
#include "normd/kernels/status.h"

#ifdef NORMD_CUDA_ENABLED
#include "kernels/c/device_guard.h"
#endif

namespace normd::python {
namespace {

constexpr const char* kMemoryCapsule = "normd.memory";

template <typename Managed>
constexpr const char* kTensorCapsule =
    std::is_same_v<Managed, VersionedTensor> ? "dltensor_versioned" : "dltensor";

template <typename Managed>
struct Exported {
  Managed managed;
  TensorSpec spec;
  PyObject* owner;
};

// A consumer may call this from any thread.
template <typename Managed>
void DeleteExported(Managed* managed) {
  const std::unique_ptr<Exported<Managed>> exported(
      static_cast<Exported<Managed>*>(managed->manager_ctx));
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_DecRef(exported->owner);
  PyGILState_Release(state);
}

template <typename Managed>
PyObject* NewCapsule(Managed managed, PyObject* owner, void* address, int device,
                     const TensorSpec& spec) {
  auto* exported = new Exported<Managed>{managed, spec, Py_NewRef(owner)};
  TensorSpec& kept = exported->spec;
  kept.strides = spec.EffectiveStrides();
  exported->managed.dl_tensor = {address,
                                 {kDLCUDA, device},
                                 static_cast<int>(kept.shape.size()),
                                 internal::ToDlpack(kept.dtype),
                                 kept.shape.data(),
                                 kept.strides.data()};
  exported->managed.manager_ctx = exported;
  exported->managed.deleter = DeleteExported<Managed>;
  // A consumer renames the capsule when it takes the tensor over.
  return PyCapsule_New(&exported->managed, kTensorCapsule<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kTensorCapsule<Managed>) != 0)
      DeleteExported(static_cast<Managed*>(PyCapsule_GetPointer(self, kTensorCapsule<Managed>)));
  });
}

int ReadPointer(PyObject* number, void** pointer) {
  *pointer = PyLong_AsVoidPtr(number);
  return PyErr_Occurred() == nullptr;
}

#ifdef NORMD_CUDA_ENABLED
absl::Status AllocateOn(int device, size_t bytes, void** memory) {
  return internal::OnDevice(
      device, [&] { return cuda::ToStatus(cudaMalloc(memory, bytes), "cudaMalloc"); });
}

// This waits for the device, so a consumer may have used the memory on any stream.
void Free(void* memory) { cudaFree(memory); }

absl::Status WaitOn(int device, void* stream) {
  return internal::OnDevice(device, [&] {
    return cuda::ToStatus(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)),
                          "cudaStreamSynchronize");
  });
}

absl::Status CopyOn(int device, void* to, const void* from, size_t bytes) {
  NORMD_RETURN_IF_ERROR(internal::OnDevice(device, [&] {
    return cuda::ToStatus(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "cudaMemcpy");
  }));
  return WaitOn(device, nullptr);
}
#else
absl::Status NoCuda() { return absl::UnavailableError("these kernels were built without CUDA"); }
absl::Status AllocateOn(int /*device*/, size_t /*bytes*/, void** /*memory*/) { return NoCuda(); }
void Free(void* /*memory*/) {}
absl::Status WaitOn(int /*device*/, void* /*stream*/) { return NoCuda(); }
absl::Status CopyOn(int /*device*/, void* /*to*/, const void* /*from*/, size_t /*bytes*/) {
  return NoCuda();
}
#endif

}  // namespace

PyObject* Allocate(PyObject* /*module*/, PyObject* arguments) {
  int device = 0;
  Py_ssize_t bytes = 0;
  if (!PyArg_ParseTuple(arguments, "in", &device, &bytes)) return nullptr;
  void* memory = nullptr;
  const absl::Status status = AllocateOn(device, std::max<Py_ssize_t>(bytes, 1), &memory);
  if (!status.ok()) return Raise(status);
  PyObject* owner = PyCapsule_New(memory, kMemoryCapsule, [](PyObject* self) {
    void* held = PyCapsule_GetPointer(self, kMemoryCapsule);
    WithoutGil([&] { Free(held); });
  });
  return Py_BuildValue("NN", owner, PyLong_FromVoidPtr(memory));
}

PyObject* Export(PyObject* /*module*/, PyObject* arguments) {
  PyObject* owner = nullptr;
  void* address = nullptr;
  int device = 0, versioned = 0, copied = 0;
  TensorSpec spec;
  if (!PyArg_ParseTuple(arguments, "O&iO&Opp", ReadPointer, &address, &device, ReadLayout, &spec,
                        &owner, &versioned, &copied))
    return nullptr;
  if (versioned == 0) return NewCapsule(DLManagedTensor{}, owner, address, device, spec);
  return NewCapsule(VersionedTensor{.flags = copied != 0 ? VersionedTensor::kCopied : 0}, owner,
                    address, device, spec);
}

PyObject* Copy(PyObject* /*module*/, PyObject* arguments) {
  int device = 0;
  void* to = nullptr;
  void* from = nullptr;
  Py_ssize_t bytes = 0;
  if (!PyArg_ParseTuple(arguments, "iO&O&n", &device, ReadPointer, &to, ReadPointer, &from, &bytes))
    return nullptr;
  const absl::Status status = WithoutGil([&] { return CopyOn(device, to, from, bytes); });
  return status.ok() ? Py_NewRef(Py_None) : Raise(status);
}

PyObject* Wait(PyObject* /*module*/, PyObject* arguments) {
  int device = 0;
  void* stream = nullptr;
  if (!PyArg_ParseTuple(arguments, "iO&", &device, ReadPointer, &stream)) return nullptr;
  const absl::Status status = WithoutGil([&] { return WaitOn(device, stream); });
  return status.ok() ? Py_NewRef(Py_None) : Raise(status);
}

}  // namespace normd::python
