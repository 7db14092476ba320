// Makes and runs plans.

#include <vector>

#include "kernels/c/device_plan.h"
#include "kernels/python/module.h"

namespace normd::python {
namespace {

constexpr const char* kCapsuleName = "normd.plan";
constexpr Pass kPasses[] = {Pass::kForward, Pass::kBackward, Pass::kMoments, Pass::kGradientSums};

struct HeldPlan {
  internal::DevicePlan plan;
  std::vector<Operand> operands;  // In the order in which Run is given their addresses.
};

// Sets one field of a descriptor, by its name in normd.Norm.
int ReadField(const char* name, PyObject* value, Descriptor& norm) {
  const std::string_view field = name;
  const char* text = PyUnicode_Check(value) ? PyUnicode_AsUTF8AndSize(value, nullptr) : "";
  if (text == nullptr) return 0;
  const auto is_second = [&](const char* first, const char* second) {
    const std::string_view given = text;
    if (given != first && given != second) {
      PyErr_Format(PyExc_ValueError, "norm.%s is %R; expected %s or %s", name, value, first,
                   second);
    }
    return given == second;
  };
  if (field == "kind") return ReadName(text, kKinds, "norm.kind", &norm.kind);
  if (field == "activation")
    return ReadName(text, kActivations, "norm.activation", &norm.activation);
  if (field == "output_dtype")
    return ReadName(text, kDTypes, "norm.output_dtype", &norm.output_dtype.emplace());
  if (field == "axes") return ReadDims(value, &norm.axes);
  if (field == "layout") {
    norm.layout = is_second("channels_first", "channels_last") ? Layout::kChannelsLast
                                                               : Layout::kChannelsFirst;
  } else if (field == "mode") {
    norm.mode = is_second("training", "inference") ? Mode::kInference : Mode::kTraining;
  } else if (field == "groups") {
    norm.groups = PyLong_AsLongLong(value);
  } else if (field == "epsilon") {
    norm.epsilon = PyFloat_AsDouble(value);
  } else if (field == "momentum") {
    norm.momentum = PyFloat_AsDouble(value);
  } else if (field == "scale_offset") {
    norm.scale_offset = PyFloat_AsDouble(value);
  } else if (field == "biased_running_variance") {
    norm.biased_running_variance = PyObject_IsTrue(value) == 1;
  } else if (field == "activation_alpha") {
    norm.activation_alpha = PyFloat_AsDouble(value);
  } else if (field == "output_quant_scale") {
    norm.output_quant_scale = PyFloat_AsDouble(value);
  } else {
    PyErr_Format(PyExc_ValueError, "norm.%s is newer than this normd-kernels", name);
  }
  return PyErr_Occurred() == nullptr;
}

int ReadDescriptor(PyObject* fields, Descriptor* norm) {
  const Owned items(PyMapping_Items(fields));
  return items && ForEachItem(items.get(), [&](PyObject* item) {
           const char* field = nullptr;
           PyObject* value = nullptr;
           return PyArg_ParseTuple(item, "sO", &field, &value) &&
                  (value == Py_None || ReadField(field, value, *norm));
         });
}

int ReadInputs(PyObject* inputs, ProblemSpec& spec, std::vector<Operand>& operands) {
  return ForEachItem(inputs, [&](PyObject* item) {
    const char* name = nullptr;
    TensorSpec tensor;
    if (!PyArg_ParseTuple(item, "sO&", &name, ReadLayout, &tensor) ||
        !ReadName(name, InputOperands(), "an input's name", &operands.emplace_back())) {
      return false;
    }
    spec.inputs[operands.back()] = std::move(tensor);
    return true;
  });
}

int ReadOutputs(PyObject* names, std::vector<Operand>* outputs) {
  return ForEachItem(names, [&](PyObject* item) {
    const char* name = PyUnicode_AsUTF8AndSize(item, nullptr);
    return name != nullptr &&
           ReadName(name, OutputOperands(), "an output's name", &outputs->emplace_back());
  });
}

}  // namespace

PyObject* Plan(PyObject* /*module*/, PyObject* arguments) {
  ProblemSpec spec;
  std::vector<Operand> operands;
  const char* method = nullptr;
  PyObject* inputs = nullptr;
  double quant_scale = 0;
  int device = 0, in_place = 0, shared_gpu = 0;
  if (!PyArg_ParseTuple(arguments, "isO&OO&O&dpp", &device, &method, ReadDescriptor, &spec.norm,
                        &inputs, ReadOutputs, &spec.outputs, ReadDims, &spec.output_strides,
                        &quant_scale, &in_place, &shared_gpu) ||
      !ReadName(method, kPasses, "the method", &spec.pass) || !ReadInputs(inputs, spec, operands)) {
    return nullptr;
  }
  if (auto& x = spec.inputs[kX]) x->quant_scale = quant_scale;
  spec.running_in_place = in_place != 0;
  auto plan = WithoutGil([&] { return internal::DevicePlan::Create(spec, device, shared_gpu); });
  if (!plan.ok()) return Raise(plan.status());

  const Owned outputs(PyList_New(0));
  if (!outputs) return nullptr;
  for (const Operand operand : OutputOperands()) {
    if (!plan->problem().has(operand) || (in_place && ShapeOf(operand) == OperandShape::kRunning))
      continue;
    operands.push_back(operand);
    const Owned item(
        Py_BuildValue("sN", Name(operand), WriteLayout(plan->problem().spec(operand))));
    if (!item || PyList_Append(outputs.get(), item.get()) != 0) return nullptr;
  }
  auto* held = new HeldPlan{*std::move(plan), std::move(operands)};
  PyObject* capsule = PyCapsule_New(held, kCapsuleName, [](PyObject* self) {
    delete static_cast<HeldPlan*>(PyCapsule_GetPointer(self, kCapsuleName));
  });
  return Py_BuildValue("NOns", capsule, outputs.get(),
                       static_cast<Py_ssize_t>(held->plan.workspace_bytes()),
                       held->plan.description().c_str());
}

PyObject* Run(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kLeading = 4;
  const auto* held = count > 0
                         ? static_cast<HeldPlan*>(PyCapsule_GetPointer(arguments[0], kCapsuleName))
                         : nullptr;
  if (held == nullptr || count != kLeading + std::ssize(held->operands)) {
    PyErr_SetString(PyExc_TypeError, "expected a plan, and an address for each of its tensors");
    return nullptr;
  }
  void* stream = PyLong_AsVoidPtr(arguments[1]);
  const auto threads = static_cast<int>(PyLong_AsLong(arguments[2]));
  void* workspace = PyLong_AsVoidPtr(arguments[3]);
  Buffers buffers;
  for (Py_ssize_t i = kLeading; i < count; ++i)
    buffers.Set(held->operands[i - kLeading], PyLong_AsVoidPtr(arguments[i]));
  if (PyErr_Occurred() != nullptr) return nullptr;
  const absl::Status status =
      WithoutGil([&] { return held->plan.Run(buffers, workspace, stream, threads); });
  return status.ok() ? Py_NewRef(Py_None) : Raise(status);
}

}  // namespace normd::python
