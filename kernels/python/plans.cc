// Makes plans.

#include <algorithm>
#include <vector>

#include "kernels/op/operands.h"
#include "kernels/python/held_plan.h"
#include "kernels/python/module.h"

namespace normd::python {
namespace {

constexpr Pass kPasses[] = {Pass::kForward, Pass::kBackward, Pass::kMoments, Pass::kGradientSums};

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
    PyErr_Format(PyExc_ValueError, "norm.%s is not a field", name);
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

int ReadInputs(PyObject* inputs, ProblemSpec& spec, HeldPlan& held) {
  return ForEachItem(inputs, [&](PyObject* item) {
    std::optional<Operand>& input = held.inputs.emplace_back();
    if (item == Py_None) return true;
    const char* name = nullptr;
    TensorSpec tensor;
    Operand operand{};
    if (!PyArg_ParseTuple(item, "sO&", &name, ReadLayout, &tensor) ||
        !ReadName(name, InputOperands(), "an input's name", &operand)) {
      return false;
    }
    input = operand;
    spec.inputs[operand] = std::move(tensor);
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
  auto held = std::make_unique<HeldPlan>();
  const char* method = nullptr;
  PyObject* inputs = nullptr;
  double quant_scale = 0;
  int device = 0, in_place = 0, shared_gpu = 0;
  if (!PyArg_ParseTuple(arguments, "isO&OO&O&dpp", &device, &method, ReadDescriptor, &spec.norm,
                        &inputs, ReadOutputs, &spec.outputs, ReadDims, &spec.output_strides,
                        &quant_scale, &in_place, &shared_gpu) ||
      !ReadName(method, kPasses, "the method", &spec.pass) || !ReadInputs(inputs, spec, *held)) {
    return nullptr;
  }
  if (auto& x = spec.inputs[kX]) x->quant_scale = quant_scale;
  spec.running_in_place = in_place != 0;
  auto plan = WithoutGil([&] { return internal::DevicePlan::Create(spec, device, shared_gpu); });
  if (!plan.ok()) return Raise(plan.status());

  const Owned outputs(PyList_New(0));
  if (!outputs) return nullptr;
  // Those that were asked for come first, in that order.
  spec.outputs.insert(spec.outputs.end(), OutputOperands().begin(), OutputOperands().end());
  for (const Operand operand : spec.outputs) {
    if (!plan->problem().has(operand) || std::ranges::count(held->outputs, operand) > 0 ||
        (in_place && ShapeOf(operand) == OperandShape::kRunning))
      continue;
    held->outputs.push_back(operand);
    const Owned item(
        Py_BuildValue("sN", Name(operand), WriteLayout(plan->problem().spec(operand))));
    if (!item || PyList_Append(outputs.get(), item.get()) != 0) return nullptr;
  }
  const auto workspace_bytes = static_cast<Py_ssize_t>(plan->workspace_bytes());
  held->plan = std::make_shared<const internal::DevicePlan>(*std::move(plan));
  PyObject* capsule = PyCapsule_New(held.release(), HeldPlan::kCapsuleName, [](PyObject* self) {
    delete static_cast<HeldPlan*>(PyCapsule_GetPointer(self, HeldPlan::kCapsuleName));
  });
  return Py_BuildValue("NOn", capsule, outputs.get(), workspace_bytes);
}

PyObject* Operands(PyObject* /*module*/, PyObject* /*arguments*/) {
  Owned rows(PyList_New(0));
  for (const internal::OperandInfo& info : internal::kOperandTable) {
    for (const Pass pass : info.passes) {
      for (const Kind kind : info.kinds) {
        const Owned row(Py_BuildValue(
            "isNNss", info.operand, info.name, PyBool_FromLong(IsInput(info.operand)),
            PyBool_FromLong(internal::kConfirmedSet.has(info.operand)), Name(pass), Name(kind)));
        if (!rows || !row || PyList_Append(rows.get(), row.get()) != 0) return nullptr;
      }
    }
  }
  return rows.release();
}

}  // namespace normd::python
