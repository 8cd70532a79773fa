"""Methods that vLLM mixes into its workers, with which a test looks inside them."""

import re
from collections import Counter
from pathlib import Path

import torch

import latentops as lo


class Probe:
    def start_counting(self):
        self.probe_profile = lo.profile(max_calls=1_000_000).__enter__()

    def stop_counting(self):
        """Return how often each of our operators ran, since vLLM can fall back in silence."""
        self.probe_profile.__exit__(None, None, None)
        return dict(Counter(call.op for call in self.probe_profile.calls))

    def packed_weights(self):
        """Return each one's format, and its values."""
        return {
            f"{path}.{name}": (value.format, value.unpack().numpy())
            for path, module in self.model_runner.get_model().named_modules()
            for name, value in vars(module).items()
            if isinstance(value, lo.PackedWeight)
        }

    def cache_rows(self):
        """Return the bytes of a row, and the rows of a page, of each kind of cache."""
        return sorted(
            {(c.shape[-1] * c.itemsize, c.shape[-2]) for c in self.model_runner.kv_caches}
        )

    def indexer_keys_weight(self):
        indexer = self.model_runner.get_model().model.layers[0].self_attn.indexer
        return indexer.wk_weights_proj.weight[: indexer.head_dim].detach().float().numpy()

    def watch_traffic(self):
        self.probe_traffic = []

        def watch(name, position):
            stock = getattr(torch.distributed, name)

            def call(*arguments, **options):
                self.probe_traffic.append((name, arguments[position].nbytes))
                return stock(*arguments, **options)

            setattr(torch.distributed, name, call)

        for name, position in (("all_reduce", 0), ("all_gather_into_tensor", 0), ("isend", 0)):
            watch(name, position)

    def traffic(self):
        """Return how often each function of torch.distributed was given so many bytes."""
        return [[*key, count] for key, count in Counter(self.probe_traffic).items()]

    def peak_memory(self):
        """Return the most bytes that were resident since the last call."""
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def cache_scale(self):
        attention = self.model_runner.get_model().model.layers[0].self_attn.mla_attn.forward
        return float(attention.cache.fields.dequant_scale)

    def replies_through_shared_memory(self):
        """Make the queue to the first rank, as vLLM does when there are several hosts."""
        from vllm.distributed import get_world_group

        queue, _ = get_world_group().create_single_reader_mq_broadcasters(reader_rank_in_group=0)
        return queue.n_local_reader == 1
