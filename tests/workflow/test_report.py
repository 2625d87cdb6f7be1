import json
from html.parser import HTMLParser
from pathlib import Path

from forerun import workflow

MARKUP = "<img src=x onerror=alert(1)> $x^$ & {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def assert_self_contained(self):
        assert not {tag for tag, _ in self.tags} & {"script", "link", "iframe"}
        assert all(keys["src"].startswith("data:image/") for tag, keys in self.tags if tag == "img")


def test_a_runs_page_and_an_overlay_keep_users_text_as_text(job):
    summary = workflow.train(job, MARKUP, ["model.moe.experts=4"])
    summary["sample"]["text"] = "</pre><script>alert(2)</script>"
    Path(MARKUP, "summary.json").write_text(json.dumps(summary))
    page = Page(workflow.report([MARKUP]))
    page.assert_self_contained()
    for expected in (MARKUP, "<script>alert(2)", "Time by phase", "Expert load", "6 x active", "matmul measured"):
        assert expected in page.text

    workflow.train(job, "plain", ["train.lr=0.00123"])
    overlay = Page(workflow.report([MARKUP, "plain"]))
    overlay.assert_self_contained()
    differing = overlay.text.partition("Settings that differ")[2].partition("Loss")[0].split()
    assert {"train.lr", "0.00123", "model.moe.experts"} <= set(differing)
    assert "model.layers" not in differing


def test_a_run_that_is_still_going_has_a_page(job):
    class Looks(workflow.Listener):
        def step(self, record, last_step, mfu):
            if record.step == 5:
                workflow.report(["run"], "midway.html")

    workflow.train(job, "run", listener=Looks())
    assert "at step 5 of 12" in Page("midway.html").text
