// One call: reads the arrays, finds their plan, allocates the outputs and launches.

#include <future>

#include "absl/container/inlined_vector.h"
#include "kernels/c/dlpack.h"
#include "kernels/python/dlpack_abi.h"
#include "kernels/python/held_plan.h"
#include "kernels/python/module.h"

namespace normd::python {
namespace {

constexpr Py_ssize_t kMostPlans = 4096;
// A smaller call on the CPU is over before Ctrl-C would be missed.
constexpr int64_t kLeastInterruptibleElements = 1 << 23;

// The places in what a planner gives.
enum PlanField : uint8_t { kPlan, kSources, kResource, kNote };

// The GIL guards this, and it lasts as long as the process.
struct State {
  Owned plans{PyDict_New()};
  Owned is_neg{PyUnicode_InternFromString("is_neg")};
  std::vector<Owned> tensor_types;
  const ExchangeApi* exchange = nullptr;
};

State& GetState() {
  static State& state = *new State();
  return state;
}

// All that a plan depends on in a call's arrays.
using Signature = absl::InlinedVector<int64_t, 128>;

bool IsTensor(PyObject* object) {
  return std::ranges::any_of(GetState().tensor_types, [&](const Owned& type) {
    return type.get() == reinterpret_cast<PyObject*>(Py_TYPE(object));
  });
}

void* DataOf(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// These two return false if the kernels cannot read the array as it is.
bool ReadTensor(PyObject* object, Signature& signature, void*& address) {
  const State& state = GetState();
  DLTensor tensor{};
  if (state.exchange->describe(object, &tensor) != 0 || tensor.strides == nullptr) return false;
  address = DataOf(tensor);
  const std::span shape(tensor.shape, tensor.ndim);
  // PyTorch keeps a tensor of zeros with no memory, and a negated one with its sign apart.
  if (address == nullptr && std::ranges::count(shape, 0) == 0) return false;
  if (Owned(PyObject_CallMethodObjArgs(object, state.is_neg.get(), nullptr)).get() != Py_False)
    return false;
  if (reinterpret_cast<uintptr_t>(address) % std::max(tensor.dtype.bits / 8, 1) != 0) return false;
  signature.insert(signature.end(), {tensor.ndim, tensor.dtype.code << 8 | tensor.dtype.bits,
                                     tensor.device.device_type, tensor.device.device_id});
  signature.insert(signature.end(), shape.begin(), shape.end());
  signature.insert(signature.end(), tensor.strides, tensor.strides + tensor.ndim);
  return true;
}

bool ReadView(PyObject* view, Signature& signature, void*& address) {
  TensorSpec spec;
  if (PyTuple_Size(view) < 3 || !ReadLayout(PyTuple_GetItem(view, 2), &spec)) return false;
  address = PyLong_AsVoidPtr(PyTuple_GetItem(view, 0));
  signature.insert(signature.end(), {std::ssize(spec.shape), static_cast<int64_t>(spec.dtype),
                                     PyLong_AsLong(PyTuple_GetItem(view, 1))});
  signature.insert(signature.end(), spec.shape.begin(), spec.shape.end());
  signature.insert(signature.end(), spec.strides.begin(), spec.strides.end());
  return PyErr_Occurred() == nullptr;
}

bool ReadArray(PyObject* array, Signature& signature, void*& address) {
  if (array == Py_None) {
    signature.push_back(-1);
    return true;
  }
  if (IsTensor(array)) return ReadTensor(array, signature, address);
  // A tuple that a user has passed for a tensor is no view.
  return PyTuple_Check(array) && !PyTuple_CheckExact(array) && ReadView(array, signature, address);
}

// For an array that a plan's source has just made.
bool ReadAddress(PyObject* made, void*& address) {
  if (DLTensor tensor{}; IsTensor(made)) {
    if (GetState().exchange->describe(made, &tensor) != 0) return false;
    address = DataOf(tensor);
    return true;
  }
  PyObject* first = PyTuple_GetItem(made, 0);
  address = first == nullptr ? nullptr : PyLong_AsVoidPtr(first);
  return PyErr_Occurred() == nullptr;
}

Owned FindPlan(PyObject* planner, PyObject* settings, const Signature& signature,
               std::span<PyObject* const> arrays) {
  PyObject* plans = GetState().plans.get();
  const Owned bytes(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(signature.data()),
                                              std::ssize(signature) * sizeof(int64_t)));
  const Owned key(bytes ? PyTuple_Pack(2, settings, bytes.get()) : nullptr);
  if (!key) return nullptr;
  if (PyObject* found = PyDict_GetItemWithError(plans, key.get())) return Owned(Py_NewRef(found));
  const Owned arguments(PyErr_Occurred() == nullptr ? PyTuple_New(1 + std::ssize(arrays))
                                                    : nullptr);
  if (!arguments) return nullptr;
  PyTuple_SetItem(arguments.get(), 0, Py_NewRef(settings));
  for (Py_ssize_t i = 0; i < std::ssize(arrays); ++i)
    PyTuple_SetItem(arguments.get(), 1 + i, Py_NewRef(arrays[i]));
  Owned made(PyObject_CallObject(planner, arguments.get()));
  if (PyDict_Size(plans) >= kMostPlans) PyDict_Clear(plans);
  return made && PyDict_SetItem(plans, key.get(), made.get()) == 0 ? std::move(made) : nullptr;
}

// Gives the note and what each source made, and sets the outputs' addresses. The last source is the
// workspace's.
Owned MakeOutputs(PyObject* found, const HeldPlan& held, std::span<void* const> addresses,
                  Buffers& buffers, void*& workspace) {
  PyObject* sources = PyTuple_GetItem(found, kSources);
  const Py_ssize_t count = PyTuple_Size(sources);
  Owned results(PyTuple_New(1 + count));
  if (!results) return nullptr;
  PyTuple_SetItem(results.get(), 0, Py_NewRef(PyTuple_GetItem(found, kNote)));
  auto output = held.outputs.begin();
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* source = PyTuple_GetItem(sources, i);
    const bool makes = source != Py_None && !PyLong_Check(source);
    PyObject* made = makes ? PyObject_CallNoArgs(source) : Py_NewRef(Py_None);
    if (made == nullptr) return nullptr;
    PyTuple_SetItem(results.get(), 1 + i, made);
    if (source == Py_None) continue;
    void* address = makes ? nullptr : addresses[PyLong_AsSize_t(source)];
    if (makes && !ReadAddress(made, address)) return nullptr;
    if (output == held.outputs.end()) {
      workspace = address;
    } else {
      buffers.Set(*output++, address);
    }
  }
  return results;
}

// Python runs a signal's handler only when it is asked to, so this thread asks while another works.
bool RunUnlessInterrupted(const internal::DevicePlan& plan, const Buffers& buffers, void* workspace,
                          int threads) {
  std::atomic<bool> stop = false;
  std::future<absl::Status> run =
      std::async([&] { return plan.Run(buffers, workspace, nullptr, threads, stop); });
  const auto wait = [&] { return run.wait_for(std::chrono::milliseconds(50)); };
  while (WithoutGil(wait) == std::future_status::timeout) {
    if (!stop && PyErr_CheckSignals() != 0) stop = true;
  }
  const absl::Status status = run.get();
  if (!stop && !status.ok()) Raise(status);
  return !stop && status.ok();
}

bool Launch(const internal::DevicePlan& plan, const Buffers& buffers, void* workspace,
            PyObject* resource) {
  const bool on_cpu = plan.device() == internal::kCpu;
  void* stream = nullptr;
  int threads = 1;
  if (resource == Py_None) {
    if (GetState().exchange->current_stream(kDLCUDA, plan.device(), &stream) != 0) return false;
  } else {
    const Owned number(PyObject_CallNoArgs(resource));
    if (number && on_cpu) threads = static_cast<int>(PyLong_AsLong(number.get()));
    if (number && !on_cpu) stream = PyLong_AsVoidPtr(number.get());
    if (PyErr_Occurred() != nullptr) return false;
  }
  // A run that is stopped could leave running statistics half updated.
  if (on_cpu && !plan.running_in_place() &&
      plan.problem().elements() >= kLeastInterruptibleElements)
    return RunUnlessInterrupted(plan, buffers, workspace, threads);
  const absl::Status status =
      WithoutGil([&] { return plan.Run(buffers, workspace, stream, threads); });
  if (!status.ok()) Raise(status);
  return status.ok();
}

bool SetMomentum(HeldPlan& held, PyObject* number) {
  const double momentum = PyFloat_AsDouble(number);
  if (PyErr_Occurred() != nullptr) return false;
  if (momentum == held.plan->problem().form().settings.momentum) return true;
  absl::StatusOr<internal::DevicePlan> changed = held.plan->WithMomentum(momentum);
  if (!changed.ok()) return Raise(changed.status()) != nullptr;
  held.plan = std::make_shared<const internal::DevicePlan>(*std::move(changed));
  return true;
}

}  // namespace

PyObject* Call(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kLeading = 3;
  if (count <= kLeading)
    return PyErr_Format(PyExc_TypeError, "expected a planner, settings, a momentum and arrays");
  const std::span arrays(arguments + kLeading, count - kLeading);
  Signature signature;
  absl::InlinedVector<void*, kNumOperands> addresses(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (ReadArray(arrays[i], signature, addresses[i])) continue;
    PyErr_Clear();
    return Py_NewRef(Py_None);
  }
  Owned found = FindPlan(arguments[0], arguments[1], signature, arrays);
  if (!found || found.get() == Py_None) return found.release();
  auto* held = static_cast<HeldPlan*>(
      PyCapsule_GetPointer(PyTuple_GetItem(found.get(), kPlan), HeldPlan::kCapsuleName));
  if (held == nullptr || (arguments[2] != Py_None && !SetMomentum(*held, arguments[2])))
    return nullptr;
  const std::shared_ptr<const internal::DevicePlan> plan = held->plan;

  Buffers buffers;
  for (size_t i = 0; i < std::min(held->inputs.size(), addresses.size()); ++i) {
    if (const std::optional<Operand> input = held->inputs[i]) buffers.Set(*input, addresses[i]);
  }
  void* workspace = nullptr;
  Owned results = MakeOutputs(found.get(), *held, addresses, buffers, workspace);
  if (!results || !Launch(*plan, buffers, workspace, PyTuple_GetItem(found.get(), kResource)))
    return nullptr;
  return results.release();
}

PyObject* TakeTensorsOf(PyObject* /*module*/, PyObject* type) {
  const Owned capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* exchange = static_cast<const ExchangeApi*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  if (exchange == nullptr) return nullptr;
  if (exchange->version.major != 1 || exchange->describe == nullptr)
    return PyErr_Format(PyExc_ImportError, "%R does not offer version 1 of DLPack's exchange API",
                        type);
  GetState().exchange = exchange;
  GetState().tensor_types.emplace_back(Py_NewRef(type));
  return Py_NewRef(Py_None);
}

}  // namespace normd::python
