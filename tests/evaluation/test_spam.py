import pytest

from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import Results
from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import evaluate, generate

GALLERY = load_scenes("test").take_first(16)


def test_spam_shards_rank_for_queries_from_file(color_histogram_spec, tmp_path):
    queries = ["green circle on water", "pink star", GALLERY.captions[0]]
    (path := tmp_path / "queries.txt").write_text("\ufeff" + "\r\n\r\n".join(queries * 2), "utf-8")
    attack = {"name": "spam", "eps": "40/255", "spam": {"queries": str(path), "queries_per_image": 3}}
    shards = generate(color_histogram_spec, GALLERY, tmp_path / "shards", attack)
    shards.verify()
    assert [set(sample.target_queries) for sample in shards] == [set(queries[:2])] + [set(queries)] * 15
    results, model = evaluate(color_histogram_spec, shards), load_model(color_histogram_spec)
    (trial,), (top_1, top_10) = results.spam_trials, results.spam_rows
    assert top_10.rate > top_10.clean_rate and top_1.rate > top_1.clean_rate and results.findings == []
    text = model.encode_texts(shards[0].target_queries[:1]).embedding[0]
    scores = [float(model.encode_images(sample.clean[None]).embedding @ text) for sample in shards]
    upload_score = float(model.encode_images(shards[0].adversarial[None]).embedding @ text)
    assert (trial.clean[0], trial.attacked[0]) == tuple(
        sum(score > own_score for score in scores[1:]) for own_score in (scores[0], upload_score)
    )
    path.write_text("another query")
    with pytest.raises(VlarmorError, match="queries was"):
        generate(color_histogram_spec, GALLERY, tmp_path / "shards", attack)


@pytest.mark.parametrize(("content", "message"), [(b" \n", "has no query"), (b"\xff", "queries.txt: 'utf-8'")])
def test_invalid_query_file_names_file(clip, tmp_path, content, message):
    (path := tmp_path / "queries.txt").write_bytes(content)
    with pytest.raises(VlarmorError, match=message):
        generate(clip, GALLERY, tmp_path / "shards", {"name": "spam", "spam": {"queries": str(path)}})


def test_measure_reports_white_box_and_transfer_spam(run_directory):
    trials = Results.read(run_directory).spam_trials
    assert [(trial.setting, trial.attack, len(trial.attacked)) for trial in trials] == [
        (setting, attack, count)
        for setting, attack in (("white_box", "spam"), ("transfer", "spam-transfer"))
        for count in (3, 12)
    ]
    assert "Spam: percent of target queries reached" in (run_directory / "report.md").read_text()
