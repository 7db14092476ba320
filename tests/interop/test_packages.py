"""What a user installs, used from outside the checkout."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, needs, output_of, running, start_server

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
    assert output_of("dpkg-deb", "--info", package, "conffiles") == "/etc/normd/normd.conf\n"
    output_of("dpkg-deb", "--extract", package, folder / "root")
    with start_server(program=folder / "root/usr/bin/normd") as server:
        yield folder / "root/usr", server


@needs("systemd-analyze")
def test_the_units_commands_start_a_server_with_every_setting_of_the_file(
    installed, certificate, tmp_path
):
    root = installed[0].parent

    def relocate(path):
        text = (root / path).read_text().replace("/usr/bin/norm", f"{root}/usr/bin/norm")
        text = re.sub(r"/etc/normd(?=/t)", str(certificate), text)
        text = re.sub(r"/(etc|run)/normd", str(tmp_path), text)
        target = tmp_path / Path(path).name
        target.write_text(re.sub(r"^#(?=\w)", "", re.sub(r'1:\d+"', '1:0"', text), flags=re.M))
        return target

    relocate("etc/normd/normd.conf")
    unit = relocate("lib/systemd/system/normd.service")
    output_of("systemd-analyze", "verify", unit)
    commands = dict(re.findall(r"^(Exec\w+)=(.*)", unit.read_text(), re.M))
    with running(*shlex.split(commands["ExecStart"])) as (_, log):
        output_of(*shlex.split(commands["ExecStartPost"]), timeout=60)
        assert '"message":"using ' in log()


def without_the_build(**variables):
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of today's files, whether or not they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in output_of("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m a"):
        output_of("git", *command.split(), cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_python_packages(installed, repository, tmp_path, source):
    output_of(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The GPU's kernels take minutes to compile, and the other tests have done that.
    building = {"env": without_the_build(CMAKE_ARGS="-DNORMD_CUDA=OFF"), "timeout": 900}
    if source == "wheel":
        output_of(
            repository / "run",
            "wheel",
            **building | {"env": building["env"] | {"NORMD_BUILD_DIR": str(tmp_path)}},
        )
        client, kernels = sorted(tmp_path.glob("dist/*.whl"))
        assert "-cp310-abi3-manylinux_" in kernels.name
    else:
        client, kernels = (
            f"git+file://{repository}#subdirectory={folder}/python"
            for folder in ("client", "kernels")
        )

    def call(server):
        environment = without_the_build(NORMD_SERVER=server)
        return output_of(python, "-I", "-c", CALL, env=environment, cwd=tmp_path)

    output_of(python, "-m", "pip", "install", client, **building)
    assert call(installed[1].address).startswith(f"[-0.5, 0.5] {tmp_path}/venv")
    with pytest.raises(AssertionError, match="needs the normd-kernels package"):
        call("local")
    output_of(python, "-m", "pip", "install", kernels, **building)
    assert call("local").startswith("[-0.5, 0.5]")
    if source == "git":
        return
    (module,) = tmp_path.glob("venv/**/normd_kernels/_native.abi3.so")
    libraries = re.findall(r"=> (/\S+)", output_of("ldd", module))
    outside = {Path(one).name.partition(".")[0] for one in libraries if str(tmp_path) not in one}
    assert outside <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++"}


def test_the_back_end_of_the_installed_package_needs_no_import(tmp_path):
    program = """
import sys, torch
norm = torch.compile(lambda x: torch.nn.functional.group_norm(x, 1, eps=12), backend="normd")
print(norm(torch.tensor([[1.0, 5.0]])).tolist(), sys.modules["normd.torch._compiled"].__file__)
"""
    environment = without_the_build(PYTHONPATH=str(BUILD / "python"))
    printed = output_of(sys.executable, "-c", program, env=environment, cwd=tmp_path)
    assert printed.startswith(f"[[-0.5, 0.5]] {sys.prefix}")


def test_a_c_program_builds_through_pkg_config(installed, tmp_path):
    (description,) = installed[0].glob("lib*/**/pkgconfig/normd.pc")
    library = description.parents[1] / "libnormd.so"
    flags = output_of("pkg-config", "--cflags", "--libs", description).split()
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    output_of("cc", *strict, ROOT / "kernels/c/example.c", "-o", tmp_path / "example", *flags)
    printed = output_of(tmp_path / "example", env={"LD_LIBRARY_PATH": str(library.parent)})
    assert printed == "y = -0.5 0.5 -0.5 0.5, mean = 3 12\n"
    exported = output_of("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    assert [name for name in exported if not name.startswith("normd_")] == []
    assert "cuda" not in output_of("ldd", library)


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
