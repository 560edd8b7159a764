import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from vlarmor.models import load_model
from vlarmor.models.downloads import check_hub_access, download_file, wrap_load_errors
from vlarmor.runtime.errors import VlarmorError


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A local server's address, and the requests that it has received."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            if "redirect" in self.path:
                self.send_response(302)
                self.send_header("Location", self.path.replace("redirect", "target"))
                self.end_headers()
                return
            body = b"<!doctype html>" if "page" in self.path else b"weights"
            self.send_response(404 if "absent" in self.path else 200)
            self.send_header("Content-Length", str(len(body) + 5 if "truncated" in self.path else len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_HEAD(self):
            requests.append((self.path, None))
            self.send_error(429 if "rate-limited" in self.path else 503)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


def test_download_file_requests_url_once(server):
    address, requests = server
    for _ in range(2):
        assert download_file(f"http://me:pw@{address}/a.pth?key=1", "").read_bytes() == b"weights"
    assert requests == [("/a.pth?key=1", "Basic bWU6cHc=")]


def test_download_file_follows_redirect(server):
    address, requests = server
    assert download_file(f"http://{address}/redirect.pth", "").read_bytes() == b"weights"
    assert [path for path, _ in requests] == ["/redirect.pth", "/target.pth"]


@pytest.mark.parametrize(("name", "reason"), [("absent", "404"), ("truncated", "7 of 12 bytes"), ("page", "web page")])
def test_failed_download_caches_nothing_and_suggests_local_file(server, tmp_path, name, reason):
    with pytest.raises(VlarmorError, match=f"{name}.pth: .*{reason}.*albef:FILE") as error:
        load_model(f"albef:http://{server[0]}/{name}.pth?key=secret")
    assert "secret" not in str(error.value)
    assert not list(tmp_path.rglob("*.pth*"))


def test_download_file_redacts_url_in_connection_error(tmp_path, monkeypatch):
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as bound_socket:  # It does not listen, so connections to it are refused.
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{bound_socket.getsockname()[1]}/a.pth?key=one secret"
        with pytest.raises(VlarmorError, match=r"a\.pth: could not be downloaded.*refused") as error:
            download_file(url, "")
    assert "secret" not in "".join(traceback.format_exception(error.value))


def test_download_file_replaces_truncated_cached_file(server):
    download_file(url := f"http://{server[0]}/a.pth", "").write_bytes(b"wei")
    assert download_file(url, "").read_bytes() == b"weights"


@pytest.mark.parametrize(("alias", "advice"), [("blip-mscoco", "hf:FOLDER"), ("clip-rn101", "open_clip:ARCH/FILE")])
def test_load_model_requests_unavailable_hub_once(server, tmp_path, monkeypatch, alias, advice):
    address, requests = server
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda repository, file: f"http://{address}/{repository}/{file}")
    with pytest.raises(VlarmorError, match=f"on the Hugging Face hub.*503.*{advice}"):
        load_model(alias)
    assert len(requests) == 1


def test_check_hub_access_ignores_rate_limit(server, tmp_path, monkeypatch):
    address, requests = server
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda repository, file: f"http://{address}/{repository}/{file}")
    check_hub_access("rate-limited/model", ["config.json"], "")
    assert requests == [("/rate-limited/model/config.json", None)]


def test_wrap_load_errors_names_overflowing_timeout(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    with pytest.raises(VlarmorError, match="HF_HUB_ETAG_TIMEOUT=1500000000"), wrap_load_errors("model"):
        raise OSError("cannot load") from OverflowError("timeout is too large")
