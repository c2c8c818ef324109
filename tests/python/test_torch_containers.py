"""`tonnage.torch.to` of batches and state dicts, against `to` of each of their tensors."""

import collections
import dataclasses
import types

import pytest
import torch_support
from hypothesis import given
from hypothesis import strategies as st
from torch_support import FLOATS, Tied, assert_ordinary, assert_same, describe, ours, tensors, torch

device, way_of_moving = torch_support.device, torch_support.way_of_moving

Pair = collections.namedtuple("Pair", "b a")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    b: object
    a: object


class Row(list):
    pass


class Lookup(collections.abc.Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType, Lookup]
SEQUENCES = [list, tuple, Row, collections.deque, collections.UserList]
RECORDS = [Pair, Record, types.SimpleNamespace]


def build(plan, leaf):
    """A plan is a leaf, or a class and the plans of its two parts."""
    if not isinstance(plan, tuple):
        return leaf(plan)
    kind, b, a = plan[0], build(plan[1], leaf), build(plan[2], leaf)
    if kind in RECORDS:
        return kind(b=b, a=a)
    return kind({"b": b, "a": a} if kind in MAPPINGS else [b, a])


def seen(x):
    if isinstance(x, torch.Tensor):
        return describe(x)
    if type(x) in RECORDS:
        return type(x), seen(x.b), seen(x.a)
    if type(x) in MAPPINGS:
        return type(x), [(key, seen(part)) for key, part in x.items()]
    return (type(x), [seen(part) for part in x]) if type(x) in SEQUENCES else x


def plans_of(parts):
    return st.tuples(st.sampled_from(MAPPINGS + SEQUENCES + RECORDS), parts, parts)


LEAVES = tensors() | tensors(FLOATS) | st.sampled_from(["text", 3, None])


@given(
    plan=plans_of(st.recursive(LEAVES, plans_of, max_leaves=3)),
    dtype=st.sampled_from([None, *FLOATS]),
    to_meta=st.booleans(),
    copies=st.booleans(),
)
def test_all_tensors_move_and_all_classes_stay(device, plan, dtype, to_meta, copies):
    place = "meta" if to_meta else device

    def move(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.to(place, dtype if x.is_floating_point() and x.ndim else None, copy=copies)

    batch = build(plan, lambda x: x)
    before = seen(batch)
    assert seen(ours.to(batch, place, dtype, copy=copies)) == seen(build(plan, move))
    assert seen(batch) == before


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict")
def test_an_optimizer_goes_on_counting_its_steps(device):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    optimizer.state[weight]["step"].fill_(301)
    moved = ours.to(optimizer.state_dict(), device, torch.bfloat16)
    assert moved["state"][0]["exp_avg"].dtype == torch.bfloat16
    optimizer.load_state_dict(ours.to(moved, "cpu"))
    optimizer.step()
    assert optimizer.state[weight]["step"].item() == 302


def test_a_scalar_that_is_a_view_keeps_its_dtype_too(device):
    whole = torch.tensor([301.0, 2.0])
    moved = ours.to([whole, whole[0], whole[1:]], device, torch.bfloat16, copy=True)
    assert [x.tolist() for x in moved] == [[300, 2], 301, [2]]
    assert moved[2].data_ptr() == moved[0][1].data_ptr()
    assert_ordinary(moved[0])


def test_views_with_gaps_become_tensors_of_their_own(device):
    tokens = torch.rand(2, 4)
    inputs, labels = ours.to((tokens[:, :-1], tokens[:, 1:]), device, torch.float64)
    labels.view(-1).fill_(-100)
    assert_same(inputs.cpu(), tokens[:, :-1].double())


def test_a_memory_format_applies_to_images_alone():
    image, label = ours.to(
        (torch.ones(2, 3, 4, 5), torch.ones(2)), memory_format=torch.channels_last
    )
    assert (image.stride(), label.stride()) == ((60, 1, 15, 3), (1,))


def test_what_has_a_to_of_its_own_is_moved_by_it():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    moved = ours.to({"text": packed, "model": torch.nn.Linear(1, 1)}, "meta")
    for each in moved["text"], ours.to(packed, "meta"):
        assert (type(each), each.data.is_meta, each.batch_sizes.is_cpu) == (
            type(packed),
            True,
            True,
        )
    assert moved["model"].weight.is_meta


def test_rarer_containers_keep_what_makes_them_special():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    x = torch.ones(2)
    batch = Attributes(x=x), collections.defaultdict(list, x=x), x.max(0), {x}, x.shape
    attributes, lists, largest, (only,), shape = ours.to(batch, "meta")
    assert all(each.is_meta for each in (attributes.x, lists["x"], largest.values, only))
    assert (lists["new"], type(shape)) == ([], torch.Size)


def test_what_is_no_container_is_refused():
    with pytest.raises(TypeError, match="not str"):
        ours.to("text", "cpu")


def test_the_batches_and_outputs_of_transformers_move_whole():
    transformers = pytest.importorskip("transformers")
    inner = transformers.BatchFeature({"voice": [torch.rand(4)]})
    batch = transformers.BatchEncoding({"ids": torch.arange(6), "preset": inner}, n_sequences=1)
    output = transformers.modeling_outputs.CausalLMOutput(logits=torch.rand(2))
    moved, moved_output = ours.to((batch, output), "meta", torch.float16)
    assert [type(x) for x in (moved, moved.preset, moved_output)] == [
        type(x) for x in (batch, inner, output)
    ]
    for x in moved.preset.voice[0], moved_output.logits, moved_output["logits"]:
        assert (x.is_meta, x.dtype) == (True, torch.float16)
    assert (moved.ids.is_meta, moved.ids.dtype, moved.n_sequences) == (True, torch.int64, 1)
    assert batch.ids.is_cpu and inner.voice[0].is_cpu and output.logits.is_cpu


def test_to_keeps_a_state_dicts_ties(device):
    state = Tied().state_dict()
    moved = ours.to({"model": state, "step": 3}, device, torch.float16)
    assert (moved["step"], moved["model"]._metadata) == (3, state._metadata)
    moved = moved["model"]
    assert moved["head.weight"].data_ptr() == moved["embed.weight"].data_ptr()
    assert_same(
        moved, {n: (x.half() if x.is_floating_point() else x).to(device) for n, x in state.items()}
    )
    with pytest.raises(TypeError, match="float or complex"):
        ours.to(state, dtype=torch.int8)


def test_to_reaches_and_ties_all_of_a_nested_dict(device):
    w = torch.rand(2)
    moved = ours.to({"a": {"w": w}, "b": [(w.detach(), "text")]}, device, torch.float16)
    assert (moved["b"][0][0].data_ptr(), moved["b"][0][1]) == (moved["a"]["w"].data_ptr(), "text")
    assert_same(moved["a"]["w"], w.half().to(device))
