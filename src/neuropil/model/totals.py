"""Losses and metrics over many batches: ratios of totals, not means of ratios."""

from __future__ import annotations

from neuropil.backends.protocol import Executable
from neuropil.ir.request import Port
from neuropil.ir.traced import Phase, TracedNet
from neuropil.model.graph import losses_in


class Totals:
    def __init__(self, net: TracedNet, phase: Phase, metrics: bool = True) -> None:
        terms = losses_in(net, phase)
        self._weights = [term.weight for term in terms.values()]
        self._metrics = list(net.metrics) if metrics else []
        self._ports = [
            *(Port(kind, name) for name in terms for kind in ("loss_total", "loss_count")),
            *(Port(kind, n) for n in self._metrics for kind in ("metric_total", "metric_count")),
        ]
        self.sums = [0.0] * len(self._ports)

    def add(self, executable: Executable) -> None:
        """Takes in the run that has just ended."""
        sums, read = self.sums, executable.read_number
        for position, port in enumerate(self._ports):
            sums[position] += read(port)

    def ratios(self) -> dict[str, float]:
        ratios = [_ratio(*pair) for pair in zip(self.sums[::2], self.sums[1::2], strict=True)]
        loss = sum((w * ratio for w, ratio in zip(self._weights, ratios, strict=False)), 0.0)
        return {"loss": loss, **dict(zip(self._metrics, ratios[len(self._weights) :], strict=True))}


def _ratio(total: float, count: float) -> float:
    if count:
        return total / count
    return total * float("inf") if total else 0.0
