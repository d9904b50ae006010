"""A large tree is scanned only where the kernel announces a write. Here every tree counts as large."""

import mmap
import os
import random

import pytest
from workspace.folders import in_child, put, scramble

from guardrail.workspace import Tracker, local
from guardrail.workspace.undo import find_save, undo


@pytest.fixture
def tracker(root, monkeypatch):
    monkeypatch.setattr(local, "LARGE", 0)
    put(root, {"one/a": "1", "two/b": "1", "two/deep/c": "1"})
    tracker = Tracker(root)
    settle(tracker)
    return tracker


def settle(tracker):
    """Wait until no file is read again merely for being fresh."""
    while tracker.fingerprint() and tracker._view.reread:
        pass
    return tracker.fingerprint()


@pytest.mark.parametrize("seed", range(8))
def test_a_quick_scan_finds_what_a_whole_one_does(seed, root, tracker, monkeypatch):
    monkeypatch.setattr(local, "WHOLE_EVERY", 1000)
    monkeypatch.setattr("guardrail.workspace.disk.settled", lambda changed, now: now - changed > 10**7)
    rng = random.Random(seed)
    for _ in range(80):
        scramble(root, rng, rng.choice([1, 1, 2]))
        assert tracker.fingerprint() == Tracker(root, resume=tracker.state()).fingerprint()


def test_an_edit_costs_a_look_at_its_own_folder_only(root, tracker, monkeypatch):
    monkeypatch.setattr(local, "WHOLE_EVERY", 10**6)
    before, visited, open_folder = tracker.fingerprint(), [], local.open_folder
    monkeypatch.setattr(local, "open_folder", lambda path: visited.append(path) or open_folder(path))
    put(root, {"two/b": "2"})
    assert tracker.fingerprint() != before
    assert visited == [str(root / "two")]


def test_more_writes_than_the_kernel_can_queue_are_all_seen(root, tracker):
    for _ in range(9000):
        os.utime(root / "one/a")
        os.utime(root / "two/b")
    put(root, {"two/deep/c": "2"})
    assert tracker.fingerprint() == Tracker(root, resume=tracker.state()).fingerprint()


def test_a_write_that_is_never_announced_is_found_by_a_later_scan(root, tmp_path, tracker):
    before = tracker.fingerprint()
    (tmp_path / "link").hardlink_to(root / "one/a")
    (tmp_path / "link").write_text("2")
    assert before != [tracker.fingerprint() for _ in range(local.WHOLE_EVERY)][-1]
    before = settle(tracker)
    (tmp_path / "link").write_text("3")
    assert tracker.fingerprint() != before


def test_an_unannounced_write_is_never_overwritten(root, tracker, opened):
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, {"one/a": "2"})
    with open(root / "one/a", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        while workspace.snapshot() and workspace._files.view.reread:
            pass
        mapped[:] = b"3"
        restored = workspace.restore(start, "test")
    if restored.not_restored:
        assert (root / "one/a").read_text() == "3"
    else:
        undo(find_save(restored.save), root.parent / "rescued")
        assert (root.parent / "rescued/one/a").read_text() == "3"


def test_a_forked_child_does_not_use_up_the_notices(root, tracker):
    before = tracker.fingerprint()
    put(root, {"one/a": "2"})
    assert in_child(tracker.fingerprint) == 0
    assert tracker.fingerprint() != before
