"""The chart and the Compose files, with helm, a real API server and Compose's own parser."""

import json
import re
import subprocess

import normd
import pytest
import yaml
from conftest import BUILD, ROOT, eventually, free_port, needs, output_of, running, start_server
from programs import memory_budget

CHART = ROOT / "deploy/helm/normd"
CPU = ["-f", CHART / "values-cpu.yaml"]
EVERYTHING = [
    "--set",
    "tls.secretName=tls,tls.mutual=true,tokens.secretName=tokens,autoscaling.enabled=true",
    "--set",
    "serviceMonitor.enabled=true,serviceMonitor.labels.release=watch,flags.max-handles=1000000,flags.allow-cuda-ipc=true",
]
# Just enough for the API server to know the kind; the Prometheus operator brings the real one.
SERVICE_MONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servicemonitors.monitoring.coreos.com
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


def render(*values):
    return output_of("helm", "template", "test", CHART, "--kube-version", "1.30", *values)


def pod_of(rendered):
    (template,) = (
        d["spec"]["template"]
        for d in yaml.safe_load_all(rendered)
        if d and d["kind"] == "Deployment"
    )
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "normd-"},
        "spec": template["spec"],
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, certificate):
    """Its arguments, for a namespace that enforces the Restricted profile."""
    folder = tmp_path_factory.mktemp("cluster")
    etcd, peers, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    (folder / "tokens").write_text("admin,admin,1,system:masters\n")
    (folder / "config").write_text("")
    key = certificate / "tls.key"
    command = [
        "kubectl",
        f"--kubeconfig={folder}/config",
        f"--cache-dir={folder}/cache",
        f"--server=https://localhost:{port}",
        "--token=admin",
        f"--certificate-authority={certificate}/tls.crt",
        "--namespace=restricted",
        "--warnings-as-errors",
    ]
    with (
        running(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        ),
        running(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={certificate}/tls.crt",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
        ) as (process, log),
    ):

        def ready():
            assert process.poll() is None, log()[-3000:]
            return (
                subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode
                == 0
            )

        eventually(ready)
        output_of(*command, "create", "namespace", "restricted")
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        output_of(*command, "label", "namespace", "restricted", *labels)
        output_of(*command, "create", "serviceaccount", "default")
        output_of(*command, "create", "-f-", input=SERVICE_MONITOR)
        output_of(*command, "wait", "--for=condition=Established", "crd", "--all")
        yield command


with_cluster = needs("helm", "kubectl", "kube-apiserver", "etcd")


@with_cluster
@pytest.mark.parametrize(("values", "objects"), [([], 5), (CPU, 5), (EVERYTHING, 7)])
def test_a_restricted_namespace_accepts_the_chart(kubectl, values, objects):
    rendered = render(*values)
    assert output_of(*kubectl, "apply", "-f-", input=rendered).count("\n") == objects
    pod = pod_of(rendered)
    assert ("nvidia.com/gpu" in pod["spec"]["containers"][0]["resources"]["limits"]) == (
        values != CPU
    )
    # No controller runs here, and the profile is enforced on pods.
    output_of(*kubectl, "create", "-f-", input=json.dumps(pod))
    pod["spec"]["securityContext"]["runAsUser"] = 0
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        output_of(*kubectl, "create", "-f-", input=json.dumps(pod))


def on_loopback(arguments):
    return [
        re.sub(r"=(\[::\]|0\.0\.0\.0):\d+", "=127.0.0.1:0", one).replace("cuda:0", "auto")
        for one in arguments
    ]


@with_cluster
def test_the_sidecar_example(kubectl, tmp_path):
    example = ROOT / "deploy/helm/sidecar.yaml"
    assert "created" in output_of(*kubectl, "create", "-f", example)
    spec = yaml.safe_load(example.read_text().replace("/run/normd", str(tmp_path)))["spec"]
    application = spec["containers"][0]
    with running(BUILD / "bin/normd", *on_loopback(spec["initContainers"][0]["args"])) as (_, log):
        eventually(lambda: "listening on" in log())
        printed = output_of(
            BUILD / "bin/normctl", *application["args"], "--server", application["env"][0]["value"]
        )
    assert "0 wrong" in printed


@needs("helm", "grpcurl")
@pytest.mark.parametrize("values", [CPU, EVERYTHING])
def test_the_charts_arguments_start_a_server_that_its_probes_pass(certificate, values):
    (container,) = pod_of(render(*values, "--set", "drain.delaySeconds=0"))["spec"]["containers"]
    arguments = [
        re.sub("/etc/normd/[a-z]+", str(certificate), one) for one in on_loopback(container["args"])
    ]
    cert, key = certificate / "tls.crt", certificate / "tls.key"
    secure = (
        {"tls": normd.Tls(cert, cert, key, "localhost"), "token": "open-sesame-please"}
        if values != CPU
        else {}
    )
    with start_server(*arguments) as server, normd.Client(server.address, **secure) as client:
        assert client.layer_norm([1.0, 5.0], 2, eps=12).tolist() == [-0.5, 0.5]
        messages = [json.loads(line)["message"] for line in server.log().splitlines()]
        (health,) = (one.removeprefix("health at ") for one in messages if "health at " in one)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = json.dumps({"service": container[probe]["grpc"]["service"]})
            reply = output_of(
                "grpcurl", "-plaintext", "-d", request, health, "grpc.health.v1.Health/Check"
            )
            assert json.loads(reply) == {"status": "SERVING"}


def containers():
    sidecar = yaml.safe_load((ROOT / "deploy/helm/sidecar.yaml").read_text())["spec"]
    return [
        *(pod_of(render(*values))["spec"]["containers"][0] for values in ([], CPU)),
        sidecar["initContainers"][0],
    ]


def most_memory(flags, devices=1):
    flags = [*flags, "--listen=127.0.0.1:0", "--log-format=text", "--drain-delay=0"]
    with start_server(*flags) as server, normd.Client(server.address) as client:
        info = client.info()
    limits = {field.name.replace("_", "-"): value for field, value in info.limits.ListFields()}
    allowed = memory_budget(limits | {"host-memory": devices * info.devices[0].host_memory_bytes})
    allowed += limits["max-inflight-bytes"]
    allowed += limits["max-resident-bytes"] * ("--device=cpu" in flags)
    return allowed + limits["max-region-bytes"] * ("shared_memory" in info.features)


@needs("helm")
def test_each_memory_limit_covers_what_the_flags_allow():
    for container in containers():
        limit = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
        assert most_memory(on_loopback(container["args"])) <= limit


def test_the_memory_caps_of_compose_and_the_unit_cover_their_limits(tmp_path, monkeypatch):
    cap = re.search(r"MemoryMax=(\d+)G", (ROOT / "deploy/systemd/normd.service").read_text())[1]
    settings = (ROOT / "deploy/systemd/normd.conf").read_text().replace("/run/normd", str(tmp_path))
    (tmp_path / "conf").write_text(settings)
    flags = ["--device=cpu", "--config", tmp_path / "conf"]
    assert most_memory(flags) <= 7 << 30
    assert most_memory(flags, devices=8) <= int(cap) << 30

    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["normd"]
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, value)
    assert most_memory(["--device=cpu"]) <= int(service["mem_limit"].removesuffix("g")) << 30


@needs("helm")
def test_a_caller_that_reconnects_comes_back_to_the_replica_with_its_handles():
    objects = filter(None, yaml.safe_load_all(render()))
    (service,) = (one["spec"] for one in objects if "sessionAffinity" in one["spec"])
    assert service["sessionAffinity"] == "ClientIP"
    assert "clusterIP" not in service
    # The affinity counts from a caller's last connection, which may be this old.
    age = yaml.safe_load((CHART / "values.yaml").read_text())["maxConnectionAgeSeconds"]
    assert service["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"] > age + 3600


@needs("helm")
def test_the_charts_environment_reaches_the_container():
    pod = pod_of(render("--set", "env[0].name=LD_LIBRARY_PATH,env[0].value=/driver"))
    assert pod["spec"]["containers"][0]["env"] == [{"name": "LD_LIBRARY_PATH", "value": "/driver"}]


@needs("helm")
@pytest.mark.parametrize("setting", ["device=gpu", "replica=3", "tls.mutual=true"])
def test_bad_values_are_refused(setting):
    with pytest.raises(AssertionError, match=setting.split("=")[0]):
        render("--set", setting)


@needs("docker-compose")
def test_the_compose_files():
    files = ["-f", ROOT / "deploy/compose.yaml", "-f", ROOT / "deploy/compose.gpu.yaml"]
    services = json.loads(output_of("docker-compose", *files, "config", "--format", "json"))[
        "services"
    ]
    assert services["normd"]["command"] == ["--device", "cuda:0"]
    for service in services.values():
        assert all((ROOT / volume["source"]).is_file() for volume in service.get("volumes", []))
