"""The progress bar and the checkpoints of a comparison."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm

from torchbandit.checkpoints import save_checkpoint
from torchbandit.training import outputs

_PLAY_PER_SAVE = 20  # Play at least this many times as long as the last checkpoint took to write.


class Progress(Callback):
    """A bar that counts rounds, where Lightning's own would count steps."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=True)

    def on_fit_start(self, trainer: Trainer, comparison: Any) -> None:
        self.bar = tqdm(bar_format="Compiling, where that pays...", leave=False)

    def on_train_start(self, trainer: Trainer, comparison: Any) -> None:
        self.bar.close()
        self.bar = tqdm(total=comparison.rounds, initial=comparison.done, unit=" rounds", mininterval=0.5)

    def on_train_batch_end(self, trainer: Trainer, comparison: Any, *_: Any) -> None:
        self.bar.update(comparison.done - self.bar.n)

    def on_train_end(self, trainer: Trainer, comparison: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, comparison: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, comparison)


class Checkpoints(Callback):
    """Saves between steps, every `seconds` and at the end. Every process takes part, and the first one writes.

    Args:
        folder: Where the checkpoint and the config go. `None` in all processes but the first.
        seconds: The least time between two checkpoints.
        extras: Plain values to save too, with the `"config"` among them.
        restore: A checkpoint to go on from.
    """

    def __init__(
        self, folder: Path | None, seconds: float, extras: Mapping[str, Any], restore: dict[str, Any] | None = None
    ) -> None:
        self.folder, self.seconds, self.extras, self.restore = folder, seconds, dict(extras), restore
        self.due = 0.0

    def setup(self, trainer: Trainer, comparison: Any, stage: str) -> None:
        if self.restore is None:
            return
        comparison.on_load_checkpoint(self.restore)
        try:
            comparison.load_state_dict(self.restore["state_dict"])
        except RuntimeError as error:
            raise ValueError(f"the checkpoint doesn't fit the classes that its config now builds: {error}") from error
        self.restore.clear()  # It is as large as the run itself.
        self.restore = None

    def on_train_start(self, trainer: Trainer, comparison: Any) -> None:
        if self.folder is not None:
            outputs.write_config(self.folder, self.extras["config"])
        self.due = time.monotonic() + self.seconds

    def on_train_batch_end(self, trainer: Trainer, comparison: Any, *_: Any) -> None:
        started = time.monotonic()
        # The processes' clocks differ, so the first one decides for all.
        if not trainer.strategy.broadcast(started >= self.due or comparison.done == comparison.rounds):
            return
        checkpoint = {**self.extras, "state_dict": comparison.state_dict()}
        comparison.on_save_checkpoint(checkpoint)
        if self.folder is not None:
            save_checkpoint(checkpoint, self.folder / outputs.CHECKPOINT)
        now = time.monotonic()
        self.due = now + (self.seconds and max(self.seconds, _PLAY_PER_SAVE * (now - started)))
