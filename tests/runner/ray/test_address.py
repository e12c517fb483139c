import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from convcheck.core.errors import UsageError
from convcheck.runner.ray import connect
from convcheck.runner.ray.executor import find_cluster, is_loopback


@pytest.fixture(autouse=True)
def raylets(monkeypatch):
    """The clusters that this machine seems to have joined. Real ones, which may be anyone's, are hidden."""
    addresses = []

    def processes(_):
        return [SimpleNamespace(info={"cmdline": ["/ray/raylet", f"--gcs-address={x}"]}) for x in addresses]

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(psutil, "process_iter", processes)
    return addresses


@pytest.fixture
def head():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_the_cluster_of_this_machine_is_found(raylets, head):
    raylets += [head, head]
    assert find_cluster(None) == find_cluster("auto") == head


def test_no_cluster_is_started_unasked():
    with pytest.raises(UsageError, match=r"No Ray cluster is running.*ray start --head"):
        find_cluster(None)


def test_among_several_clusters_the_user_chooses(raylets, head, monkeypatch):
    raylets += [head, head.replace("127.0.0.1", "localhost")]
    with pytest.raises(UsageError, match="Several Ray clusters"):
        find_cluster(None)
    monkeypatch.setenv("RAY_ADDRESS", head)
    assert find_cluster(None) == head
    assert find_cluster(raylets[1]) == raylets[1]


def test_a_closed_port_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="No Ray cluster answers"):
            find_cluster(f"127.0.0.1:{unused.getsockname()[1]}")


def test_a_machine_outside_the_cluster_is_told_how_to_join(head):
    with pytest.raises(UsageError, match=f"ray start --address {head} --num-cpus 0"):
        find_cluster(head)


@pytest.mark.parametrize("address", ["local", "ray://localhost:10001", "localhost:port", "localhost:99999", "a..b:1"])
def test_other_kinds_of_address_are_refused(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        find_cluster(address)


def test_loopback_is_recognised():
    assert all(map(is_loopback, ["127.0.0.1:1", "localhost:1", "[::1]:1"]))
    assert not any(map(is_loopback, ["10.0.0.1:1", "head:1"]))


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match="`ray` extra"):
        connect(None, "auto", None)


def test_importing_loads_neither_ray_nor_torch():
    code = "import sys, convcheck.runner.ray; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
