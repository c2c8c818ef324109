"""Loads that the ranks of a process group share."""

import json

import numpy as np
import pytest
from support import run
from torch_support import torch

theirs = pytest.importorskip("safetensors.torch")


RANKS = """
    import json, multiprocessing, os, sys
    from pathlib import Path
    import pytest, safetensors.torch, torch, torch.distributed as dist
    import tonnage.torch

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def work(rank, folder, engine, device, ranks):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(engine, f"file://{folder}/meeting", rank=rank, world_size=ranks)
        path, group = folder / "a.safetensors", dist.group.WORLD
        expected = {name: x.to(device) for name, x in safetensors.torch.load_file(path).items()}
        tonnage.torch.load_file(path, device, group=group)  # The first call also imports.
        before = bytes_read()
        loaded = tonnage.torch.load_file(path, device, dtype="bfloat16", group=group)
        report = {"read": bytes_read() - before}
        narrow = {n: x.bfloat16() if x.is_floating_point() else x for n, x in expected.items()}
        torch.testing.assert_close(loaded, narrow, rtol=0, atol=0)

        model = torch.nn.Conv2d(300, 1001, 2).to(device, memory_format=torch.channels_last)
        tonnage.torch.load_model(model, path, strict=False, group=group)
        assert torch.equal(model.weight, expected["weight"])
        model = torch.nn.Conv2d(300, 1001, 2, bias=False, device="meta")
        tonnage.torch.load_model(model, path, strict=False, device=device, group=group)
        assert torch.equal(model.weight, expected["weight"])
        # Only the last rank's share holds the large value, and the only one that doesn't vanish.
        with pytest.raises(ValueError, match="overflow float16"):
            tonnage.torch.load_file(folder / "large.safetensors", device, dtype="fp16", group=group)
        tonnage.torch.load_file(folder / "tiny.safetensors", device, dtype="fp16", group=group)
        with pytest.raises(Exception, match="CRC is wrong|rank 0 couldn't read"):
            tonnage.torch.load_model(torch.nn.Embedding(1000, 1000), folder / "a.npz", group=group)
        first = dist.new_group([0])
        if rank:
            with pytest.raises(ValueError, match="not in the group"):
                tonnage.torch.load_file(path, device, group=first)
        try:
            tonnage.torch.load_file(path if rank else folder / "absent", device, group=group)
        except Exception as error:
            report["error"] = f"{type(error).__name__}: {error}"
        (folder / f"{rank}.json").write_text(json.dumps(report))
        dist.destroy_process_group()

    if __name__ == "__main__":
        ranks = int(sys.argv[4])
        arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3], ranks
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
"""


@pytest.mark.parametrize(
    ("engine", "place", "ranks"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 3, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),  # It takes one rank for each GPU.
    ],
)
def test_ranks_read_each_byte_once_and_all_get_the_whole(tmp_path, engine, place, ranks):
    tensors = {
        "weight": torch.rand(1001, 300, 2, 2),
        "wide": torch.rand(1, 100_001),
        "steps": torch.arange(7),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
    }
    theirs.save_file(tensors, tmp_path / "a.safetensors")
    for name, last in ("large", 1e5), ("tiny", 1.0):
        values = torch.cat([torch.full([999], 1e-30), torch.tensor([last])])
        theirs.save_file({"x": values}, tmp_path / f"{name}.safetensors")
    np.savez(archive := tmp_path / "a.npz", weight=np.ones((1000, 1000), "float32"))
    archive.write_bytes(archive.read_bytes().replace(b"\x80?", b"\x81?", 1))
    run(tmp_path, RANKS, tmp_path, engine, place, ranks)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    share = (tmp_path / "a.safetensors").stat().st_size / ranks
    assert [report["read"] for report in reports] == pytest.approx([share] * ranks, rel=0.02)
    assert reports[0]["error"].startswith("FileNotFoundError")
    assert all("rank 0 couldn't read its share" in report["error"] for report in reports[1:])
