from vlarmor.runtime.progress import track_progress


def test_track_progress_logs_remaining_time_without_terminal(monkeypatch, capsys):
    current_time = 0
    monkeypatch.setattr("vlarmor.runtime.progress.time.monotonic", lambda: current_time)
    with track_progress("Attacking", 4) as advance:
        current_time = 30
        advance(1)
    assert "Attacking: 1/4, 0:01:30 left" in capsys.readouterr().err
