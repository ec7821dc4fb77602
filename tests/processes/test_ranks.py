import os

from ulprit.processes import ranks


def test_a_rank_that_was_given_up_merges_again_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    slow, other = (ranks.Ranks(number, tmp_path, patience=0) for number in range(2))
    other.folder.mkdir()
    assert other.wait(lambda: False, others_end_too=False)
    other.release()
    merged = tmp_path / ranks.MERGED
    os.utime(merged, (merged.stat().st_mtime - 1,) * 2)
    slow.folder.mkdir()
    assert slow.wait(lambda: False, others_end_too=False)
