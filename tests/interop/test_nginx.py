"""Behind nginx: client addresses, refused uploads, its cache, and the paths that it passes on."""

import http.client
from collections import Counter

import pytest
from conftest import free_port, output, status


@pytest.fixture
def nginx(example, start, tmp_path):
    """Runs nginx in front of the service, with more lines for its location. Returns its `host:port`."""

    def nginx(lines=""):
        port = free_port()
        temp_paths = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (tmp_path / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off;
                {" ".join(f"{name}_temp_path temp;" for name in temp_paths)}
                proxy_cache_path cache keys_zone=pages:1m;
                upstream service {{ server {example("interop")}; keepalive 4; }}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{
                        client_max_body_size 0;
                        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                        proxy_pass http://service;
                        {lines}
                    }}
                }}
            }}""")
        start(port, "nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf")
        return f"127.0.0.1:{port}"

    return nginx


def test_clients_are_separate_and_cannot_forge(nginx):
    url = f"http://{nginx()}/"

    def ask(client, *options):
        return status(url, "--interface", client, *options)

    assert [ask("127.0.0.2") for _ in range(4)] == [200, 200, 200, 429]
    for forged in ("203.0.113.7", "127.0.0.3", "127.0.0.3, 127.0.0.1", '"junk,'):
        assert ask("127.0.0.2", "-H", f"X-Forwarded-For: {forged}") == 429
    assert [ask("127.0.0.3") for _ in range(4)] == [200, 200, 200, 429]


def upload(address, size):
    """The status for a client that writes all of its request before it reads."""
    connection = http.client.HTTPConnection(address, timeout=10)
    try:
        connection.request("POST", "/closed/upload", body=bytes(size))
        return connection.getresponse().status
    finally:
        connection.close()


KEEP_ALIVE = 'proxy_http_version 1.1; proxy_set_header Connection "";'


@pytest.mark.parametrize("lines", ["", KEEP_ALIVE, KEEP_ALIVE + "proxy_request_buffering off;"])
def test_a_refused_upload_is_always_a_429(nginx, lines):
    address = nginx(lines)
    for size, times in [(20_000, 200), (100_000, 200), (1_000_000, 200), (10_000_000, 10)]:
        assert Counter(upload(address, size) for _ in range(times)) == {429: times}, size


def test_a_refused_upload_is_a_429_without_nginx_too(example, tmp_path):
    address = example("interop")
    assert {upload(address, size) for size in [20_000, 100_000, 1_000_000, 10_000_000] * 10} == {429}

    (tmp_path / "upload").write_bytes(bytes(10_000_000))
    # No length is declared. curl 7.88 ends its upload when it sees the status, and an upload that ends short
    # of its length is malformed: the server resets it, which now and then overtakes the refusal's body.
    over_http2 = ["--http2-prior-knowledge", "-H", "Content-Length:", "--data-binary", f"@{tmp_path / 'upload'}"]
    assert {status(f"http://{address}/closed/upload", *over_http2) for _ in range(20)} == {429}

    (tmp_path / "upload").write_bytes(bytes(50_000_000))
    curl = ["curl", "-s", "-o", "/dev/null", "-D", "-", "-T", tmp_path / "upload", f"http://{address}/closed/upload"]
    assert output(*curl, "-H", "Expect: 100-continue").startswith("HTTP/1.1 429")
    assert output(*curl, "-H", "Expect:").startswith("HTTP/1.1 429")


def test_the_cache_keeps_no_refusal(nginx):
    # Only what would be a mistake to keep is kept, so that the first client uses up its limit.
    url = f"http://{nginx('proxy_cache pages; proxy_cache_valid 200 0s; proxy_cache_valid any 1m;')}/"
    assert [status(url, "--interface", "127.0.0.2") for _ in range(4)] == [200, 200, 200, 429]
    assert status(url, "--interface", "127.0.0.3") == 200


def test_the_cache_serves_nobody_the_count_of_another(nginx):
    url = f"http://{nginx('proxy_cache pages; add_header X-Cache $upstream_cache_status;')}/public"
    first, second = (output("curl", "-si", "--interface", client, url) for client in ("127.0.0.2", "127.0.0.3"))
    assert "X-Cache: MISS" in first and "X-Cache: HIT" in second
    assert "ratelimit" not in second.lower()


@pytest.mark.parametrize("path", ["/%65xamples/axum.rs", "//examples/axum.rs", "/./examples/axum.rs", "/examples%2Faxum.rs"])
def test_each_spelling_of_a_file_is_served_and_counted(nginx, path):
    address = nginx()
    paths = [path, "/examples/axum.rs", path]
    assert [status(f"http://{address}{path}", "--path-as-is") for path in paths] == [200, 200, 429]
