"""What an operator does: edit the rules file, and load the manual's queries into Prometheus."""

import re
import subprocess

from conftest import ROOT, free_port, output, status, wait_until


def test_the_rules_example_follows_its_file_and_says_what_it_did(tmp_path):
    file, log, address = tmp_path / "limits.toml", tmp_path / "log", f"127.0.0.1:{free_port()}"
    text = (ROOT / "examples/limits.toml").read_text()
    file.write_text(text)

    def says(words, times=1):
        wait_until(f"the example says {words!r}", lambda: log.read_text().count(words) >= times)

    with log.open("w") as lines:
        process = subprocess.Popen([ROOT / "target/debug/examples/rules", address, file], stdout=lines)
    try:
        says("Loaded 4 limits: address, login, api, projects")
        says("curl")
        url = f"http://{address}/"
        assert [status(url + "login", "-d", word) for word in ["right"] * 2 + ["wrong"] * 6] == [200] * 2 + [401] * 5 + [429]

        # As an editor on Windows saves it: elsewhere first, with a byte order mark and CRLF.
        (tmp_path / "new").write_text(text.replace("100/min", "8/min"), encoding="utf-8-sig", newline="\r\n")
        (tmp_path / "new").replace(file)
        says("Loaded", times=2)
        assert [status(url) for _ in range(2)] == [200, 429]

        file.write_text(text.replace("refund", "refunds"))
        says('limit "login": unknown field "refunds"; did you mean `refund`?')
        file.write_text("")
        says("the rules have no `limit`")
        assert status(url) == 429

        file.write_text(text)
        says("Loaded", times=3)
        assert [status(url), status(url + "login", "-d", "right")] == [200, 429]
    finally:
        process.terminate()
        process.wait()


def test_prometheus_accepts_the_manuals_rules_and_they_name_real_metrics(tmp_path):
    manual = (ROOT / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"^\| `(sliding_window_\w+)`", manual, re.M))
    blocks = re.findall(r"```yaml\n(.*?)```", manual, re.S)
    assert len(blocks) == 2
    for block in blocks:
        (tmp_path / "rules.yaml").write_text(block)
        assert "SUCCESS" in output("promtool", "check", "rules", tmp_path / "rules.yaml")
        used = re.findall(r"(?<!:)sliding_window_\w+", block)
        assert {re.sub("_(sum|count)$", "", name) for name in used} <= listed
