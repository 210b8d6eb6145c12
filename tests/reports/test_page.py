import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from tvm import tirx

from tests.cases.hazards import abc_reuse_static
from tirlower import reports
from tirlower.ir.nodes import find, substitute

NAME = """C"'><img src=x></script>{{7}}&amp;"""
TITLE = "</title><marquee>\u00e9 & co"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@pytest.fixture(scope="module")
def explanation():
    """A_shared and B_shared are read in a loop, and then NAME is written over them."""
    func = abc_reuse_static.make().mod["main"]
    (staged,) = {var for var in find(func.body, tirx.Var) if var.name == "C_shared"}
    return reports.explain(func.with_body(substitute(func.body, {staged: tirx.Var(NAME, staged.ty)})))


@pytest.fixture(scope="module")
def report(explanation, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    reports.write_report(explanation, path, TITLE)
    return path


@pytest.fixture(scope="module")
def seen(report):
    if BROWSER is None:
        pytest.skip("needs a browser: neither chromium nor google-chrome is on PATH")
    probe = Path(shutil.copy(Path(__file__).with_name("probe.html"), report.parent))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [BROWSER, *flags, f"--user-data-dir={report.parent / 'profile'}", probe.as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    found = re.search(r'<pre id="seen">(.+?)</pre>', result.stdout, re.DOTALL)
    assert found, f"The probe did not finish:\n{result.stderr}"
    return json.loads(html.unescape(found[1]))


def test_page_escapes_names_and_loads_nothing(explanation, report):
    assert explanation.error is None
    page = report.read_text(encoding="utf-8")
    assert not re.search(r"<img|<marquee|<link|url\(|@import|href=\"[^#]", page)
    assert page.count("</script>") == 1
    assert "default-src 'none'" in page


def test_names_stay_text_in_the_browser(seen):
    assert seen["title"] == [TITLE]
    assert set(seen["boxes"]) == {"A_shared", "B_shared", NAME}
    assert (seen["foreignElements"], seen["scripts"], seen["brokenLinks"], seen["overflow"]) == (0, 1, 0, 0)


def test_selecting_a_barrier_shows_its_two_accesses(seen, explanation):
    assert [each["reason"] for each in seen["selections"]] == [[sync.reason] for sync in explanation.compiled.syncs]
    assert [(each["earlier"], each["later"], each["arrows"]) for each in seen["selections"][1:]] == [
        (["read A_shared, B_shared"], [f"write {NAME}"], 2),
        ([f"write {NAME}"], [f"read {NAME}"], 2),
    ]
    assert seen["afterLeftKey"] == seen["selections"][-2]


def test_map_draws_an_overlay_on_the_same_bytes_at_a_later_time(seen, explanation):
    memory, staged = explanation.compiled.shared_memory, seen["boxes"][NAME]
    overlaid = {name for name in ("A_shared", "B_shared") if memory[name].overlaps(memory[NAME])}
    assert len(overlaid) == 1
    for name in ("A_shared", "B_shared"):
        box = seen["boxes"][name]
        assert ((box["top"], box["bottom"]) == (staged["top"], staged["bottom"])) == (name in overlaid)
        assert box["left"] < box["right"] <= staged["left"] + 1 < staged["right"]


def test_passes_are_filtered_and_show_their_diffs(seen, explanation):
    steps = explanation.trace.steps
    assert seen["passesAtFirst"] == [step.name for step in steps if step.changed]
    assert seen["allPasses"] == [step.name for step in steps]
    assert seen["filtered"] == ["ThreadSync"]
    assert sum(line.startswith("T.tvm_storage_sync") for line in seen["added"]) == 3
