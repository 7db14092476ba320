"""What was written against a release still works. tests/compat has each release's baseline."""

import json

import normd
import normd.torch
import pytest
import surface
import torch
from conftest import BUILD, ROOT, output_of, start_server


def each_release_with(name):
    folders = sorted(path.parent for path in ROOT.glob(f"tests/compat/*/{name}"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


each_release = each_release_with("surface.json")


def recorded(release, part):
    names = json.loads((release / "surface.json").read_text())[part]
    assert names
    return names


@each_release
def test_no_flag_or_chart_value_is_gone(release):
    assert set(recorded(release, "flags")) - set(surface.flags()) == set()
    assert set(recorded(release, "chart_values")) - set(surface.chart_values()) == set()


@each_release
def test_every_metric_keeps_its_name_type_and_labels(release):
    with start_server("--device", "cpu") as server:
        assert set(recorded(release, "metrics")) - set(surface.metrics(server)) == set()


def still_accepts(old, new):
    """Whether each call that fits the parameters `old` means the same under `new`."""
    positional = [parameter for parameter in old if "POSITIONAL" in parameter]
    added = [parameter.split() for parameter in new if parameter not in old]
    optional = all(len(words) > 2 or words[1].startswith("VAR_") for words in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (["x POSITIONAL_OR_KEYWORD", "eps KEYWORD_ONLY 1", "more KEYWORD_ONLY None"], True),
        (["x POSITIONAL_OR_KEYWORD", "eps KEYWORD_ONLY 1", "more KEYWORD_ONLY"], False),
        (["x POSITIONAL_OR_KEYWORD", "eps KEYWORD_ONLY 2"], False),
        (["a POSITIONAL_OR_KEYWORD 0", "x POSITIONAL_OR_KEYWORD", "eps KEYWORD_ONLY 1"], False),
    ],
)
def test_the_comparison_of_signatures(new, accepted):
    assert still_accepts(["x POSITIONAL_OR_KEYWORD", "eps KEYWORD_ONLY 1"], new) == accepted


@each_release
def test_python_calls_keep_their_meaning(release):
    today = surface.signatures()
    broken = [
        name
        for name, old in recorded(release, "signatures").items()
        if name not in today or not still_accepts(old, today[name])
    ]
    assert broken == []


@each_release
def test_a_model_that_was_saved_whole_opens_and_runs(release, server, monkeypatch):
    monkeypatch.setenv("NORMD_SERVER", server.address)
    normd.default_client.cache_clear()
    layers = torch.load(release / "converted.pt", weights_only=False)
    assert len(layers) == 10
    for layer in layers:
        name = type(layer).__name__
        assert type(layer) is getattr(normd.torch, name)
        twin = object.__new__(getattr(torch.nn, name))
        twin.__dict__ = layer.__dict__
        x = torch.randn(2, 4, *[3] * (int(name[-2]) if name.endswith("d") else 1))
        torch.testing.assert_close(layer(x), twin(x), rtol=1e-4, atol=1e-4)
    normd.default_client.cache_clear()


@each_release_with("accelerated.pt")
def test_a_model_that_was_saved_after_accelerate_opens_and_runs(release):
    ours, theirs = torch.load(release / "accelerated.pt", weights_only=False), surface.plain_model()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, 4, 6, 6)
    results = [[model(x), *model.buffers()] for model in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    normd.torch.restore(ours)
    assert [(type(one), vars(one).keys()) for one in ours.modules()] == [
        (type(one), vars(one).keys()) for one in theirs.modules()
    ]
    assert ours[0].weight.is_contiguous()


@each_release_with("exported.pt2")
def test_an_exported_program_opens_and_runs(release):
    program = torch.export.load(release / "exported.pt2")
    assert "normd.forward" in str(program.graph)
    x, weight, F = torch.randn(2, 4, 6), torch.randn(4), torch.nn.functional
    total = F.silu(F.group_norm(x, 2, weight) + x) + x
    torch.testing.assert_close(program.module()(x, weight), (F.rms_norm(total, [6]), total))


def test_a_released_cpp_client_program(server):
    assert output_of(BUILD / "bin/released_client", server.address) == "OK\n"
