import pytest
import tiny_models

from vlarmor.models import export_model, hash_weights, load_model
from vlarmor.runtime.errors import VlarmorError


def test_custom_export_loads_only_with_python_spec(tmp_path):
    spec = export_model(load_model("python:tiny_models:build_bag_of_bytes"), tmp_path / "out", {})
    assert spec == f"python:tiny_models:build_bag_of_bytes@{tmp_path / 'out'}"
    with pytest.raises(VlarmorError, match="name the function that builds it"):
        load_model(str(tmp_path / "out"))


def test_albef_subclass_keeps_overrides_after_export(tmp_path):
    (tmp_path / "user_model.py").write_text(
        "from tiny_models import build_tiny_albef\n"
        "from vlarmor.models import Albef\n"
        "class UserAlbef(Albef): logit_scale = lambda self: 5\n"
        "def build(): return UserAlbef(build_tiny_albef().config, build_tiny_albef().tokenizer)\n"
    )
    model = load_model(f"python:{tmp_path / 'user_model.py'}:build")
    reloaded = load_model(export_model(model, tmp_path / "out", {}))
    assert (reloaded.logit_scale(), hash_weights(reloaded)) == (5, hash_weights(model))


def test_export_without_builder_reloads_by_class_name(tmp_path):
    model = tiny_models.BagOfBytes()
    assert hash_weights(load_model(export_model(model, tmp_path / "out", {}))) == hash_weights(model)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("python:no_such_module:build", "No module named 'no_such_module'"),
        ("python:tiny_models:build_bag_of_byte", "did you mean 'build_bag_of_bytes'"),
        ("python:tiny_models:build_bert_tokenizer", "returned a BertTokenizer"),
    ],
)
def test_load_model_reports_invalid_builder(spec, message):
    with pytest.raises(VlarmorError, match=message):
        load_model(spec)
