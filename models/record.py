"""vlarmor.json: how an exported model was made."""

from typing import Any

from ..runtime.files import read_versioned_json
from ..runtime.storage import StoragePath
from .specs import RECORD_FILE

FORMAT_VERSION = 1


def read_record(directory: StoragePath) -> dict[str, Any]:
    """Return the content of vlarmor.json in `directory`. Raises VlarmorError if it is missing or invalid."""
    return read_versioned_json(directory / RECORD_FILE, FORMAT_VERSION)
