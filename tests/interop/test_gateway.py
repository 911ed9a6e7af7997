"""OpenAI's client, over two processes of the `llm_gateway` example on one Redis."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest
import urllib3
from conftest import ROOT, free_port, output, wait_until

PROMPT = [{"role": "user", "content": "five words are in here"}]
PROMPT_TOKENS, REPLY_TOKENS = 5, 150


class Gateway:
    def __init__(self, hosts):
        self.hosts = hosts

    def client(self, replica, key, retries=0):
        url = f"http://{self.hosts[replica % 2]}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=retries, timeout=30).chat.completions

    def stream(self, replica, key, **options):
        return self.client(replica, key).create(model="mock", messages=PROMPT, stream=True, **options)

    def used(self, key):
        usage = urllib3.request("GET", f"http://{self.hosts[0]}/v1/usage", headers={"authorization": f"Bearer {key}"})
        return {name: limit["used"] for name, limit in usage.json().items()}

    def billed(self):
        return sum(urllib3.request("GET", f"http://{host}/upstream/bill").json() for host in self.hosts)


@pytest.fixture
def gateway(example, start_redis):
    port = free_port()
    start_redis(port)
    return Gateway([example("llm_gateway", REDIS_URL=f"redis://127.0.0.1:{port}") for _ in range(2)])


def test_every_token_is_accounted_for_through_hang_ups(gateway):
    keys = ["free-1", "free-2"]

    def call(number):
        """The tokens that the client saw. Estimates are too high or too low, and half of the calls hang up."""
        options = {"max_tokens": 1000} if number % 3 else {}
        with gateway.stream(number // 2, keys[number % 2], **options) as stream:
            if number % 8 >= 4:
                return PROMPT_TOKENS + len(list(islice(stream, 1 + number))) - 1
            return list(stream)[-1].usage.total_tokens

    with ThreadPoolExecutor(4) as callers:
        seen = sum(callers.map(call, range(24)))
    whole = gateway.client(0, keys[0]).create(model="mock", messages=PROMPT, max_tokens=7)
    seen += whole.usage.total_tokens

    wait_until("the streams are free", lambda: all(gateway.used(key)["streams"] == 0 for key in keys))
    used, billed = [gateway.used(key) for key in keys], gateway.billed()
    assert sum(each["tokens"] for each in used) == used[0]["org-tokens"] == billed
    assert seen <= billed < 18 * (PROMPT_TOKENS + REPLY_TOKENS), "the hang-ups stopped the model"
    assert [each["requests"] for each in used] == [13, 12]


def test_four_streams_over_both_replicas_and_a_retry_that_gets_in(gateway):
    streams = [gateway.stream(replica, "free-1") for replica in range(4)]
    with pytest.raises(openai.RateLimitError) as refused:
        gateway.stream(0, "free-1")
    assert refused.value.response.headers["retry-after-ms"] == "1000"
    assert refused.value.response.json()["violated-policies"] == ["streams"]
    assert gateway.used("free-1")["requests"] == 4

    retried = gateway.client(1, "free-1", retries=5).with_raw_response.create(model="mock", messages=PROMPT, max_tokens=1)
    assert retried.status_code == 200 and retried.retries_taken >= 1
    for stream in streams:
        stream.close()


def test_headers_follow_the_plan_and_what_can_never_fit_is_not_retried(gateway):
    paid = gateway.client(0, "pro-1").with_raw_response.create(model="mock", messages=PROMPT, max_tokens=20_000)
    assert paid.headers["x-ratelimit-limit-requests"] == "600"
    assert paid.headers["x-ratelimit-remaining-tokens"] == "19995"
    assert re.fullmatch(r"1m0s|59\.\d+s", paid.headers["x-ratelimit-reset-tokens"])

    with pytest.raises(openai.RateLimitError) as refused:
        gateway.client(1, "free-1", retries=5).create(model="mock", messages=PROMPT, max_tokens=20_000)
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    assert gateway.used("free-1") == {"requests": 0, "tokens": 0, "org-tokens": 0, "streams": 0}


def test_the_node_client_reads_the_refusal_and_does_not_retry_it(gateway):
    script = f"""
        import OpenAI from "openai";
        let calls = 0;
        const counting = (...request) => (calls++, fetch(...request));
        const client = new OpenAI({{ baseURL: "http://{gateway.hosts[0]}/v1", apiKey: "free-1", fetch: counting }});
        const chat = {{ model: "mock", messages: [], max_tokens: 20000 }};
        const {{ message, type, code }} = await client.chat.completions.create(chat).catch(error => error);
        console.log(JSON.stringify([message, type, code, calls]));"""
    seen = json.loads(output("node", "--input-type=module", "-e", script, cwd=ROOT / "target/interop"))
    message = "429 The request costs more than the quota allows, so it can never fit."
    assert seen == [message, "rate_limit_error", "rate_limit_exceeded", 1]
