import subprocess
import sys

import pytest

from vlarmor.models import check_spec
from vlarmor.models.specs import ALIASES, redact_url
from vlarmor.runtime.errors import VlarmorError


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("albef-flickr", "did you mean 'albef-flickr30k'"),
        ("openclip:ViT-B-16/openai", "did you mean 'open_clip'"),
        ("albef:absent.pth", "absent.pth does not exist.*storage.googleapis.com"),
        ("tcl:absent.pth", "uta-smile/TCL"),
        ("hf:./absent", "does not exist"),
        ("hf:", "hf:NAME_OR_FOLDER"),
        ("google/siglip-base-patch16-224", "write hf:NAME"),
        ("open_clip:ViT-B-16", "names no weights"),
        ("open_clip:ViT-B-16/absent.pt", "absent.pt does not exist"),
        ("open_clip:./plain", "open_clip_config.json does not exist"),
        ("python:user_model", "python:MODULE_OR_FILE:FUNCTION"),
        ("python:absent.py:build", "absent.py does not exist"),
        ("plain", "has no vlarmor.json"),
        ("weights.pth", "specify the model family of this file"),
        ("", "unknown model"),
    ],
)
def test_check_spec_reports_invalid_spec(spec, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain").mkdir()
    (tmp_path / "weights.pth").touch()
    with pytest.raises(VlarmorError, match=message):
        check_spec(spec)


def test_check_spec_does_not_import_torch():
    script = "import sys; from vlarmor.models import check_spec; [*map(check_spec, sys.argv[1:])]; print(*sys.modules)"
    specs = [*ALIASES, "open_clip:hf-hub:org/name", "python:package.module:build"]
    modules = subprocess.run([sys.executable, "-c", script, *specs], capture_output=True, text=True, check=True).stdout
    assert "vlarmor.models.specs" in modules.split()
    assert "torch" not in modules.split()


def test_redact_url_removes_credentials_and_query():
    assert redact_url("albef:https://me:p@ss@example.org/a@b.pth?token=1#x") == "albef:https://example.org/a@b.pth"
