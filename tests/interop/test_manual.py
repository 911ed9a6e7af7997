"""Every link in the manual leads somewhere, in the repository and in rustdoc."""

import re
from urllib.parse import unquote

from conftest import ROOT, output

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
RENDERED = ROOT / "target/doc/tower_sliding_window"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def github_anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def html_anchors(page):
    return set(map(unquote, re.findall(r' id="([^"]+)"', page.read_text())))


def broken(page, links, anchors_of):
    for link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or anchor and unquote(anchor) not in anchors_of(target):
            yield f"{page.relative_to(ROOT)}: {link}"


def test_links_in_the_repository():
    links = {page: re.findall(r"\]\((?!https:)(.*?)\)", prose(page)) for page in PAGES}
    assert [link for page in PAGES for link in broken(page, links[page], github_anchors)] == []


def test_links_in_rustdoc():
    output("cargo", "doc", "--locked", "--no-deps", "--all-features", cwd=ROOT)
    assert len(list(RENDERED.glob("guide/**/index.html"))) == len(PAGES)
    packaged = output("cargo", "package", "--list", "--allow-dirty", cwd=ROOT).splitlines()
    for page in RENDERED.rglob("*.html"):
        blocks = re.findall(r'<div class="docblock">(.*?)</details>', page.read_text(), re.S)
        links = re.findall(r'<a href="([^"]+)"', "".join(blocks))
        local = [link for link in links if "://" not in link and "/src/" not in link]
        assert list(broken(page, local, html_anchors)) == []
        for source in re.findall(r"docs\.rs/crate/tower-sliding-window/[^/]+/source/(\S+)", " ".join(links)):
            assert any(path.startswith(source) for path in packaged), f"{page}: {source}"
