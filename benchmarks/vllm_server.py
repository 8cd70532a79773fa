"""Starts vLLM's server on loopback, and times its streams with a client that takes little CPU."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import machine

_HOST = "127.0.0.1"
_MOST_START_SECONDS = 1800


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

    @contextlib.contextmanager
    def _request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, text, {"Content-Type": "application/json"})
            if (response := connection.getresponse()).status != http.client.OK:
                raise SystemExit(f"the server answered {response.status}: {response.read()!r}")
            yield response

    def is_up(self) -> bool:
        with contextlib.suppress(OSError), self._request("/health"):
            return True
        return False

    def scored(self, prompt: list[int], count: int) -> tuple[list[int], list[float]]:
        """Return sampled tokens, and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "logprobs": 0}
        with self._request("/v1/completions", body | {"return_token_ids": True}) as response:
            (choice,) = json.load(response)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def stream(self, prompts: list[list[int]], count: int) -> list[list[float]]:
        """Send them all at once. Return the second at which each one's each token came."""
        options = {"max_tokens": count, "ignore_eos": True, "stream": True, "temperature": 1}

        def arrivals(prompt: list[int]) -> list[float]:
            body = {"prompt": prompt, "return_token_ids": True} | options
            with self._request("/v1/completions", body) as response:
                lines = [(time.perf_counter() - start, line) for line in response]
            chunks = [(t, json.loads(line[5:])) for t, line in lines if line.startswith(b"data: {")]
            return [moment for moment, chunk in chunks for _ in chunk["choices"][0]["token_ids"]]

        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            return list(pool.map(arrivals, prompts))


@contextlib.contextmanager
def serve(model: Path, threads: int, most_tokens: int, stock: Path | None) -> Iterator[Server]:
    """`stock` is another environment's Python, whose vLLM then serves without us."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command: list[Any] = [Path(sys.executable).with_name("vllm"), "serve", model]
    if stock is not None:
        command = [stock, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += [f"--host={_HOST}", f"--port={port}", f"--max-model-len={most_tokens}"]
    command += ["--kv-cache-memory-bytes=1G", "--disable-uvicorn-access-log"]
    environment = os.environ | {
        "LATENTOPS_VLLM": str(int(stock is None)),
        "VLLM_HOST_IP": _HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if stock is None:
        environment["OMP_NUM_THREADS"] = str(threads)
    else:  # By itself it would leave one core idle.
        cores = sorted(os.sched_getaffinity(0))[:threads]
        environment["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, cores))
    log = machine.BUILD / f"vllm-{'ours' if stock is None else 'stock'}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        server, deadline = Server(port), time.monotonic() + _MOST_START_SECONDS
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the server did not start; see {log}")
            time.sleep(1)
        yield server
        process.terminate()
        process.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
