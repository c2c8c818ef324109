"""What a checkpoint costs transformers' Trainer, with its own saves and with Tonnage's.

The cost is the time from one save to the next, less that of as many steps with no save.
So it includes any slowing of the steps that run while the files are written.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import safetensors.torch
import tonnage.transformers
import torch
import transformers
from figures import FROM_PYTHON, print_figure

SAVES = 4


class Clock(transformers.TrainerCallback):
    """Notes the time just before each save, or where one would be."""

    def __init__(self, interval: int) -> None:
        self.interval = interval
        self.times: list[float] = []

    def on_step_end(
        self, args: object, state: transformers.TrainerState, *_: object, **__: object
    ) -> None:
        if state.global_step % self.interval == 0:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def model_of(is_small: bool) -> transformers.PreTrainedModel:
    """The large one has 717M parameters in float32: 8 GiB with AdamW's state."""
    width, layers, vocabulary = (64, 2, 256) if is_small else (2048, 12, 24576)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.LlamaForCausalLM(config)


def intervals(by: str | None, options: argparse.Namespace) -> list[float]:
    """Seconds from each save to the next. With no `by`, nothing is saved."""
    model, clock = model_of(options.small), Clock(options.steps)
    rows = torch.randint(256, (64, 16 if options.small else 512))
    steps = (SAVES + 1) * options.steps
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            save_strategy="steps" if by else "no",
            save_steps=options.steps,
            save_total_limit=1,
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        if by == FROM_PYTHON:
            tonnage.transformers.save_in_background(trainer)
        trainer.train()
        if by:
            path = Path(folder, f"checkpoint-{steps}", "model.safetensors")
            saved = safetensors.torch.load_file(path)
            if not all(torch.equal(saved[name], x.cpu()) for name, x in model.state_dict().items()):
                raise RuntimeError("a result was wrong")
    return [end - start for start, end in zip(clock.times, clock.times[1:], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=40, help="between two saves")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the program")
    options = parser.parse_args()
    work = f"A checkpoint of {'a tiny model' if options.small else '8 GiB'} in Trainer"
    unsaved = intervals(None, options)
    print_figure(f"{work}: the steps between two", "No saves", unsaved, "s")
    for by in "Trainer", FROM_PYTHON:
        costs = [each - statistics.median(unsaved) for each in intervals(by, options)]
        print_figure(f"{work}: cost", by, costs, "s")


if __name__ == "__main__":
    main()
