"""`vllm serve MODEL`, driven through the openai client."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from served_models import assert_greedy, ids_of, prompts_of, save, text_of

from models import YARN

pytestmark = pytest.mark.short
MOST_TOKENS, PAGE, PAGES = 2048, 16, 140
LONG = {"max_position_embeddings": 4096, "rope_parameters": YARN | {"factor": 512.0}}


class Server:
    def __init__(self, folder, port):
        self.stock, self.log = save(folder, "V3", **LONG), folder / "server.log"
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def get(self, path):
        with urllib.request.urlopen(self.url + path) as response:
            return response.read().decode()

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (.*)$", self.get("/metrics"), re.M)))

    def on_worker(self, method):
        body, headers = (
            json.dumps({"method": method}).encode(),
            {"Content-Type": "application/json"},
        )
        request = urllib.request.Request(f"{self.url}/collective_rpc", body, headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)["results"][0]

    def complete(self, prompt, count, **options):
        return self.client.completions.create(
            model="small", prompt=prompt, max_tokens=count, temperature=0, **options
        )

    def assert_completes(self, prompt, count):
        response = self.complete(prompt, count)
        generated = ids_of(response.choices[0].text)
        assert len(generated) == count
        assert_greedy(self.stock, prompt, generated)
        return response


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = tmp_path_factory.mktemp("model")
    server = Server(folder, port)
    options = {
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": "small",
        "dtype": "float32",
        "max-model-len": MOST_TOKENS,
        "max-num-batched-tokens": 256,
        "block-size": PAGE,
        "num-gpu-blocks-override": PAGES,
        "worker-extension-cls": "worker_probe.Probe",
    }
    command = [Path(sys.executable).with_name("vllm"), "serve", folder]
    command += ["--enable-prompt-tokens-details", *(f"--{k}={v}" for k, v in options.items())]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # for /collective_rpc
    with server.log.open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )

    def is_up():
        assert process.poll() is None, server.log.read_text()
        with contextlib.suppress(OSError):
            return server.get("/health") == ""

    try:
        wait_until(is_up, 900)
        yield server
        process.terminate()
        process.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def _our_kernels_did_the_work(server):
    server.on_worker("start_counting")
    yield
    calls = server.on_worker("stop_counting")
    assert min(calls[each] for each in ("mla_attention", "moe", "gated_mlp", "linear")) > 0


def test_one_line_says_what_was_taken_over(server):
    server.assert_completes(*prompts_of(5), 4)
    (line,) = re.findall(r"latentops \d.*", server.log.read_text())
    assert re.search("dense attention in 3 layers; linear layers and experts from .* of fp32", line)


def test_a_chat_streams(server):
    (prompt,) = prompts_of(30)
    messages = [{"role": "user", "content": text_of(prompt)}]
    options = {"model": "small", "max_tokens": 200, "temperature": 0, "stream": True}
    chunks = server.client.chat.completions.create(messages=messages, **options)
    pieces = [each.choices[0].delta.content or "" for each in chunks]
    assert sum(map(bool, pieces)) > 1
    assert len(ids_of("".join(pieces))) == 200
    assert_greedy(server.stock, prompt, ids_of("".join(pieces)))


def test_concurrent_requests_of_mixed_lengths(server):
    prompts, counts = (
        prompts_of(1, 7, 16, 17, 90, 300, 700, 33, seed=2),
        [40, 1, 9, 25, 30, 12, 8, 60],
    )
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(server.assert_completes, prompts, counts))


def test_a_shared_prefix_is_computed_once(server):
    shared, *ends = prompts_of(20 * PAGE + 5, 4, 30, seed=3)
    usages = [server.assert_completes(shared + end, 10).usage for end in ends]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 20 * PAGE]


def test_a_cancelled_request_stops_and_frees_its_pages(server):
    before, (prompt, other) = server.metric("generation_tokens_total"), prompts_of(8, 50, seed=4)
    with server.complete(prompt, 2000, stream=True) as stream:
        next(stream)
    wait_until(lambda: server.metric("num_requests_running") == 0, 60)
    server.assert_completes(other, 10)
    assert server.metric("generation_tokens_total") - before < 2000
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0, 60)


def test_a_full_cache_preempts_and_loses_nothing(server):
    # All of the prompts fit, but not with their answers.
    before, prompts = server.metric("num_preemptions_total"), prompts_of(*[200] * 8, seed=5)
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(server.assert_completes, prompts, [250] * 8))
    assert server.metric("num_preemptions_total") > before


def test_an_over_long_prompt_is_an_error_and_the_server_lives_on(server):
    (prompt,) = prompts_of(MOST_TOKENS + 1, seed=6)
    with pytest.raises(openai.BadRequestError, match=str(MOST_TOKENS)):
        server.complete(prompt, 1)
    server.assert_completes(prompt[: MOST_TOKENS - 3], 3)
