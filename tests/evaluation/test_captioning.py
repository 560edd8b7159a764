import base64
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import transformers
from tiny_models import ENCODER_CONFIG, build_bert_tokenizer, build_seeded_model

from vlarmor.data.shards.sample import encode_png
from vlarmor.evaluation.captioning import evaluate_captioner
from vlarmor.models.captioners import EndpointCaptioner, LocalCaptioner
from vlarmor.runtime.errors import VlarmorError

API_KEY = "sk-loopback-only"


@pytest.fixture
def endpoint(shards, monkeypatch):
    """A loopback server that captions only the clean images correctly. Queued `statuses` and `choices` come first."""
    monkeypatch.setenv("VLARMOR_API_KEY", API_KEY)
    caption_by_png = {base64.b64encode(encode_png(sample.clean)).decode(): sample.captions[0] for sample in shards}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body["model"]))
            png = body["messages"][0]["content"][1]["image_url"]["url"].partition(",")[2]
            default_choice = {"message": {"content": caption_by_png.get(png, "fuzz")}}
            response = {"choices": [server.choices.pop(0) if server.choices else default_choice]}
            server.last_body = body
            self.send_response(status := server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(response if status == 200 else {"error": f"bad key {API_KEY}"}).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
    server.choices = []
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_evaluate_captioner_requests_each_image_once_and_never_stores_api_key(endpoint, shards, tmp_path):
    endpoint.statuses.append(429)
    for limit in (3, None):
        results = evaluate_captioner(EndpointCaptioner(endpoint.url, "test-model", "Describe"), shards, tmp_path, limit)
    assert endpoint.requests == [("/v1/chat/completions", f"Bearer {API_KEY}", "test-model")] * (1 + 2 * len(shards))
    bleu = results.scores["BLEU-4"]
    assert (bleu.clean.value, bleu.adversarial.value, bleu.change.high) == pytest.approx((100, 0, -100))
    assert not any(API_KEY in path.read_text() for path in tmp_path.rglob("*.json"))


@pytest.mark.parametrize("status", [401, 307])
def test_endpoint_error_or_redirect_raises_without_leaking_api_key(endpoint, shards, status):
    endpoint.statuses.append(status)
    with pytest.raises(VlarmorError, match=f"answered {status}") as error:
        EndpointCaptioner(endpoint.url, "test-model", "Describe")(shards[0].clean)
    assert API_KEY not in str(error.value) and len(endpoint.requests) == 1


def test_evaluate_captioner_counts_and_excludes_refused_or_empty_responses(endpoint, shards, tmp_path):
    endpoint.choices += [
        {"message": {"content": "A par"}, "finish_reason": "content_filter"},
        *({"message": {"content": content}} for content in (None, "")),
    ]
    results = evaluate_captioner(EndpointCaptioner(endpoint.url, "test-model", "Describe"), shards, tmp_path, 4)
    assert results.refusal_counts == {"clean": 2, "adversarial": 1}
    assert "refused 2 clean and 1" in results.to_table().title
    assert results.scores["BLEU-4"].clean.value == pytest.approx(100)
    assert (endpoint.last_body["temperature"], endpoint.last_body["max_tokens"]) == (0, 60)


def test_endpoint_captioner_does_not_send_openai_api_key(endpoint, shards, monkeypatch):
    monkeypatch.delenv("VLARMOR_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    EndpointCaptioner(endpoint.url, "test-model", "Describe")(shards[0].clean)
    assert endpoint.requests[0][1] is None


def test_evaluate_captioner_supports_local_transformers_model(shards, tmp_path):
    tokenizer = build_bert_tokenizer()
    token_ids = {
        "bos_token_id": tokenizer.cls_token_id,
        "sep_token_id": tokenizer.sep_token_id,
        "eos_token_id": tokenizer.sep_token_id,
    }
    config = transformers.BlipConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "encoder_hidden_size": ENCODER_CONFIG["hidden_size"],
            **token_ids,
            **ENCODER_CONFIG,
        },
        vision_config={"image_size": 32, "patch_size": 8, **ENCODER_CONFIG},
    )
    build_seeded_model(lambda: transformers.BlipForConditionalGeneration(config)).save_pretrained(tmp_path / "blip")
    image_processor = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    transformers.BlipProcessor(image_processor, tokenizer).save_pretrained(tmp_path / "blip")
    results = evaluate_captioner(LocalCaptioner(f"hf:{tmp_path / 'blip'}", "Describe"), shards, tmp_path / "out", 1)
    assert results.images[0].clean and results.images[0].captions == shards[0].captions
