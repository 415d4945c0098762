"""``serve``, through OpenAI's own client on loopback."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import hybrids
import openai
import pytest
import transformers

from helpers import needs_transformers

pytestmark = needs_transformers("5.27", "the server is another")


@pytest.fixture
def server(llama, tmp_path):
    """The emulator generates no code, and so starts sooner than the CPU."""
    line = [sys.executable, "-m", "gaudi_compile", "serve", llama, "--target", "gaudi2"]
    line += ["--port", "0", "--max_requests", "2", "--max_length", "16", "--page_size", "16"]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(line, stdout=file, stderr=file)
    try:
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        url = log.read_text().partition(f"{llama} at ")[2].split()[0]
        yield openai.OpenAI(base_url=url, api_key="none", max_retries=0), log
    finally:
        process.terminate()
        process.wait()


def test_it_serves_the_stock_text_and_names_what_is_wrong_with_a_request(server, llama):
    client, log = server
    assert client.base_url.host == "127.0.0.1" and "program 1 of" in log.read_text()
    stock = transformers.pipeline("text-generation", str(llama), device="cpu")
    prompts = ["w5 w9 w17", "w3", "w8 w4 w200 w11 w2 w7"]

    def ask(prompt, **others):
        return client.completions.create(
            model=str(llama), prompt=prompt, **{"max_tokens": 6, **others}
        )

    def streamed(prompt):
        return "".join(chunk.choices[0].text for chunk in ask(prompt, stream=True))

    refused = {
        "the prompt is empty": lambda: ask(""),
        "takes at most 16": lambda: ask("w1 " * 16),
        "TypeError": lambda: ask("w1", extra_body={"generation_config": '{"eos_token_id": "a"}'}),
        "at least 1, not 0": lambda: ask("w1", max_tokens=0),
        "malformed: it lacks 'role'": lambda: client.chat.completions.create(
            model=str(llama), messages=[{}]
        ),
    }
    for message, request in refused.items():
        with pytest.raises(openai.BadRequestError, match=message):
            request()
    cut = ask("w1 " * 14)
    assert (cut.choices[0].finish_reason, cut.usage.total_tokens) == ("length", 16)
    with ask("w7", stream=True, max_tokens=14) as dropped:
        next(dropped)
    settings = {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    texts = [stock(prompt, **settings)[0]["generated_text"].strip() for prompt in prompts]
    with ThreadPoolExecutor(3) as clients:
        assert [answer.choices[0].text for answer in clients.map(ask, prompts)] == texts
        assert list(clients.map(streamed, prompts)) == texts
    assert "warm-up did not cover" not in log.read_text()


def test_what_cannot_be_served_is_refused_before_any_loading(cli, llama, tmp_path, monkeypatch):
    hybrids.tiny("qwen3_5").config.save_pretrained(tmp_path / "hybrid")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = {
            "cannot be batched continuously": ["hybrid"],
            "cannot listen on 127.0.0.1 port": [llama, "--port", taken.getsockname()[1]],
            "the model has only 2048 positions": [llama, "--max_length", 4096],
            "runs on one card": [llama, "--ranks", 2],
            "--max_requests must be": [llama, "--max_requests", 0],
        }
        for message, words in refused.items():
            assert message in cli("serve", *words, status=2).stderr
    monkeypatch.setattr(transformers.utils.import_utils, "is_serve_available", lambda: False)
    assert "gaudi-compile[serve]" in cli("serve", llama, status=2).stderr
