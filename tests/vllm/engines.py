"""Runs vLLM's engine in a process of its own, forked from one that has imported vLLM already."""

import contextlib
import multiprocessing
import os
import traceback
from typing import NamedTuple

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["vllm.entrypoints.llm", "latentops.vllm.worker"])
_MOST_SECONDS = 900
DEFAULTS = {
    "dtype": "float32",
    "max_model_len": 384,
    "kv_cache_memory_bytes": 32 << 20,
    "max_logprobs": -1,
    "disable_log_stats": False,
    "worker_extension_cls": "worker_probe.Probe",
}


class Answer(NamedTuple):
    tokens: list
    log_probabilities: list  # of every word, at each step
    of_prompt: list  # the log-probability of each of the prompt's tokens but the first
    cached: int


class _Inside:
    def __init__(self, folder, options):
        import vllm

        self.llm = vllm.LLM(str(folder), **options)

    def generate(self, prompts, each=None, **shared):
        import vllm

        shared = {"temperature": 0, "max_tokens": 12, "logprobs": -1} | shared
        options = [vllm.SamplingParams(**shared | own) for own in each or [{}] * len(prompts)]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(map(_answer_of, self.llm.generate(requests, options, use_tqdm=False)))

    def on_workers(self, method):
        return self.llm.collective_rpc(method)

    def metric(self, name):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")


def _answer_of(result):
    (output,) = result.outputs
    steps = [[step[word].logprob for word in sorted(step)] for step in output.logprobs or ()]
    scored = zip(result.prompt_token_ids[1:], (result.prompt_logprobs or ())[1:], strict=False)
    of_prompt = [step[token].logprob for token, step in scored]
    return Answer(list(output.token_ids), steps, of_prompt, result.num_cached_tokens)


def _serve(pipe, folder, options, environment):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment
    try:
        inside = _Inside(folder, options)
        pipe.send((True, None))
        for method, arguments, keywords in iter(pipe.recv, None):
            pipe.send((True, getattr(inside, method)(*arguments, **keywords)))
        inside.llm.llm_engine.engine_core.shutdown()
    except Exception:
        pipe.send((False, traceback.format_exc()))


class EngineError(Exception):
    pass


class Engine:
    """Has the methods of _Inside."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._reply()

    def _reply(self):
        assert self._pipe.poll(_MOST_SECONDS), "the engine hangs"
        is_result, value = self._pipe.recv()
        if not is_result:
            raise EngineError(value)
        return value

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            self._pipe.send((method, arguments, keywords))
            return self._reply()

        return call

    def counted(self, *arguments, **keywords):
        """Generate. Return the answers, and for each rank how often our operators ran."""
        self.on_workers("start_counting")
        return self.generate(*arguments, **keywords), self.on_workers("stop_counting")


@contextlib.contextmanager
def engine(folder, environment=None, **options):
    ours, theirs = _CONTEXT.Pipe()
    arguments = theirs, folder, DEFAULTS | options, environment or {}
    process = _CONTEXT.Process(target=_serve, args=arguments)
    process.start()
    theirs.close()
    try:
        yield Engine(ours)
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(60)
        process.kill()


def assert_refused(folder, message, **options):
    with pytest.raises(EngineError, match=message), engine(folder, **options):
        pass
