"""Downloading weights and tokenizers, and reporting the failures of the libraries that load them."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from filelock import FileLock
from requests.auth import HTTPBasicAuth

from ..runtime.errors import VlarmorError, wrap_errors
from ..runtime.files import atomic_write, get_cache_path, hash_json, remove_partial_files, write_text
from ..runtime.progress import track_progress
from .specs import redact_url

_TIMEOUT_SECONDS = 10
_MEGABYTE = 1 << 20


def download_file(url: str, advice: str) -> Path:
    """Return the path of the cached copy of `url`, and download it first if it is missing or incomplete.

    On failure, raises a VlarmorError that ends with `advice` and contains neither the URL's password nor its query.
    """
    with wrap_errors(redact_url(url), ValueError):
        url_parts = urlsplit(url)
    file = get_cache_path("weights", hash_json(url)[:16], Path(url_parts.path).name.strip(".") or "weights")
    if _is_complete(file):
        return file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file.parent}.lock"):  # All ranks call this concurrently, and only one downloads.
            if not _is_complete(file):
                remove_partial_files(file.parent)
                _stream_to_file(url, file)
                write_text(_get_size_path(file), str(file.stat().st_size))
    except (OSError, ValueError) as error:
        # The messages of `requests` quote the URL, or that of a redirect, so the error is redacted and not chained.
        reason = str(error).replace(f"?{url_parts.query}", "") if url_parts.query else str(error)
        reason = redact_url(re.sub(r"\?\S+", "", reason))
        raise VlarmorError(f"{redact_url(url)}: could not be downloaded ({reason}). {advice}") from None
    return file


def _get_size_path(file: Path) -> Path:
    return file.parent.with_suffix(".size")


def _is_complete(file: Path) -> bool:
    """Whether the cached `file` exists and, if its size was recorded, has that size."""
    size_path = _get_size_path(file)
    return file.is_file() and (not size_path.exists() or size_path.read_bytes() == b"%d" % file.stat().st_size)


def _stream_to_file(url: str, file: Path) -> None:
    """Write the body of `url` to `file` atomically. Raises OSError for an error status, truncation or a web page."""
    parts = urlsplit(url)
    # As bytes, because `requests` would encode strings as Latin-1.
    username, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
    auth = HTTPBasicAuth(username, password) if username else None
    request_url = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
    headers = {"Accept-Encoding": "identity"}  # Content-Length is then the size of the file.
    with requests.get(request_url, auth=auth, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if not 200 <= response.status_code < 300:
            raise OSError(f"HTTP {response.status_code} {response.reason}")
        with atomic_write(file) as partial:
            _write_response_body(response, partial, f"{file.name}, MB")
            if is_web_page(partial):
                raise OSError("the server sent a web page")


def _write_response_body(response: requests.Response, file: Path, progress_label: str) -> None:
    expected_bytes = int(response.headers.get("Content-Length", 0))
    with file.open("wb") as stream, track_progress(progress_label, math.ceil(expected_bytes / _MEGABYTE)) as advance:
        try:
            for chunk in response.iter_content(_MEGABYTE):
                # A chunked response arrives in pieces of any size.
                previous_megabytes = math.ceil(stream.tell() / _MEGABYTE)
                stream.write(chunk)
                advance(math.ceil(stream.tell() / _MEGABYTE) - previous_megabytes)
        except requests.exceptions.ChunkedEncodingError as error:  # Also raised for a body shorter than Content-Length.
            position = f"after {response.raw.tell()} of {expected_bytes} bytes" if expected_bytes else "prematurely"
            raise OSError(f"the connection closed {position}") from error


def is_web_page(file: Path) -> bool:
    """Return whether `file` starts like an HTML or XML document."""
    with file.open("rb") as stream:
        return stream.read(512).removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!", b"<html", b"<?xml"))


def _find_overflowing_timeouts(error: BaseException | None) -> list[str]:
    """If an OverflowError caused `error`, return NAME=VALUE for each timeout of the hub library over 2**31 ms."""
    while error is not None and not isinstance(error, OverflowError):
        error = error.__cause__ or error.__context__
    values = {name: os.environ.get(name, "0") for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")}
    return [f"{name}={value}" for name, value in values.items() if error and 1000 * float(value) >= 1 << 31]


@contextmanager
def wrap_load_errors(name: str | Path, advice: str = "") -> Iterator[None]:
    """Convert a library's failure to download or read `name` into a VlarmorError that ends with `advice`.

    It catches every Exception, because the libraries raise many types, including bare Exception.
    """
    try:
        yield
    except VlarmorError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        if variables := _find_overflowing_timeouts(error):
            advice = f"{' and '.join(variables)} exceeds the maximum socket timeout; set it to 60, or unset it."
        raise VlarmorError(f"{name}: could not be loaded: {reason}. {advice}".strip()) from error


def check_hub_access(repository: str, files: list[str], advice: str) -> None:
    """Raise VlarmorError, ending with `advice`, if none of `files` is cached and `repository` is unreachable.

    It sends one request, whereas the libraries retry for minutes before they fail.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    with wrap_load_errors(f"{repository} on the Hugging Face hub", advice), suppress(errors.RemoteEntryNotFoundError):
        try:
            if not any(isinstance(try_to_load_from_cache(repository, file), str) for file in files):
                get_hf_file_metadata(hf_hub_url(repository, files[0]), timeout=_TIMEOUT_SECONDS)
        except errors.HfHubHTTPError as error:
            # The hub is up but rate-limited, and the library retries such a response by itself.
            if error.response.status_code != 429 and "Retry-After" not in error.response.headers:
                raise


def load_tokenizer(name: str | Path) -> Any:
    """Load a transformers tokenizer from the directory or hub repository `name`, or raise VlarmorError."""
    from transformers import AutoTokenizer

    if not Path(name).is_dir():
        advice = "Its tokenizer is needed; without the hub, copy it into the Hugging Face cache ($HF_HOME)."
        check_hub_access(str(name), ["tokenizer_config.json", "config.json"], advice)
    with wrap_load_errors(f"the tokenizer of {name}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its vocabulary file, transformers builds a tokenizer that maps every word to the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise VlarmorError(f"{name}: the tokenizer's vocabulary is missing; it belongs in tokenizer.json")
    return tokenizer
