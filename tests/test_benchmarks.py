"""The command that writes the manual's figures: its pages, from saved results, and its workers."""

import json
import multiprocessing.connection
import os
import sys
import time

import pytest

pytest.importorskip("torch")
from benchmarks import __main__ as command
from benchmarks import pages
from benchmarks.workers import Batch, Workers

BLOCK = "<!-- measured: {} -->\nstale\n<!-- /measured -->\n"


def test_every_block_has_a_place_in_the_manual():
    assert {pages.page_of(name).name for name in ["speed", *command.BLOCKS]} == {"README.md", "performance.md"}


def test_filling_an_empty_block_leaves_the_next_alone(tmp_path, monkeypatch):
    readme, rest = tmp_path / "README.md", f"<!-- /measured -->\nProse.\n{BLOCK.format('second')}"
    readme.write_text(f"<!-- measured: first -->\n{rest}")
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    pages.publish("first", "new")
    assert readme.read_text() == f"<!-- measured: first -->\nnew\n{rest}"


def test_a_failed_point_is_named_and_costs_only_its_own_figure(tmp_path, monkeypatch):
    readme, page, saved = tmp_path / "README.md", tmp_path / "docs" / "speed.md", tmp_path / "docs" / "measurements"
    saved.mkdir(parents=True)
    readme.write_text(f"# Title\n{BLOCK.format('speed')}")
    page.write_text(f"## Attention, forward\n{BLOCK.format('attention')}")
    results = {
        "16, 1024, 32, 64": {"cuDNN": 8e-4, "FlashAttention-4": 9e-4, "tirlower": 1e-4},
        "4, 4096, 32, 64": {"cuDNN": 9e-4, "FlashAttention-4": 1e-4, "tirlower": 2e-4},
    }
    record = {"setting": "A card.", "results": results, "failures": {"ALiBi": "Its process died or hung."}}
    (saved / "attention.json").write_text(json.dumps(record))
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    monkeypatch.setattr(command, "_SAVED", saved)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--load"])

    with pytest.raises(SystemExit, match="attention: ALiBi: Its process died"):
        command.main()
    assert "stale" not in readme.read_text() + page.read_text()
    assert "    ALiBi: Its process died or hung.\n" in page.read_text()
    row = "(docs/speed.md#attention-forward) | The faster of cuDNN and FlashAttention-4 | 2 | 2.00 | 0.50 |"
    assert row in readme.read_text()


def point_that_leaves_a_process():
    """As a peer does that compiles in a pool of its own."""
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[300]).start()
    return os.getpid


def test_a_worker_ends_although_a_peer_left_processes_in_it():
    batch = Batch({"point": point_that_leaves_a_process})
    with Workers() as workers:
        workers.rehearse([batch])
        [(_, pid)] = workers.measure(batch)
        [worker] = [child for child in multiprocessing.active_children() if child.pid == pid]
    assert multiprocessing.connection.wait([worker.sentinel], timeout=60)
