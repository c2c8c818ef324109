"""from_pretrained of a GGUF file and of a mixture of experts, beside transformers' own.

Each is the first load in its process, which has started CUDA and imported the model's class.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from figures import FROM_PYTHON, print_figure
from model_files import GGUF_FILE
from model_steps import ROUNDING, check, passes
from seeded_models import empty_language_model, experts_config, seeded_weight, shapes_of
from tonnage.transformers import from_pretrained
from trial import Trial
from with_torch import DEVICE, clock


def measure(
    trial: Trial, work: str, cls: Any, folder: Path, verify: Callable[[Any], None], **options: Any
) -> None:
    """A trial of ours has Tonnage load, and one of the rivals has transformers load."""
    start = clock()
    if trial.ours:
        model = from_pretrained(cls, folder, DEVICE, torch.bfloat16, **options)
    else:
        options.pop("dequantize", None)
        model = cls.from_pretrained(folder, device_map=DEVICE, dtype=torch.bfloat16, **options)
    seconds = clock() - start
    verify(model)
    print_figure(work, FROM_PYTHON if trial.ours else "transformers", [seconds], "s")


def llama(trial: Trial) -> None:
    cls, folder = transformers.LlamaForCausalLM, trial.inputs / "llama_q4_k_m"
    work = "from_pretrained of Llama from Q4_K_M"

    def verify(model: Any) -> None:
        plain = from_pretrained(
            cls, folder, DEVICE, torch.bfloat16, gguf_file=GGUF_FILE, dequantize=True
        )
        check(passes(model, 4)(0), passes(plain, 4)(0), 0 if trial.ours else ROUNDING, work)

    measure(trial, work, cls, folder, verify, gguf_file=GGUF_FILE, dequantize="on_use")


def experts(trial: Trial) -> None:
    work = "from_pretrained of Experts"

    def verify(model: Any) -> None:
        shapes = shapes_of(empty_language_model(experts_config(trial.small)))
        for name in shapes:
            check(model.get_parameter(name).detach(), seeded_weight(name, shapes), 0, name)

    measure(trial, work, transformers.Qwen3MoeForCausalLM, trial.inputs / "experts", verify)
