"""The lazy tensors that transformers gets, against ordinary ones."""

import contextlib

import pretrained_support
import pytest
import tonnage as tn
import torch_support
from torch_support import assert_same, ours, torch

lazy = pytest.importorskip("tonnage.torch._lazy")
device, reads = torch_support.device, pretrained_support.reads

REARRANGING = {
    "itself": lambda a, b: a,
    "transposed": lambda a, b: a.transpose(0, 1).contiguous(),
    "chunk": lambda a, b: a.chunk(3, dim=1)[2].contiguous(),
    "split": lambda a, b: a.split([1, 3])[1].clone(),
    "unbind": lambda a, b: a.unbind(1)[4],
    "steps": lambda a, b: a[1:, ::2, None],
    "expanded": lambda a, b: a[:1].expand(3, 6),
    "heads": lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "stack": lambda a, b: torch.stack([a, b, a], dim=-1),
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "part of a join": lambda a, b: torch.cat([a, b.T.reshape(4, 6)]).flatten()[7:41],
    "rows": lambda a, b: a[torch.tensor([2, 3, 0, 1], device=a.device)],
    "columns": lambda a, b: a[:, torch.tensor([5, 0, 1, 0])],
    "cast": lambda a, b: a.double().T.to(torch.bfloat16),
    "new shape in place": lambda a, b: a.clone().t_().unsqueeze_(0),
}


def write_through_a_view(a, b):
    before, row = a.clone(), a[1]
    a.T[2].copy_(b[:, 0])
    row += 1
    return torch.stack([before, a])


def set_data(a, b):
    parameter = torch.nn.Parameter(a)
    parameter.data = torch.nn.functional.pad(parameter.data, (0, 1))
    return parameter.detach()


COMPUTING = {
    "arithmetic": lambda a, b: a.T * 2 - b.T,
    "two roundings": lambda a, b: a.bfloat16().float(),
    "integers": lambda a, b: a.to(torch.int32),
    "bits": lambda a, b: a.view(torch.int32),
    "with an ordinary tensor": lambda a, b: torch.cat([a, torch.ones(1, 6, device=a.device)]),
    "two dtypes": lambda a, b: torch.cat([a.half(), b]),
    "from the end": lambda a, b: a[torch.tensor([-1, 0])],
    "mask": lambda a, b: a[b > 0],
    "list": lambda a, b: torch.tensor(a.tolist()),
    "numpy": lambda a, b: torch.from_numpy(a.cpu().numpy()),
    "out": lambda a, b: torch.neg(b, out=a),
    "write through a view": write_through_a_view,
    "set data": set_data,
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", REARRANGING | COMPUTING)
def test_only_an_operation_that_computes_reads(tmp_path, reads, device, name, mode):
    operation = (REARRANGING | COMPUTING)[name]
    stored = {"a": 9 * torch.randn(4, 6), "b": torch.randn(4, 6)}
    ours.save_file(stored, tmp_path / "a.safetensors")
    checkpoint, place = tn.open(tmp_path / "a.safetensors"), torch.device(device)
    with mode():
        infos = [checkpoint.tensors[each] for each in stored]
        result = operation(*(lazy.Lazy.stored(checkpoint, x, torch.float32, place) for x in infos))
        assert bool(reads) == (name in COMPUTING)
        expected = operation(*(x.to(device) for x in stored.values()))
        assert_same(result.read() if isinstance(result, lazy.Lazy) else result, expected)
