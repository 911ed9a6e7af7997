"""Three processes of the `redis` example, on one server."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from conftest import ask, free_port, output, wait_until

LIMIT = 100
SHARED, LOCAL = "Admitted by Redis.\n", "Admitted by this replica alone.\n"


def test_replicas_share_the_limit_and_keep_answering_through_a_restart(example, start_redis):
    port = free_port()

    def load(client):
        return callers.map(ask, urls * 200, [client] * 600)

    redis = start_redis(port)
    settings = {"REDIS_URL": f"redis://127.0.0.1:{port}", "QUOTA": f"{LIMIT}/hour"}
    urls = [f"http://{example('redis', **settings)}/" for _ in range(3)]
    with ThreadPoolExecutor(24) as callers:
        assert Counter(load("127.0.0.2")) == {SHARED: LIMIT, 429: 500}

        while_stopping = load("127.0.0.3")
        redis.kill()
        assert set(while_stopping) <= {SHARED, LOCAL, 429}
        assert Counter(load("127.0.0.2")) == {429: 600}
        assert Counter(load("127.0.0.4")) == {LOCAL: 3 * LIMIT, 429: 300}

        while_starting = load("127.0.0.5")
        start_redis(port)
        assert set(while_starting) <= {SHARED, LOCAL, 429}
        newcomers = (f"127.0.{1 + n // 250}.{1 + n % 250}" for n in range(60_000))
        wait_until("all share again", lambda: all(ask(url, next(newcomers)) == SHARED for url in urls))
        assert Counter(load("127.0.0.6")) == {SHARED: LIMIT, 429: 500}
    assert "127.0.0" not in output("redis-cli", "-p", str(port), "keys", "*")
