"""Programs that other people wrote understand the layer's answers."""

import json
import time

import grpc
import http_sfv
import pytest
import urllib3
from conftest import ROOT, output, status
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.protocol import ProtocolType
from grpc_health.v1 import health_pb2, health_pb2_grpc
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def get(url):
    return urllib3.request("GET", url, retries=False)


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


@pytest.mark.parametrize("protocol", [ProtocolType.CONNECT, ProtocolType.GRPC_WEB])
@pytest.mark.parametrize("codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
def test_a_connect_client_sees_resource_exhausted(example, protocol, codec):
    client = ConnectClientSync(f"http://{example('interop')}/closed", protocol=protocol, codec=codec())
    request = health_pb2.HealthCheckRequest()

    def method(stream_type):
        types = {"input": type(request), "output": health_pb2.HealthCheckResponse, "stream_type": stream_type}
        return MethodInfo(name="B", service_name="a", idempotency_level=IdempotencyLevel.NO_SIDE_EFFECTS, **types)

    calls = [
        lambda: client.execute_unary(request=request, method=method(StreamType.UNARY)),
        lambda: list(client.execute_server_stream(request=request, method=method(StreamType.SERVER_STREAM))),
    ]
    if protocol == ProtocolType.CONNECT:
        calls.append(lambda: client.execute_unary(request=request, method=method(StreamType.UNARY), use_get=True))
    for call in calls:
        with pytest.raises(ConnectError, match="can never fit") as refusal:
            call()
        assert refusal.value.code == Code.RESOURCE_EXHAUSTED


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
