"""One call gives the same bytes, or the same refusal, by every path."""

import collections

import normd
import paths
import pytest
from conftest import start_server
from random_calls import TABLE, draw

SEEDS = range(150)
LARGE_SEEDS = range(200, 208)


@pytest.fixture(scope="module")
def server():
    """Local and the C library run on the CPU, so the server must too."""
    with start_server("--device", "cpu", "--allow-shared-memory", "/dev/shm/normd-") as started:
        yield started


def contents(arrays):
    return {name: (one.dtype.name, one.shape, one.tobytes()) for name, one in arrays.items()}


@pytest.mark.parametrize("seed", [*SEEDS, *LARGE_SEEDS])
def test_every_path_agrees(seed, server, tmp_path):
    call, cause = draw(seed, large=seed in LARGE_SEEDS), None
    try:
        expected = contents(paths.unary(call, server, tmp_path))
    except normd.InvalidArgumentError as error:
        cause = error.message
    assert (cause is not None) == (seed % 6 == 5), cause
    for path in paths.ALL:
        try:
            agrees = contents(path(call, server, tmp_path)) == (cause or expected)
        except paths.Unfit:
            continue
        except ValueError as error:
            agrees = str(error) if cause is None or cause not in str(error) else True
        assert agrees is True, (
            path.__name__,
            agrees,
            cause,
            call.method,
            call.norm,
            list(call.inputs),
        )


def test_the_calls_use_each_operand_in_each_of_its_methods():
    used = collections.Counter()
    for call in (draw(seed) for seed in SEEDS if seed % 6 != 5):
        used.update((call.method, name, True) for name in call.inputs)
        used.update((call.method, name, False) for name in call.outputs or ["shard"])
    assert {(one.method, one.name, one.is_input) for one in TABLE} - used.keys() == set()


def test_the_python_client_wants_the_same_fields_confirmed_as_the_server_confirms():
    confirmed = {one.name for one in TABLE if one.confirmed}
    for call in map(draw, SEEDS):
        places = normd._calls.Places(lambda _: None, print)
        encoded = normd._calls.Call(call.method, call.norm, call.inputs, places)
        offset = {"scale_offset"} if call.norm.scale_offset else set()
        assert set(encoded._to_apply) == confirmed & call.inputs.keys() | offset
