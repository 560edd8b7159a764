"""A command replaces only its own job's files, and writes no local path or control character into shared ones."""

import json
import shutil
import sys

import pytest
import tiny_models

from support import write_annotations
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import Results, print_table, write_report
from vlarmor.models import export_model, load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.runtime.redaction import redact_spec_paths
from vlarmor.workflow import generate, harden, load_recipe, measure, run
from vlarmor.workflow.cli import main
from vlarmor.workflow.recipe import HardenRecipe


@pytest.fixture(scope="module")
def template_run(get_model_spec, masked_lm, judge, tmp_path_factory):
    """A finished run in which the output, the models, the language models and the image names are absolute paths."""
    directory = tmp_path_factory.mktemp("private")
    for split, image_count in (("train", 4), ("test", 2)):
        write_annotations(directory / split, pairs := load_scenes(split).take_first(image_count))
        rows = [f"{directory / split / name}\t{pairs.get_captions(i)[0]}" for i, name in enumerate(pairs.names)]
        rows += [f"{directory / split / name}\t{caption}" for name, caption in (("a.png", ""), ("absent.png", "a dog"))]
        (directory / f"{split}.tsv").write_text("\n".join(["filepath\ttitle", *rows]))
    recipe = HardenRecipe(
        output=str(directory / "run"),
        model=get_model_spec("clip"),
        data={split: {"path": str(directory / f"{split}.tsv"), "skip_broken": True} for split in ("train", "test")},
        attack={"name": "sam-aet-fast", "steps": 1, "masked_lm": masked_lm, "meaning": {"judge": judge}},
        train={"epochs": 1, "judge": judge},
        evaluate={"suite": [], "surrogates": [get_model_spec("custom")], "transfer": ["noise"]},
    )
    run(recipe)
    return directory / "run"


@pytest.fixture
def recipe(template_run, tmp_path):
    """The recipe of a private copy of `template_run`."""
    return load_recipe(template_run / "recipe.yaml", [f"output={shutil.copytree(template_run, tmp_path / 'run')}"])


def list_files_containing(directory, text):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_only_resolved_recipe_contains_local_paths(template_run, tmp_path_factory):
    assert list_files_containing(template_run, str(tmp_path_factory.getbasetemp())) == ["recipe.yaml"]
    assert not list_files_containing(template_run / "shards", tiny_models.__file__)
    assert Results.read(template_run).command == "vlarmor run RUN/recipe.yaml"
    skipped = json.loads((template_run / "shards" / "train-0" / "manifest.json").read_text())["skipped"]
    assert [entry["place"] for entry in skipped] == ["train.tsv:6", "absent.png"]


@pytest.mark.parametrize("family", [*tiny_models.FAMILIES, "towers"])
def test_export_model_writes_no_local_path(get_model_spec, family, tmp_path):
    export_model(load_model(get_model_spec(family)), tmp_path / "out")
    assert list_files_containing(tmp_path / "out", str(tmp_path.parent)) == []


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("/home/a@b/my model/", "my model"),
        ("hf:~/models/clip", "hf:clip"),
        ("hf:../../home/a/clip", "hf:clip"),
        ("open_clip:RN50//data/3.pt", "open_clip:RN50/3.pt"),
        ("open_clip:RN50/openai@/data/3.pt", "open_clip:RN50/openai@3.pt"),
        ("python:/a/b.py:build@/c/d", "python:b.py:build@d"),
        ("ensemble:/a/b+hf:google/siglip", "ensemble:b+hf:google/siglip"),
        ("albef:C:\\Users\\a\\albef.pth", "albef:albef.pth"),
        *((spec, spec) for spec in ("runs/a/model", "s3://bucket/a", "albef:https://a.org/b.pth", "open_clip:RN50/a")),
    ],
)
def test_redact_spec_paths_removes_local_directories(spec, expected):
    assert redact_spec_paths(spec) == expected


def test_harden_does_not_resolve_missing_local_language_model_by_name(template_run, clip, tmp_path, monkeypatch):
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path / "cache"))
    with pytest.raises(VlarmorError, match=r"local path, which is not found(.|\n)*train\.masked_lm"):
        harden(clip, template_run / "shards" / "train-0", tmp_path / "model", {"refresh_captions": 0.05})


def test_repeat_command_is_relative_and_has_training_rank_count(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = json.loads((path := recipe.output_directory / "model" / "vlarmor.json").read_text())
    path.write_text(json.dumps(record | {"training": record["training"] | {"ranks": 2}}))
    assert run(recipe).command == "accelerate launch --multi_gpu --num_processes 2 run/recipe.yaml"


def test_run_rejects_directory_of_other_job_type(recipe):
    expected = {name: (recipe.output_directory / name).read_bytes() for name in ("results.json", "recipe.yaml")}
    with pytest.raises(VlarmorError, match="was 'training' and is now 'a measurement without training'"):
        run(recipe.model_copy(update={"train": None}))
    with pytest.raises(VlarmorError, match="another configuration"):
        measure(recipe.output_directory / "model", recipe.data.test, recipe.output_directory, "noise")
    assert expected == {name: (recipe.output_directory / name).read_bytes() for name in expected}


def test_measure_rejects_directory_of_other_model(template_run, get_model_spec, tmp_path):
    arguments = {"path": "scenes", "split": "val", "limit": 2}, tmp_path, "noise", None, ["evaluate.suite=[]"]
    measure(get_model_spec("clip"), *arguments)
    with pytest.raises(VlarmorError, match="model was"):
        measure(template_run / "model", *arguments)


def test_rerun_preserves_edited_card_report_and_recipe(recipe):
    run(recipe)
    paths = [recipe.output_directory / name for name in ("model/README.md", "report.md", "recipe.yaml")]
    for path in paths:
        path.write_text(path.read_text() + "# My note\n")
    for _ in range(2):
        run(recipe)
    assert all(path.read_text().endswith("# My note\n") for path in paths)
    assert sorted(path.name for path in recipe.output_directory.rglob("*.vlarmor-*")) == [
        "README.vlarmor-1.md",
        "report.vlarmor-1.md",
    ]


def test_report_preserves_unrelated_files_and_other_reports(template_run, tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text("image_name| comment")
    results = Results.read(template_run)
    for name, note in (("a.json", "first"), ("b.json", "second"), ("a.json", "third")):
        (tmp_path / name).write_text(results.model_copy(update={"notes": [f"the {note} note"]}).model_dump_json())
        monkeypatch.setattr(sys, "argv", ["vlarmor", "report", str(tmp_path / name)])
        with pytest.raises(SystemExit, match="0"):
            main()
    assert (tmp_path / "results.csv").read_text() == "image_name| comment"
    assert (tmp_path / "results.vlarmor-1.csv").exists()
    assert "third note" in (tmp_path / "report.md").read_text()
    assert "second note" in (tmp_path / "report.vlarmor-1.md").read_text()


def test_control_characters_are_escaped_in_terminal_and_reports(template_run, tmp_path, capsys, monkeypatch):
    text, results = "\x1b[2J\x9b\u202e", Results.read(template_run)
    changes = {"notes": [text], "trials": [trial.model_copy(update={"source": text}) for trial in results.trials]}
    changes["rows"] = [row.model_copy(update={"source": text}) for row in results.rows]
    print_table(results := results.model_copy(update=changes))
    write_report(results, tmp_path)
    (tmp_path / "a.json").write_text(json.dumps([{"image": "a.png", "caption": text + "a"}, {"image": text}]))
    for path in (tmp_path / "a.json", tmp_path / text):
        monkeypatch.setattr(sys, "argv", ["vlarmor", "inspect", str(path)])
        with pytest.raises(SystemExit):
            main()
    for output in (*capsys.readouterr(), *(path.read_text() for path in tmp_path.glob("re*"))):
        assert "x1b" in output and not {"\x1b", "\x9b", "\u202e"} & set(output)


def test_harden_rejects_checkpoint_directory_with_only_hidden_files(clip, shards, tmp_path):
    (tmp_path / "model.checkpoints" / ".git").mkdir(parents=True)
    with pytest.raises(VlarmorError, match=r"already holds other files \(\.git\)"):
        harden(clip, shards, tmp_path / "model")
    assert [path.name for path in (tmp_path / "model.checkpoints").iterdir()] == [".git"]


def test_harden_deletes_only_its_checkpoints_after_export_loads(clip, shards, tmp_path, monkeypatch):
    checkpoints, export = tmp_path / "model.checkpoints", type(clip).export
    with monkeypatch.context() as patch, pytest.raises(VlarmorError, match="export does not load back"):
        patch.setattr(
            type(clip), "export", lambda self, path: export(self, path) or (path / "model.safetensors").unlink()
        )
        harden(clip, shards, tmp_path / "model", {"epochs": 1})
    assert list(checkpoints.glob("weights-*")) and not (tmp_path / "model").exists()
    (checkpoints / "notes.txt").write_text("user notes")
    assert load_model(harden(clip, shards, tmp_path / "model", {"epochs": 1})).is_hardened
    assert [path.name for path in checkpoints.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "damage_file", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_generate_regenerates_missing_or_damaged_shard(clip, pairs, tmp_path, damage_file):
    first = generate(clip, pairs, tmp_path, "noise", shard_size=2)
    intact_mtime_ns = (tmp_path / "shard-000000.tar").stat().st_mtime_ns
    damage_file(tmp_path / "shard-000001.tar")
    (second := generate(clip, pairs, tmp_path, "noise", shard_size=2)).verify()
    assert second.digest == first.digest and (tmp_path / "shard-000000.tar").stat().st_mtime_ns == intact_mtime_ns


def test_load_pairs_ignores_shards_inside_data_directory(clip, pairs, tmp_path):
    for index, name in enumerate(pairs.names):
        (tmp_path / name).write_bytes(pairs.images[index].read())
        (tmp_path / f"{name}.txt").write_text(pairs.get_captions(index)[0])
    first, second = (generate(clip, tmp_path, tmp_path / "try", "noise") for _ in range(2))
    assert first.digest == second.digest and [sample.name for sample in second] == pairs.names
