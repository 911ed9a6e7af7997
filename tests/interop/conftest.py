"""Starts servers on free loopback ports, and stops them after each test."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
import urllib3

ROOT = Path(__file__).resolve().parents[2]

# Every request here goes to loopback, so a proxy from the environment must stay out of it.
os.environ["no_proxy"] = "127.0.0.1," + os.environ.get("no_proxy", "")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(what, holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def ask(url, client):
    """The body of an admission from this loopback address, or else the status."""
    with urllib3.PoolManager(source_address=(client, 0)) as pool:
        response = pool.request("GET", url, retries=False, timeout=10)
    return response.data.decode() if response.status == 200 else response.status


def listens(port):
    """`port` is on 127.0.0.1, or else is a pair of another loopback address and the port."""
    with socket.socket() as probe:
        return probe.connect_ex(port if isinstance(port, tuple) else ("127.0.0.1", port)) == 0


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def status(url, *options):
    """The status that curl sees."""
    return int(output("curl", "-s", "-w", "\n%{http_code}", *options, url).splitlines()[-1])


@pytest.fixture
def start():
    processes = []

    def start(port, *command, **env):
        assert not listens(port), f"something else listens on port {port}"
        process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)
        processes.append(process)
        wait_until(f"{command[0]} listens", lambda: listens(port))
        return process

    yield start
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture
def start_redis(start, tmp_path):
    def start_redis(port):
        return start(port, "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path)

    return start_redis


@pytest.fixture
def example(start):
    """Runs an example, and returns its `host:port`."""

    def example(name, **env):
        port = free_port()
        start(port, ROOT / "target/debug/examples" / name, f"127.0.0.1:{port}", **env)
        return f"127.0.0.1:{port}"

    return example
