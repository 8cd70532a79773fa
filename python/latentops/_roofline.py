"""Draws calls under the ceilings that apply to them."""

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from latentops._profile import ProfiledCall

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("[profile] plot needs matplotlib: pip install matplotlib") from error


def draw(calls: Sequence[ProfiledCall], path: str | os.PathLike[str]) -> None:
    """Each kind of call is a point at its median rate, with a line up to its own ceiling."""
    kinds = defaultdict(list)
    for call in calls:
        if min(call.bytes, call.operations, call.seconds) > 0:
            kinds[call.op, call.kernel, call.device, call.threads, str(call.tensors)].append(call)
    middles = [sorted(each, key=lambda c: c.seconds)[len(each) // 2] for each in kinds.values()]

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log", xlabel="Operations a byte", ylabel="GFLOP/s")
    intensities = [call.operations / call.bytes for call in middles]
    span = np.geomspace(min([0.5, *intensities]) / 2, max([50, *intensities]) * 2, 200)
    # A call that fits in a cache has a higher roof. Only each device's lowest is drawn whole.
    for device in sorted({call.device for call in middles if call.bandwidth}):
        own = [call for call in middles if call.device == device]
        bandwidth, peak = min(c.bandwidth for c in own) / 1e9, max(c.peak for c in own) / 1e9
        label = (
            f"{device}: lowest bandwidth {bandwidth:,.0f} GB/s"
            + f"\nhighest peak {peak:,.0f} GFLOP/s" * (peak > 0)
        )
        axes.plot(span, np.minimum(span * bandwidth, peak or np.inf), color="0.3", label=label)
    for number, op in enumerate(sorted({call.op for call in middles})):
        own = [call for call in middles if call.op == op]
        x = [call.operations / call.bytes for call in own]
        y = [call.operations / call.seconds / 1e9 for call in own]
        roofs = [rate / (call.share or 1) for rate, call in zip(y, own, strict=True)]
        axes.vlines(x, y, roofs, color=f"C{number}", linestyles="dotted")
        axes.scatter(x, roofs, color=f"C{number}", marker="_")
        axes.scatter(x, y, color=f"C{number}", label=op, zorder=3)
    if middles:
        figure.legend(loc="outside right upper", frameon=False)
    else:
        axes.set(title="No call has a count of operations", xlim=(0.1, 100), ylim=(0.1, 100))
    if left_out := sorted({call.op for call in calls} - {call.op for call in middles}):
        figure.supxlabel(
            f"Not shown, as they count no operations: {', '.join(left_out)}", size=9, wrap=True
        )
    figure.savefig(path)
