// Takes and gives DLPack capsules, for GPU arrays of libraries that the normd package does not
// know.

#include "kernels/c/dlpack.h"
#include "kernels/python/module.h"

#ifdef NORMD_CUDA_ENABLED
#include "kernels/c/device_guard.h"
#endif

namespace normd::python {
namespace {

constexpr const char* kTensorCapsule = "dltensor";
constexpr const char* kMemoryCapsule = "normd.memory";

struct Exported {
  DLManagedTensor managed;
  TensorSpec spec;
  PyObject* owner;
};

// A consumer may call this from any thread.
void DeleteExported(DLManagedTensor* managed) {
  const std::unique_ptr<Exported> exported(static_cast<Exported*>(managed->manager_ctx));
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_DecRef(exported->owner);
  PyGILState_Release(state);
}

#ifdef NORMD_CUDA_ENABLED
absl::Status AllocateOn(int device, size_t bytes, void** memory) {
  return internal::OnDevice(
      device, [&] { return cuda::ToStatus(cudaMalloc(memory, bytes), "cudaMalloc"); });
}

// This waits for the device, so a consumer may have used the memory on any stream.
void Free(void* memory) { cudaFree(memory); }

absl::Status WaitOn(int device) {
  return internal::OnDevice(device, [] {
    return cuda::ToStatus(cudaStreamSynchronize(cudaStreamLegacy), "cudaStreamSynchronize");
  });
}
#else
absl::Status NoCuda() { return absl::UnavailableError("these kernels were built without CUDA"); }
absl::Status AllocateOn(int /*device*/, size_t /*bytes*/, void** /*memory*/) { return NoCuda(); }
void Free(void* /*memory*/) {}
absl::Status WaitOn(int /*device*/) { return NoCuda(); }
#endif

}  // namespace

PyObject* Describe(PyObject* /*module*/, PyObject* arguments) {
  PyObject* capsule = nullptr;
  const char* name = nullptr;
  if (!PyArg_ParseTuple(arguments, "Os", &capsule, &name)) return nullptr;
  const auto* managed =
      static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kTensorCapsule));
  if (managed == nullptr) return nullptr;
  const auto placed = internal::FromDlpack(managed->dl_tensor, name);
  if (!placed.ok()) return Raise(placed.status());
  return Py_BuildValue("NiN", PyLong_FromVoidPtr(placed->data), placed->device,
                       WriteLayout(placed->spec));
}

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
  auto exported = std::make_unique<Exported>();
  TensorSpec& spec = exported->spec;
  PyObject* address = nullptr;
  int device = 0;
  if (!PyArg_ParseTuple(arguments, "OO!iO&", &exported->owner, &PyLong_Type, &address, &device,
                        ReadLayout, &spec)) {
    return nullptr;
  }
  Py_IncRef(exported->owner);
  spec.strides = spec.EffectiveStrides();
  exported->managed = {{PyLong_AsVoidPtr(address),
                        {kDLCUDA, device},
                        static_cast<int>(spec.shape.size()),
                        internal::ToDlpack(spec.dtype),
                        spec.shape.data(),
                        spec.strides.data()},
                       exported.get(),
                       DeleteExported};
  // A consumer renames the capsule when it takes the tensor over.
  return PyCapsule_New(&exported.release()->managed, kTensorCapsule, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kTensorCapsule) != 0)
      DeleteExported(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, kTensorCapsule)));
  });
}

PyObject* Wait(PyObject* /*module*/, PyObject* arguments) {
  int device = 0;
  if (!PyArg_ParseTuple(arguments, "i", &device)) return nullptr;
  const absl::Status status = WithoutGil([&] { return WaitOn(device); });
  return status.ok() ? Py_NewRef(Py_None) : Raise(status);
}

}  // namespace normd::python
