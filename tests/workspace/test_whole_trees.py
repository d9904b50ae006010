"""Whole trees, compared after seeded random operations."""

import random

import pytest
from workspace.folders import put, scramble, stamps, whole

from guardrail.workspace.saves import find_save, undo

CASES = [("local", seed) for seed in range(20)] + [("remote", 20), ("remote", 21), ("busybox", 22)]


@pytest.mark.parametrize(("where", "seed"), CASES, indirect=["where"])
def test_any_snapshot_comes_back_exactly_and_any_restore_can_be_undone(where, seed, root, tmp_path, opened):
    rng, outside = random.Random(seed), tmp_path / "outside"
    put(outside, {"a": "not yours"})
    untouched = stamps(outside)
    scramble(root, rng, 25, outside)
    workspace, trees, replaced = opened(where), {}, []
    for _ in range(12 if where == root else 4):
        id = workspace.snapshot()
        assert trees.setdefault(id, whole(root)) == whole(root)
        scramble(root, rng, rng.randrange(1, 15), outside)
        before, target = whole(root), rng.choice(sorted(trees))
        if rng.random() < 0.25:
            with workspace.private_copy(target) as copy:
                assert copy.snapshot() == target
            assert whole(root) == before
        else:
            restored = workspace.restore(target, "test")
            assert (whole(root), restored.not_restored) == (trees[target], [])
            assert workspace.snapshot() == target
            replaced += [(restored.save, before, trees[target])] if restored.save else []
        scramble(root, rng, rng.randrange(8), outside)

    name, before, after = rng.choice(replaced)
    workspace.restore(next(id for id in trees if trees[id] == after), "test")
    workspace.close()
    undo(find_save(name), where)
    assert whole(root) == before
    assert stamps(outside) == untouched


@pytest.mark.parametrize("seed", range(10))
def test_paths_from_two_snapshots_always_make_a_tree_that_can_be_restored(seed, root, opened):
    rng = random.Random(seed)
    scramble(root, rng, 40)
    workspace = opened(root)
    base = workspace.snapshot()
    scramble(root, rng, 30)
    combined = workspace.with_paths_from(workspace.snapshot(), base, lambda path: rng.random() < 0.5)
    assert workspace.restore(combined, "test").not_restored == []
    assert workspace.snapshot() == combined
