"""The manifests' containers, under Docker with the same commands, users, limits and mounts."""

import contextlib

import pytest
from deployment import load
from engine import DAEMON_IMAGE, Container, docker

pytestmark = pytest.mark.timeout(180, func_only=True)


def start(pod, container, node):
    """Does what the kubelet would. `node` is the folder that stands for the node's root."""
    security = pod["securityContext"] | container["securityContext"]
    options = [f"--user={security['runAsUser']}:{security['runAsGroup']}", "--no-healthcheck"]
    options += [f"--group-add={group}" for group in security.get("supplementalGroups", [])]
    for action, names in security["capabilities"].items():
        options += [f"--cap-{action}={name}" for name in names]
    options += ["--read-only"] * security["readOnlyRootFilesystem"]
    options += ["--security-opt=no-new-privileges"] * (not security["allowPrivilegeEscalation"])
    options += [f"--env={each['name']}={each['value']}" for each in container.get("env", [])]
    if "resources" in container:
        options += [f"--memory={container['resources']['limits']['memory']}B"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        source = node / volumes[mount["name"]]["hostPath"]["path"].lstrip("/")
        source.mkdir(0o755, parents=True, exist_ok=True)
        options += [f"--volume={source}:{mount['mountPath']}{':ro' * mount.get('readOnly', False)}"]
    command = container.get("command", [])
    options += [f"--entrypoint={program}" for program in command[:1]]
    return Container(options, DAEMON_IMAGE, *command[1:], *container.get("args", []))


def test_the_sample_pod_shares_with_the_daemon_set(compose, tmp_path):
    pod = load("kubernetes/daemonset.yaml")["spec"]["template"]["spec"]
    sample = load("kubernetes/client.yaml")["spec"]
    (container,) = pod["containers"]
    for _ in range(2):  # The second pod finds what a killed one left.
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(start(sample, sample["containers"][0], tmp_path))
            for init in pod["initContainers"]:
                stack.enter_context(start(pod, init, tmp_path)).result()
            daemon = stack.enter_context(start(pod, container, tmp_path))
            assert "serving unix:///" in daemon.hear()
            for probe in ("readinessProbe", "livenessProbe"):
                docker("exec", daemon.name, *container[probe]["exec"]["command"])
            assert client.result() == "6220800 bytes shared, 0 copied"
