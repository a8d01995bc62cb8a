"""Checks of the Docker files that need no Docker engine."""

from pathlib import Path

import yaml
from commands import run_command

ROOT = Path(__file__).parents[1]


def test_compose_services_have_healthchecks_volumes_and_loopback_ports():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    assert services.pop("owner")["volumes"] == services["milvus"]["volumes"]
    assert services["milvus"]["configs"][0]["target"] == services["milvus"]["environment"]["ETCD_CONFIG_PATH"]
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert service["volumes"]
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert (
        "There is no collection"
        in run_command(*services["phh"]["command"], status=1, MILVUS_PHH_API_TOKEN="x" * 16).stderr
    )


def test_dockerfile_copies_existing_paths_and_sets_non_root_user():
    instructions = [line.split() for line in (ROOT / "docker/Dockerfile").read_text().splitlines() if line]
    copied_paths = [
        path for tokens in instructions if tokens[0] == "COPY" and "--from" not in tokens[1] for path in tokens[1:-1]
    ]
    assert copied_paths
    assert all((ROOT / path).exists() for path in copied_paths)
    assert [tokens[1] for tokens in instructions if tokens[0] == "USER"] == ["10001"]
