"""What a checkpoint costs Trainer and Lightning, with their own saves and with Tonnage's.

The cost is the time from a save until its files are whole and the old ones gone, less that of as
many steps with no save. So it includes any slowing of the steps that run meanwhile. The figures
include a run's first save, which is also printed alone.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import tonnage.lightning
import tonnage.transformers
import torch
import transformers
from figures import FROM_PYTHON, print_figure
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

HAS_GPU = torch.cuda.is_available()
WARM_STEPS, PLAIN_STEPS = 2, 6
PATIENCE = 7.0  # Seconds. Once the saves have cost more than this, there is no further one.


def checksums(weights: Iterable[torch.Tensor], optimizer_state: dict[str, Any]) -> list[int]:
    states = optimizer_state["state"].values()
    tensors = [*weights, *(each[key] for each in states for key in ("exp_avg", "exp_avg_sq"))]
    return sorted(int(x.view(torch.int32).sum(dtype=torch.int32)) for x in tensors)


class Run:
    """Times the steps, says when to save, and checks the first and the last checkpoint."""

    def __init__(self, model: Any, folder: Path, saves: int) -> None:
        self.model, self.folder, self._saves = model, folder, saves
        self.costs: list[float] = []
        self.is_over = False
        self.settle: Callable[[], object] = lambda: None
        self._times: list[float] = []  # Of the steps since the start, or since the last save.
        self._start = self._plain_step = 0.0
        self._saved_at = 0
        self._expected: list[int] = []

    def should_save(self, step: int, optimizer: Any, read: Callable[[Path], list[int]]) -> bool:
        """Runs after each step, just before the framework would save."""
        if HAS_GPU:
            torch.cuda.synchronize()
        self._times.append(time.perf_counter() - self._start)
        is_due = step == WARM_STEPS + PLAIN_STEPS
        if is_due:
            self._plain_step = statistics.median(self._times[WARM_STEPS:])
        elif self._saved_at and (path := self._only_checkpoint()):
            self.costs.append(sum(self._times) - len(self._times) * self._plain_step)
            self.settle()
            self.is_over = len(self.costs) == self._saves or sum(self.costs) > PATIENCE
            if (self.is_over or len(self.costs) == 1) and read(path) != self._expected:
                raise RuntimeError("a result was wrong")
            is_due = not self.is_over
        if is_due:
            self._expected = checksums(self.model.state_dict().values(), optimizer.state_dict())
            self._saved_at, self._times = step, []
        self._start = time.perf_counter()
        return is_due

    def _only_checkpoint(self) -> Path | None:
        paths = list(self.folder.iterdir())
        return paths[0] if [x.stem for x in paths] == [f"checkpoint-{self._saved_at}"] else None


def with_trainer(run: Run, rows: torch.Tensor, is_ours: bool) -> None:
    def read(path: Path) -> list[int]:
        weights = safetensors.torch.load_file(path / "model.safetensors")
        return checksums(weights.values(), torch.load(path / "optimizer.pt", "cpu", mmap=True))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = run.should_save(state.global_step, trainer.optimizer, read)
            control.should_training_stop = run.is_over

    args = transformers.TrainingArguments(
        str(run.folder),
        max_steps=10**6,
        bf16=HAS_GPU,
        per_device_train_batch_size=len(rows),
        save_strategy="no",
        save_total_limit=1,
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in rows] * 1000
    trainer = transformers.Trainer(run.model, args, train_dataset=data, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    if is_ours:
        tonnage.transformers.save_in_background(trainer)
    trainer.train()
    trainer.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)


class Module(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    def on_train_end(self) -> None:
        """Or Lightning would take seconds to move it all to the host."""
        del self.model
        self.trainer.optimizers[0].state.clear()


def with_lightning(run: Run, rows: torch.Tensor, is_ours: bool) -> None:
    def read(path: Path) -> list[int]:
        state = torch.load(path, "cpu", mmap=True)
        return checksums(state["state_dict"].values(), state["optimizer_states"][0])

    def after_step(*_: object) -> None:
        saver.save_top_k = int(run.should_save(trainer.global_step, trainer.optimizers[0], read))
        trainer.should_stop = run.is_over

    saver = ModelCheckpoint(
        run.folder, "checkpoint-{step}", auto_insert_metric_name=False, every_n_train_steps=1
    )
    plugin = tonnage.lightning.CheckpointIO()
    run.settle = plugin.wait  # The old file's name goes before its pages are freed.
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=1,
        precision="bf16-mixed" if HAS_GPU else None,
        callbacks=[LambdaCallback(on_train_batch_end=after_step), saver],
        plugins=[plugin] if is_ours else [],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(run.model), (rows for _ in range(10**6)))


def model_of(is_small: bool) -> transformers.PreTrainedModel:
    """The large one has 717M parameters in float32: 8 GiB with AdamW's moments."""
    width, layers, vocabulary = (64, 2, 256) if is_small else (2048, 12, 24576)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        vocab_size=vocabulary,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        return transformers.LlamaForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the checkpoints go; it needs 16 GiB")
    parser.add_argument("--saves", type=int, default=3, help="in each run with Tonnage")
    parser.add_argument("--no-rivals", action="store_true", help="time only Tonnage's saves")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the program")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    transformers.logging.disable_progress_bar()
    model = model_of(options.small)
    rows = torch.randint(256, (8, 16 if options.small else 1024))
    for name, train in ("Trainer", with_trainer), ("Lightning", with_lightning):
        work = f"A checkpoint of {'a tiny model' if options.small else '8 GiB'} in {name}"
        for by in [FROM_PYTHON] if options.no_rivals else [FROM_PYTHON, name]:
            tonnage.torch._gpu_room._peaks.clear()  # Each run starts as a new process would.
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                run = Run(model, Path(folder), options.saves if by == FROM_PYTHON else 2)
                train(run, rows, by == FROM_PYTHON)
            print_figure(work, by, run.costs, "s")
            print_figure(f"{work}: the first", by, run.costs[:1], "s")
            gc.collect()


if __name__ == "__main__":
    main()
