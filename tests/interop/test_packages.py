"""What a user installs, used from outside the checkout."""

import os
import shutil
import sys

import pytest
from conftest import BUILD, ROOT, needs, output_of, start_server

pytestmark = needs("cpack", "dpkg-deb", "git")

CALL = """
import ml_dtypes, normd, numpy
print(normd.layer_norm(numpy.array([1, 5], ml_dtypes.bfloat16), 2, eps=12).tolist(), normd.__file__)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The .deb, unpacked by dpkg into a root of its own."""
    folder = tmp_path_factory.mktemp("deb")
    output_of("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("normd_*.deb")
    assert "libgrpc++" in output_of("dpkg-deb", "--field", package, "Depends")
    output_of("dpkg-deb", "--extract", package, folder / "root")
    with start_server(program=folder / "root/usr/bin/normd") as server:
        yield folder / "root/usr", server


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_python_package(installed, tmp_path, source):
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # A repository of today's files, whether or not they are committed.
    repository = tmp_path / "repository"
    for folder in ("proto", "client/python"):
        shutil.copytree(
            ROOT / folder,
            repository / folder,
            ignore=shutil.ignore_patterns("*.binpb", "__pycache__"),
        )
    if source == "wheel":
        output_of(
            python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository / "client/python"
        )
        (target,) = tmp_path.glob("normd-*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -m test",
        ):
            output_of("git", *command.split(), cwd=repository)
        target = f"git+file://{repository}#subdirectory=client/python"
    output_of(python, "-m", "pip", "install", target)
    shutil.rmtree(repository)
    printed = output_of(
        python, "-I", "-c", CALL, env=os.environ | {"NORMD_SERVER": installed[1].address}
    )
    assert printed.startswith(f"[-0.5, 0.5] {tmp_path}/venv")


def test_another_cmake_project_links_both_libraries(installed, tmp_path):
    prefix, server = installed
    shutil.copytree(ROOT / "tests/deploy/consumer", tmp_path / "source")
    output_of(
        "cmake",
        "-G",
        "Ninja",
        "-S",
        tmp_path / "source",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    output_of("cmake", "--build", tmp_path)
    assert str(ROOT) not in (tmp_path / "build.ninja").read_text()
    assert output_of(tmp_path / "consumer", server.address) == "0.5 0.5\n"
