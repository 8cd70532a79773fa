"""Times llama.cpp or ik_llama.cpp by its own `llama-bench`, with flash attention and repacking."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

_FLAGS = {"llama.cpp": ["-fa", "1"], "ik_llama.cpp": ["-fa", "1", "-mla", "3", "-rtr", "1"]}


@dataclass
class Peer:
    name: str
    program: Path
    threads: int

    def decode(self, model: Path, depth: int, tokens: int) -> float:
        """Return the seconds of one token."""
        if self.name == "llama.cpp":
            return self._run(model, "-p", "0", "-n", str(tokens), "-d", str(depth), "-r", "3")
        # It reads the context again for each repetition.
        repetitions = "3" if depth <= 4096 else "1"
        return self._run(model, "-p", "0", "-n", "0", "-gp", f"{depth},{tokens}", "-r", repetitions)

    def prefill(self, model: Path, tokens: int) -> float:
        return self._run(model, "-p", str(tokens), "-n", "0", "-r", "3")

    def _run(self, model: Path, *arguments: str) -> float:
        flags = ["-m", str(model), "-t", str(self.threads), "-o", "json", *_FLAGS[self.name]]
        done = subprocess.run([self.program, *flags, *arguments], capture_output=True, check=False)
        if done.returncode != 0:
            raise SystemExit(f"{self.name} failed: {done.stderr[-500:].decode(errors='replace')}")
        (result,) = json.loads(done.stdout)
        rate: float = median(result["samples_ts"])
        return 1 / rate
