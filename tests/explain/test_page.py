"""The page, as written and as Chromium builds it."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import distir

HOSTILE = """</title><script>alert(1)</script><img src=x onerror="alert(1)">{{7*7}}"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]


def page_of(module):
    return distir.explain(distir.partition(module)).html()


def test_the_page_stands_alone_and_its_links_lead_somewhere(mlp):
    page = Page(page_of(mlp(layers=3)))
    assert page.values("src") == [] and "url(" not in page.text
    targets = {*page.values("popovertarget"), *(href.removeprefix("#") for href in page.values("href"))}
    assert len(targets) > 5 and targets <= set(page.values("id"))
    assert len({fill for fill in page.values("fill") if fill.startswith("hsl")}) == 4


def test_a_collective_and_its_op_lead_to_each_other(mlp):
    html = page_of(mlp(layers=3))
    entry = html[html.index('id="c1"') : html.index('id="c2"')]
    (row,) = re.findall(r'<dt>tensor</dt><dd><a href="#(op\d+)"', entry)
    assert '<a href="#c1">' in re.search(f'<tr id="{row}".*?</tr>', html, re.DOTALL)[0]
    assert "2 groups of 2: {0-1} {2-3}" in entry and "the part of group {0-1}" in entry
    assert "shadow_output" not in html[html.index('id="ops"') :]


def test_the_dearest_collectives_come_first(mlp):
    assert re.findall(r"([\d.]+ .B) &middot;", page_of(mlp(layers=3))) == ["1.05 MB", "524 kB"]


def test_a_page_does_not_grow_with_layers_or_much_with_ranks(mlp):
    few, many = (page_of(mlp(layers=count)) for count in (8, 96))
    charts = re.compile(' d="[^"]*"')  # a chart has more steps, up to its number of columns
    assert len(charts.sub("", many)) < 1.05 * len(charts.sub("", few)) and len(many) < 50_000
    assert len(page_of(mlp(shape=(64, 64)))) < 400_000


def test_a_notebook_gets_the_page_in_a_frame(mlp):
    explanation = distir.explain(distir.partition(mlp(name=HOSTILE)))
    ((tag, attrs),) = Page(explanation._repr_html_()).tags
    assert (tag, "sandbox" in attrs) == ("iframe", True)
    assert attrs["srcdoc"].endswith(explanation.html())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_names_stay_text_in_a_browser(mlp, tmp_path):
    (tmp_path / "page.html").write_text(page_of(mlp(3, HOSTILE, ("dp", "<b id=axis>"))), "utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    tags = {tag for tag, _ in page.tags}
    assert {"svg", "rect", "table"} <= tags and tags.isdisjoint({"script", "img"})
    assert "axis" not in page.values("id")
    assert f"pd_op.data {HOSTILE}" in page.text and "all_reduce over <b id=axis>" in page.text
