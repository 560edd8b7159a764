from vlarmor.models.card import add_measurement, format_results, write_model_card
from vlarmor.runtime.files import write_json

HARDENED_RECORD = {"threat_model": {"eps": 2 / 255, "words": 1, "canvas": [384, 384]}}
ROW = {"model": "m", "stage": "after", "setting": "replay", "attack": "sga", "source": "s", "direction": "tr", "k": 1}
ROW |= {"images": 500, "clean_recall": 91.26, "robust_recall": 40, "asr": 56.1, "asr_low": 51.0, "asr_high": 60.5}


def render_card(directory, record, rows=None):
    write_json(directory / "vlarmor.json", record | {"format_version": 1})
    write_model_card(directory, record)
    if rows:
        add_measurement(directory, "key", format_results(rows))
    return (directory / "README.md").read_text()


def test_model_card_without_results_claims_no_robustness(tmp_path):
    text = render_card(tmp_path, {})
    assert "Nothing has been measured" in text
    assert "clean data only" in text


def test_model_card_reports_threat_model_and_recall_at_1(tmp_path):
    text = render_card(tmp_path, HARDENED_RECORD, [ROW, ROW | {"direction": "ir", "asr": None}])
    assert "at most 2/255 on a canvas 384 high and 384 wide, and replaces at most 1 word of" in text
    assert "| image to text | 500 | 91.3 | 40.0 | 56.1 (51.0 to 60.5) |" in text
    assert "| text to image | 500 | 91.3 | 40.0 | undefined |" in text
    assert "may overstate" in text
    assert "may overstate" not in render_card(tmp_path, HARDENED_RECORD, [ROW | {"setting": "white_box"}])


def test_model_card_escapes_user_text(tmp_path):
    name = "<b>a|b</b>\n# [x](y)"
    text = render_card(tmp_path, {"base_model": name, "training": {"data": name}}, [ROW | {"source": name}])
    assert text.count(r"&lt;b&gt;a\|b&lt;/b&gt; \# \[x\](y)") == 3
