"""A comparison's curves in TensorBoard, against rounds."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from torchbandit.training.outputs import safe_name

BAND = 2  # Standard errors on each side of a mean.
_POINTS = 250
# TensorBoard sorts by tag, so these names put regret at the top of the page.
_AT_THE_ROUND = {"cumulative_reward": "reward/cumulative", "reward_ratio": "reward/ratio"}
_AT_THE_ROUND |= {"log_evidence": "uncertainty/log_evidence"}
_SINCE_LAST_POINT = {"regret": "regret/recent", "reward": "reward/recent", "log_loss": "uncertainty/log_loss"}
_SINCE_LAST_POINT |= {"spread": "uncertainty/spread", "ess": "uncertainty/effective_sample_size"}
_LAYOUT = {
    f"Regret ± {BAND} standard errors": {
        f"{kind} regret": ["Margin", [f"regret/{kind}", f"regret_bands/{kind}_low", f"regret_bands/{kind}_high"]]
        for kind in ("cumulative", "average")
    }
}


class Board(Callback):
    """Writes one TensorBoard run for each agent under `folder`.

    On resuming it writes them afresh from the restored curves, so rounds that were lost never show twice.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.written = folder, 0
        self.writers: dict[str, SummaryWriter] = {}

    def on_train_start(self, trainer: Any, comparison: Any) -> None:
        for name in comparison.curves:
            run = self.folder / safe_name(name)
            for stale in run.glob("events.out.tfevents.*"):
                stale.unlink()
            self.writers[name] = SummaryWriter(str(run), max_queue=_POINTS + 2, flush_secs=2)
        next(iter(self.writers.values())).add_custom_scalars(_LAYOUT)
        self.written = 0
        self.on_train_batch_end(trainer, comparison)

    def on_train_batch_end(self, trainer: Any, comparison: Any, *_: Any) -> None:
        stride = math.ceil(comparison.rounds / _POINTS)
        ends = list(range(self.written + stride, comparison.done + 1, stride))
        if comparison.done == comparison.rounds and max(ends, default=self.written) < comparison.done:
            ends.append(comparison.done)
        if not ends:
            return
        for name, columns in comparison.curves.items():
            series, events = _series(columns, self.written, ends), self.writers[name]._get_file_writer()
            for index, end in enumerate(ends):  # One event for a round costs a tenth of what one for each value does.
                values = [
                    {"tag": tag, "simple_value": x[index]} for tag, x in series.items() if math.isfinite(x[index])
                ]
                events.add_summary(Summary(value=values), end)
        self.written = ends[-1]

    def on_train_end(self, trainer: Any, comparison: Any) -> None:
        for writer in self.writers.values():
            writer.close()

    def on_exception(self, trainer: Any, comparison: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, comparison)


def _series(columns: Mapping[str, Tensor], first: int, ends: list[int]) -> dict[str, list[float]]:
    """Return each tag's value after each of the rounds `ends`. The point before them was at round `first`."""
    rounds = columns["regret"].new_tensor(ends).long()
    total, margin = columns["cumulative_regret"][rounds - 1], BAND * columns["cumulative_regret_se"][rounds - 1]
    series = {tag: columns[name][rounds - 1] for name, tag in _AT_THE_ROUND.items() if name in columns}
    for kind, scale in ("cumulative", 1), ("average", rounds):
        series[f"regret/{kind}"] = total / scale
        series[f"regret_bands/{kind}_low"] = (total - margin) / scale
        series[f"regret_bands/{kind}_high"] = (total + margin) / scale
    shares = {name: f"share/{safe_name(name[6:])}" for name in columns if name.startswith("share_")}
    counts, zero = rounds.diff(prepend=rounds.new_tensor([first])), total.new_zeros(1)
    for name, tag in (_SINCE_LAST_POINT | shares).items():
        if name in columns:
            series[tag] = columns[name][first : ends[-1]].cumsum(0)[rounds - first - 1].diff(prepend=zero) / counts
    return {tag: values.tolist() for tag, values in series.items()}
