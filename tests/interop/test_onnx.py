"""ONNX's own node tests, read from the installed package."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node

KINDS = {
    "BatchNormalization": "BATCH",
    "InstanceNormalization": "INSTANCE",
    "GroupNormalization": "GROUP",
    "LayerNormalization": "LAYER",
    "RMSNormalization": "RMS",
}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Other operators' cases divide by zero on purpose.
    CASES = [
        case
        for case in node.collect_testcases(None)
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in KINDS
    ]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(KINDS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(server, case):
    operator = case.model.graph.node[0]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
    kind = KINDS[operator.op_type]
    for inputs, expected in case.data_sets:
        norm = {"kind": f"NORM_KIND_{kind}", "epsilon": attributes.get("epsilon", 1e-5)}
        outputs = ["y", "saved_mean", "saved_inv_variance"]
        if kind == "BATCH":
            norm["mode"] = "MODE_TRAINING" if attributes.get("training_mode") else "MODE_INFERENCE"
            norm["momentum"] = 1 - attributes.get("momentum", 0.9)
            norm["biased_running_variance"] = True
            outputs = ["y", "running_mean", "running_variance"]
        elif kind == "GROUP":
            norm["groups"] = attributes["num_groups"]
        elif kind != "INSTANCE":
            rank = inputs[0].ndim
            norm["axes"] = range(attributes.get("axis", -1) % rank, rank)
        names = ["x", "scale", "bias", "running_mean", "running_variance"]
        tensors = {name: torch.tensor(array) for name, array in zip(names, inputs, strict=False)}
        reply = server.call("Forward", norm=norm, **tensors)
        for name, array in zip(outputs, expected, strict=False):
            actual = reply[name].numpy()
            np.testing.assert_allclose(actual, array, case.rtol, case.atol, strict=True)
