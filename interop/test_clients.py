"""Programs that other people wrote understand the layer's answers."""

import json
import time

import grpc
import http_sfv
import pytest
import urllib3
from conftest import ROOT, free_port, output, status
from grpc_health.v1 import health_pb2, health_pb2_grpc
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def get(url):
    return urllib3.request("GET", url, retries=False)


def test_behind_nginx_clients_are_separate_and_cannot_forge(example, start, tmp_path):
    port = free_port()
    temp_paths = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off;
            {" ".join(f"{name}_temp_path temp;" for name in temp_paths)}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                    proxy_pass http://{example("interop")};
                }}
            }}
        }}""")
    start(port, "nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf")

    def ask(client, *options):
        return status(f"http://127.0.0.1:{port}/", "--interface", client, *options)

    assert [ask("127.0.0.2") for _ in range(4)] == [200, 200, 200, 429]
    for forged in ("203.0.113.7", "127.0.0.3", "127.0.0.3, 127.0.0.1", '"junk,'):
        assert ask("127.0.0.2", "-H", f"X-Forwarded-For: {forged}") == 429
    assert [ask("127.0.0.3") for _ in range(4)] == [200, 200, 200, 429]


@pytest.mark.parametrize("name", ["axum", "hyper"])
def test_the_sixth_request_is_refused_and_curl_gets_in_on_its_first_retry(example, name):
    url = f"http://{example(name)}/"
    assert [status(url) for _ in range(6)] == [200] * 5 + [429]
    assert status(url, "--retry", "1") == 200


def test_urllib3_gets_in_on_its_first_retry(example):
    url = f"http://{example('interop')}/brief"
    assert get(url).status == 200
    response = urllib3.request("GET", url, retries=urllib3.Retry(total=1))
    assert (response.status, [past.status for past in response.retries.history]) == (200, [429])


def test_ratelimit_header_parser_reads_the_default_headers(example):
    script = f"""
        import {{ getRateLimit }} from "ratelimit-header-parser";
        const limit = getRateLimit(await fetch("http://{example("interop")}/"));
        console.log(JSON.stringify({{ ...limit, reset: limit.reset / 1000 }}));"""
    read = json.loads(output("node", "--input-type=module", "-e", script, cwd=ROOT / "target/interop"))
    assert (read["limit"], read["remaining"]) == (3, 2)
    assert 50 < read["reset"] - time.time() <= 61


@pytest.mark.parametrize("style, left, reset", [("Draft11", "r", "t"), ("Draft12", "a", "w")])
def test_a_structured_fields_parser_accepts_the_ietf_styles(example, style, left, reset):
    headers = get(f"http://{example('interop')}/{style}").headers

    def parsed(name):
        field = http_sfv.List()
        field.parse(headers[name].encode())
        return [(item.value, dict(item.params)) for item in field]

    short, long = 'a "b" \\ c-500ms', 'a "b" \\ c-1h'
    policies = [(short, {"q": 5}), (long, {"q": 1, "w": 3600}), ("outer", {"q": 9, "w": 60})]
    assert parsed("ratelimit-policy") == policies
    assert parsed("ratelimit") == [(long, {left: 0, reset: 3600}), ("outer", {left: 8, reset: 60})]


def test_grpcio_sees_resource_exhausted(example):
    with grpc.insecure_channel(example("tonic")) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for _ in range(5):
            check(health_pb2.HealthCheckRequest())
        with pytest.raises(grpc.RpcError) as refusal:
            check(health_pb2.HealthCheckRequest())
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 0 < int(dict(refusal.value.trailing_metadata())["grpc-retry-pushback-ms"]) <= 10_000


def test_http2_passes_through(example):
    url = f"http://{example('interop')}/"
    assert [status(url, "--http2-prior-knowledge") for _ in range(4)] == [200, 200, 200, 429]


def test_a_websocket_upgrade_passes_through_and_is_limited(example):
    url = f"ws://{example('interop')}/socket"
    with connect(url, proxy=None) as socket:
        for message in ("one", "two"):
            socket.send(message)
            assert socket.recv() == message
    with pytest.raises(InvalidStatus, match="429"):
        connect(url, proxy=None)
