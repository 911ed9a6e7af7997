"""One name lists a replica and its primary, as a headless service does. nss_wrapper gives the name."""

from collections import Counter

import pytest
from conftest import ask, free_port, output, wait_until

HOSTS = ["127.0.0.2", "127.0.0.1"]
SHARED = "Admitted by Redis.\n"


# Without `HELLO`, a replica shows only when it turns the script away.
@pytest.mark.parametrize("options", [[], ["--rename-command", "HELLO", ""]])
def test_the_primary_is_found_also_after_they_swap(start, example, tmp_path, options):
    port = free_port()

    def tell(host, line):
        return output("redis-cli", "-h", host, "-p", str(port), *line.split())

    for host in HOSTS:
        common = ["--port", str(port), "--save", "", "--dir", tmp_path, "--repl-diskless-sync-delay", "0"]
        start((host, port), "redis-server", "--bind", host, "--dbfilename", host, *common, *options)
    (tmp_path / "hosts").write_text("".join(f"{host} redis.test\n" for host in HOSTS))
    settings = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(tmp_path / "hosts")}
    settings |= {"REDIS_URL": f"redis://redis.test:{port}", "QUOTA": "10/hour"}

    urls = []
    for client, (replica, primary) in [("127.0.0.3", HOSTS), ("127.0.0.4", HOSTS[::-1])]:
        tell(primary, "replicaof no one")
        tell(replica, f"replicaof {primary} {port}")
        wait_until("it replicates", lambda host=replica: "link_status:up" in tell(host, "info replication"))
        urls = urls or [f"http://{example('redis', **settings)}/" for _ in range(3)]
        assert Counter(ask(url, client) for url in urls * 20) == {SHARED: 10, 429: 50}
