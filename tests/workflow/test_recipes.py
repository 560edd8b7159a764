import ast

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import load_recipe
from vlarmor.workflow.preflight import check_inputs_exist
from vlarmor.workflow.recipe import format_recipe

DEMO_RECIPE = ROOT / "recipes" / "advtrain_albef.yaml"


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_packaged_recipe_is_valid_yaml_and_python_and_starts_with_its_command(path, tmp_path):
    text = path.read_text()
    assert text.startswith(f"# accelerate launch recipes/{path.name}")
    assert "launch(__file__)" in ast.unparse(ast.parse(text))
    (tmp_path / "resolved.yaml").write_text(resolved := format_recipe(load_recipe(path)))
    assert load_recipe(tmp_path / "resolved.yaml") == load_recipe(path) and ast.parse(resolved).body


def test_overrides_accept_fractions_exponents_lists_and_strings():
    overrides = ["attack.eps=4/255", "train.lr=1e-5", "evaluate.surrogates=[a, b]", "output=1.10", "data.test.limit=7"]
    recipe = load_recipe(DEMO_RECIPE, [*overrides, "attack.name=none", "data.train.limit=null"])
    assert (recipe.attack.eps, recipe.attack.name, recipe.train.lr) == (4 / 255, "none", 1e-5)
    assert (recipe.evaluate.surrogates, recipe.output) == (("a", "b"), "1.10")
    assert (recipe.data.test.limit, recipe.data.test.split, recipe.data.train.limit) == (7, "test", None)


def test_overrides_apply_to_bare_data_path():
    test_data = load_recipe(DEMO_RECIPE, ["data.test=custom.json", "data.test.limit=3"]).data.test
    assert (test_data.path, test_data.limit, test_data.split) == ("custom.json", 3, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("attack.step=3", "attack: unknown setting 'step'; did you mean 'steps'"),
        ("trian.lr=1", "did you mean 'train'"),
        ("attack.name=sam-aet+csfa", "did you mean 'sam-aet\\+cfsa'"),
        ("train.batch_size=0", "train.batch_size: Input should be greater than 0"),
        ("epochs=2", "did you mean 'train.epochs'"),
        ("train.method=tecoaa", "did you mean 'tecoa'"),
        ("train.frozen=text", "list in brackets"),
        ("train.lr=nan", "train.lr"),
        ("attack.eps=1e999999999/255", "not a number"),
        ("attack.eps=1e-999999999/255", "not between 0 and 1"),
        ("evaluate={suite: [], eps: [4/255]}", "disables the worst case"),
        ("attack.name=" + "[" * 5000, "nested more than 32"),
        ("attack.eps", "write section.key=value"),
        ("evaluate.surrogates=[a", "evaluate.surrogates"),
    ],
)
def test_load_recipe_reports_invalid_override(override, message):
    with pytest.raises(VlarmorError, match=message):
        load_recipe(DEMO_RECIPE, [override])


@given(
    st.sampled_from(["attack.eps", "train.lr", "data.test", "attack.negatives.band", "output.x"]), st.text(max_size=12)
)
def test_arbitrary_override_loads_or_raises_error_naming_its_section(key, value):
    try:
        assert load_recipe(DEMO_RECIPE, [f"{key}={value}"]).model == "compact-albef"
    except VlarmorError as error:
        assert key.split(".")[0] in str(error)


def test_load_recipe_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "recipe.yaml").write_text(DEMO_RECIPE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "recipe.yaml") == load_recipe(DEMO_RECIPE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmodel: b\n", r"duplicate key 'model'(.|\n)*line 2"),
        ("a: [", "line 1"),
        ("", "a mapping of settings"),
    ],
)
def test_load_recipe_reports_malformed_yaml_with_location(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(VlarmorError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}*a{i}]\n" for i in range(9))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "more than 100,000 values"),
        (ALIAS_CHAIN, "nested more than 32"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("a: &a [*a]", "inside its own anchor"),
        ("a: !!int x", "not a valid int"),
        ("a: " + "1" * 5000, "not a valid int"),
        ("a: " + "1:" * 9000 + "1", "longer than 10,000"),
    ],
    ids=range(7),
)
def test_load_recipe_reports_exceeded_limit_with_line(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(VlarmorError, match=rf"recipe\.yaml: .*{message}(.|\n)*line \d"):
        load_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("name", ["2027-01-08", "2027-13-45"])
def test_load_recipe_reads_dates_as_strings_and_expands_aliases(tmp_path, name):
    (tmp_path / "recipe.yaml").write_text(
        f"output: {name}\nmodel: a\ndata: {{train: &d {{path: b}}, test: {{<<: *d}}}}"
    )
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert (recipe.output, recipe.data.test.path) == (name, "b")


def test_flickr30k_recipe_uses_paper_settings():
    recipe = yaml.safe_load((ROOT / "recipes" / "advtrain_albef_flickr30k.yaml").read_text())
    assert (recipe["attack"]["eps"], recipe["attack"]["cfsa"]["tau"]) == ("2/255", 0.3)


def test_check_inputs_exist_lists_all_missing_inputs_with_download_locations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(VlarmorError) as error_info:
        check_inputs_exist(load_recipe(ROOT / "recipes" / "advtrain_albef_flickr30k.yaml", ["model=albef:custom.pth"]))
    for fragment in (
        "dataset_flickr30k.json",
        "shannon.cs.illinois.edu",
        "karpathy",
        "custom.pth",
        "sfr-pcl-data-research",
    ):
        assert fragment in str(error_info.value)


def test_format_recipe_redacts_url_secrets():
    text = format_recipe(load_recipe(DEMO_RECIPE, ["model=albef:https://me:secret@example.com/albef.pth?token=secret"]))
    assert "albef:https://example.com/albef.pth" in text and "secret" not in text
