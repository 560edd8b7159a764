import torch

from vlarmor.attacks.timing import StageTimer


def test_reassign_seconds_moves_only_time_since_snapshot():
    timer = StageTimer(torch.device("cpu"))
    timer.seconds.update(setup=1, pixels=2)
    snapshot = timer.seconds.copy()
    timer.seconds.update(pixels=4, words=8)
    assert timer.reassign_seconds(snapshot, "setup") == {"pixels": 4, "words": 8}
    assert timer.seconds == {"setup": 13, "pixels": 2}
