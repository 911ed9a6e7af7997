"""Three `llm_gateway` processes on a real cluster, under load, through reshards and rolling restarts."""

import http.client
import json
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import urllib3
from conftest import ROOT, free_port, listens, output, wait_until

# Together the rounds outlast a window, so that it slides.
ROUNDS, SECONDS_A_ROUND = 10, 7.5
PROMPT_TOKENS, REPLY_TOKENS, TYPICAL_REPLY_TOKENS, SECONDS_A_WORD = 5, 150, 100, 0.01
# For each API key: its requests and its tokens a minute, and how many callers use it.
ACCOUNTS = {"free-1": (60, 10_000, 3), "free-2": (60, 10_000, 2), "pro-1": (600, 40_000, 6)}
STREAMS = 4
# Other keys in each log's hash slot, which make its migration last for many requests.
BALLAST = 1_500


@dataclass
class Call:
    """An admitted call. Redis decided it at some time between `sent` and `answered`."""

    key: str
    sent: float
    answered: float
    words: int
    estimate: int

    def least_charge(self):
        return min(PROMPT_TOKENS + self.words, self.estimate)


class Cluster:
    def __init__(self, start, folder):
        self.ports = [free_port() for _ in range(3)]
        for port in self.ports:
            options = f"--port {port} --cluster-enabled yes --cluster-port {free_port()} --cluster-config-file {port}"
            start(port, "redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", folder, *options.split())
        self.manage("create", *(f"127.0.0.1:{port}" for port in self.ports))
        wait_until("it is up", lambda: all("state:ok" in self.ask(port, "cluster info") for port in self.ports))

    def manage(self, *words):
        return output("redis-cli", "--cluster", *words, "--cluster-yes")

    def ask(self, port, line):
        return output("redis-cli", "-p", str(port), *line.split()).strip()

    def slots_of(self, port):
        own = next(line for line in self.ask(port, "cluster nodes").splitlines() if "myself" in line)
        ranges = [[int(end) for end in word.split("-")] for word in own.split()[8:]]
        return sorted(slot for ends in ranges for slot in range(ends[0], ends[-1] + 1))

    def logs(self):
        return {log: port for port in self.ports for log in self.ask(port, "keys sliding-window:*").split()}

    def add_ballast(self):
        script = "for n = 1, ARGV[1] do redis.call('SET', '{' .. KEYS[1] .. '}' .. n, '') end"
        for log, port in self.logs().items():
            output("redis-cli", "-p", str(port), "eval", script, "1", log, str(BALLAST))

    def reshard(self, log):
        """Moves this log's hash slot to the next node, with the lower ones of its node. Returns how many logs moved."""
        before = self.logs()
        source = before[log]
        target = self.ports[(self.ports.index(source) + 1) % 3]
        slots = self.slots_of(source)
        count = min(slots.index(int(self.ask(source, f"cluster keyslot {log}"))) + 1, len(slots) - 1)
        ends = ["--cluster-from", self.ask(source, "cluster myid"), "--cluster-to", self.ask(target, "cluster myid")]
        check = ["redis-cli", "--cluster", "check", f"127.0.0.1:{source}"]
        wait_until("the nodes agree", lambda: subprocess.run(check, stdout=subprocess.DEVNULL).returncode == 0)
        self.manage("reshard", f"127.0.0.1:{source}", *ends, "--cluster-slots", str(count))
        return sum(port != before.get(log, port) for log, port in self.logs().items())


class Replica:
    def __init__(self, url):
        self.port, self.url, self.billed = free_port(), url, 0

    def start(self):
        command = [ROOT / "target/debug/examples/llm_gateway", f"127.0.0.1:{self.port}"]
        env = os.environ | {"REDIS_URL": self.url, "RUST_LOG": "warn"}
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        wait_until("the gateway listens", lambda: listens(self.port))
        self.get("/upstream/bill")

    def stop(self):
        self.process.terminate()
        printed = self.process.communicate(timeout=30)[0]
        assert self.process.returncode == 0 and "WARN" not in printed and "ERROR" not in printed, printed
        self.billed += int(printed.splitlines()[-1].removesuffix(" tokens billed"))

    def get(self, path, key=""):
        headers = {"authorization": f"Bearer {key}"}
        return urllib3.request("GET", f"http://127.0.0.1:{self.port}{path}", headers=headers).json()


@pytest.fixture
def cluster(start, tmp_path):
    return Cluster(start, tmp_path)


@pytest.fixture
def replicas(cluster):
    replicas = [Replica(f"redis://127.0.0.1:{port}") for port in cluster.ports]
    for replica in replicas:
        replica.start()
    yield replicas
    for replica in replicas:
        replica.process.kill()


def call(port, key, rng):
    """Streams one reply, and may hang up. The estimate is too high, right, or too low."""
    max_tokens = rng.choice([None, 200] if key.startswith("free") else range(1, 50))
    chat = {"stream": True, "max_tokens": max_tokens, "messages": [{"content": "five words are in here"}]}
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    connection, sent = http.client.HTTPConnection("127.0.0.1", port, timeout=30), time.monotonic()
    try:
        try:
            connection.request("POST", "/v1/chat/completions", json.dumps(chat), headers)
            response = connection.getresponse()
        except ConnectionError:
            return None  # The replica is restarting.
        answered = time.monotonic()
        assert response.status in (200, 429), response.read()
        if response.status == 429:
            return None
        words = min(max_tokens or REPLY_TOKENS, REPLY_TOKENS)
        words = rng.randrange(words) if rng.random() < 0.3 else words
        chunks = (line for line in response if line.startswith(b"data: {"))
        for _ in range(1 + words):
            next(chunks)
        return Call(key, sent, answered, words, PROMPT_TOKENS + (max_tokens or TYPICAL_REPLY_TOKENS))
    finally:
        connection.close()


def fullest_minute(calls, cost):
    """Counts only the calls that are sure to have been decided within one minute."""
    starts = [it.sent for it in calls]
    return max(sum(cost(it) for it in calls if start <= it.sent and it.answered < start + 60) for start in starts)


def most_streams(calls):
    """A stream is sure to be open from its answer until the model can have written the words that were read."""
    spans = [(it.answered, it.sent + it.words * SECONDS_A_WORD) for it in calls]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_every_token_is_accounted_for_and_no_window_passes_its_limit(cluster, replicas):
    calls, is_over = [], threading.Event()

    def keep_calling(seed, key):
        rng = random.Random(seed)
        while not is_over.is_set():
            if admitted := call(rng.choice(replicas).port, key, rng):
                calls.append(admitted)
            else:
                time.sleep(0.03)

    def restart_all():
        for replica in replicas:
            replica.stop()
            replica.start()

    keys = [key for key, (_, _, callers) in ACCOUNTS.items() for _ in range(callers)]
    with ThreadPoolExecutor(len(keys) + 1) as threads:
        callers, moved = [threads.submit(keep_calling, *each) for each in enumerate(keys)], 0
        try:
            wait_until("each key is in use", lambda: {it.key for it in calls} == set(ACCOUNTS))
            cluster.add_ballast()
            logs = sorted(log for log in cluster.logs() if ":streams:" not in log)
            for number in range(ROUNDS):
                end, restarted = time.monotonic() + SECONDS_A_ROUND, threads.submit(restart_all)
                moved += cluster.reshard(logs[number % len(logs)])
                restarted.result()
                time.sleep(max(0, end - time.monotonic()))
        finally:
            is_over.set()
        for caller in callers:
            caller.result()
    restart_all()

    usage = {key: replicas[0].get("/v1/usage", key) for key in ACCOUNTS}
    charged = sum(usage[key]["org-tokens"]["used_today"] for key in ["free-1", "pro-1"])
    billed, seen = sum(it.billed for it in replicas), sum(PROMPT_TOKENS + it.words for it in calls)
    asked = sum(cluster.ask(port, "info errorstats").count("errorstat_ASK:") for port in cluster.ports)
    print(f"{len(calls)} calls in {calls[-1].sent - calls[0].sent:.0f} s, {moved} moves of a log")
    print(f"{seen} tokens seen, {billed} billed, {charged} charged")
    assert seen <= billed == charged
    assert moved >= ROUNDS and asked > 0, "no request met a migration"
    for key, (requests, tokens, _) in ACCOUNTS.items():
        own = [it for it in calls if it.key == key]
        fullest = fullest_minute(own, lambda _: 1), fullest_minute(own, Call.least_charge), most_streams(own)
        print(f"{key}: at most {fullest[0]} requests and {fullest[1]} tokens a minute, and {fullest[2]} streams")
        assert fullest[0] <= requests and fullest[1] <= tokens and fullest[2] <= STREAMS
        assert len(own) >= requests * 0.8, "the load was too light to reach a limit"
        assert usage[key]["streams"]["used"] == 0
