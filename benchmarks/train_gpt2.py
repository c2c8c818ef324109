"""Train GPT-2 on PyTorch's allocator and on Tonnage's, and compare losses, time and memory."""

import concurrent.futures
import multiprocessing
import os
import random
import statistics
import time
from typing import NamedTuple

import tonnage as tn
import tonnage.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 24
BATCH = 8


class Run(NamedTuple):
    losses: list[float]
    first_seconds: float
    warm_seconds: float
    reserved_bytes: int


def train(allocator: str, lengths: list[int]) -> Run:
    """Makes three passes over batches of random tokens with those lengths."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic algorithms need it.
    if allocator == "Tonnage":
        tn.torch.use_allocator()
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    config = GPT2Config(loss_type="ForCausalLM")
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)
        batches = [torch.randint(config.vocab_size, (BATCH, length)) for length in lengths]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    losses, times = [], []
    for _ in range(3):
        start = time.perf_counter()
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        times.append((time.perf_counter() - start) / len(batches))
    if allocator == "Tonnage":
        reserved = tn.memory_usage("cuda").peak_reserved_bytes
    else:
        reserved = torch.cuda.max_memory_reserved()
    return Run(losses, times[0], statistics.mean(times[1:]), reserved)


def in_a_new_process(allocator: str, lengths: list[int]) -> Run:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(train, allocator, lengths).result()


def main() -> None:
    varied = random.Random(0).choices(range(128, 1025, 32), k=STEPS)
    for title, lengths in ("128 to 1024 tokens", varied), ("1024 tokens", [1024] * STEPS):
        print(f"Batches of {BATCH} times {title}")
        runs = [(name, in_a_new_process(name, lengths)) for name in ("PyTorch", "Tonnage") * 2]
        for name, run in runs:
            print(
                f"  {name}: {1e3 * run.warm_seconds:.2f} ms a step "
                f"({1e3 * run.first_seconds:.1f} in the first pass), "
                f"{run.reserved_bytes / 2**30:.2f} GiB reserved, "
                f"loss {run.losses[0]:.6f} to {run.losses[-1]:.6f}"
            )
        if any(run.losses != runs[0][1].losses for _, run in runs):
            raise SystemExit("the losses differ")


if __name__ == "__main__":
    main()
