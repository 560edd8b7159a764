"""The recipes and launcher files that ship in the package."""

from pathlib import Path

from ..runtime.errors import VlarmorError, wrap_errors
from ..runtime.settings import suggest_close_match

_TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "recipes"


def list_templates() -> dict[str, Path]:
    """Return the paths of the packaged templates, by file name without the suffix."""
    return {path.stem: path for path in sorted(_TEMPLATE_DIRECTORY.rglob("*")) if path.suffix in (".yaml", ".sh")}


def copy_template(name: str, directory: Path) -> Path:
    """Copy the template `name` into `directory`, and return the copy's path.

    Raises VlarmorError if `name` is unknown or the target file exists.
    """
    if (source := list_templates().get(Path(name).stem)) is None:
        raise VlarmorError(f"unknown template {name!r}; {suggest_close_match(name, list(list_templates()))}")
    text = source.read_text("utf-8").replace(
        f"recipes/{source.relative_to(_TEMPLATE_DIRECTORY).as_posix()}", source.name
    )
    with wrap_errors(target := directory / source.name, OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    return target
