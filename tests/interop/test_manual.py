"""The manual's commands, run as they are typed."""

import os
import re
import sys

import normd
import pytest
from conftest import BUILD, ROOT, blocks, free_port, needs, output_of

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("client/**/README.md")])
# .ci/run and test_packages.py run these, each of which takes minutes.
RUN_ELSEWHERE = re.compile(r"^(\./run (demo|test|wheel)|pip install) .*\n", re.M)


def run_shell(script, folder, server):
    """A server that the script starts takes free ports, and stops with the script."""
    for name in ("bench", "proto", "client"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").mkdir()
    (folder / "build/bin").symlink_to(BUILD / "bin")
    script = RUN_ELSEWHERE.sub("", script).replace("--seconds 2", "--seconds 0.1")
    if " &\n" in script:
        script = script.replace(" &\n", " &\ntrap 'kill $!' EXIT\n")
        for port in ("50051", "50052", "9464"):
            script = script.replace(f":{port}", f":{free_port()}")
    script = script.replace("127.0.0.1:50051", server.address).replace("[::]", "127.0.0.1")
    variables = {
        "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}",
        "NORMD_SERVER": server.address,
        "no_proxy": "*",
    }
    return output_of(
        "bash", "-o", "pipefail", "-ec", script, cwd=folder, env=os.environ | variables
    )


@needs("grpcurl", "curl")
@pytest.mark.parametrize(
    ("page", "count", "shown"),
    [
        ("README.md", None, r"(?s)-1\.3416.*saved(_m|M)ean.*2\.5,\s+25.*throughput"),
        ("docs/guides/calling.md", None, r"(?s)rpc Forward.*-0\.5,\s+0\.5.*AAAAvwAAAD8="),
        ("docs/guides/team.md", None, r'(?s)SERVING.*0 wrong.*calls_total\{identity="vision"\}'),
        ("docs/clients.md", None, r"(?s)dscale .*saved_mean .* -> out.safetensors"),
        ("docs/load-testing.md", 1, r"verified +\d+ replies, 0 wrong"),
    ],
)
def test_a_pages_commands(server, tmp_path, page, count, shown):
    script = "".join(blocks(page, "sh")[:count])
    assert re.search(
        shown, run_shell(re.sub(r"^\./run serve.*\n", "", script, flags=re.M), tmp_path, server)
    )


def test_the_team_guides_secrets_are_for_their_owner_alone(server, tmp_path):
    run_shell("umask 022\n" + blocks("docs/guides/team.md", "sh")[0], tmp_path, server)
    secrets = [*tmp_path.glob("*token*"), tmp_path / "tls.key"]
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 4


def test_everything_has_one_version():
    for program in ("normd", "normctl"):
        assert output_of(BUILD / "bin" / program, "--version").strip() == normd.__version__
    deployed = "".join(
        (ROOT / "deploy/helm" / one).read_text() for one in ("normd/Chart.yaml", "sidecar.yaml")
    )
    assert set(re.findall(r"(?m)(?:^version: |^appVersion: |image: normd:)(\S+)", deployed)) == {
        normd.__version__
    }
    assert f"## {normd.__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_run_serve():
    assert "--max-message-bytes" in output_of(ROOT / "run", "serve", "--help", timeout=1800)


def test_the_python_blocks(server):
    pages = ("docs/python.md", "docs/guides/model.md", "docs/pytorch.md", "README.md")
    script = "\n".join(block for page in pages for block in blocks(page, "python"))
    variables = os.environ | {"NORMD_SERVER": server.address}
    assert "(2, 8, 16, 16)" in output_of(sys.executable, "-c", script, env=variables)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles
            ]
