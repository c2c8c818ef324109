"""Gives a module its streamed weights for the length of its call.

The module's `forward` runs with real tensors in the place of its own stand-ins, so any kernel can
take them. Packed weights stay stand-ins, so that only what is used gets decoded, and so do all
weights of a call that a backward pass may follow.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .gradients import wants_gradients, without_backward
from .stand_ins import StandIn, as_plain_tensors
from .supply import Supply, refuse, without_autocast_cache
from .weights import Holder


class _Lent(torch.nn.Parameter):
    """A weight within its module's call. A write through its `data` counts like any other."""

    _stand_in: StandIn

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if (other.dtype, other.device) != (self.dtype, self.device) or not self.is_set_to(other):
            refuse("a weight's data can't be replaced")


class Forward:
    """Takes the place of a module's `forward`."""

    def __init__(
        self, module: torch.nn.Module, supply: Supply, places: Sequence[tuple[Holder, StandIn]]
    ) -> None:
        forward = module.forward
        functools.update_wrapper(self, forward, updated=())  # `generate` reads the signature.
        self._module, self._forward, self._supply, self._places = module, forward, supply, places
        self._numbers = list(dict.fromkeys(x._number for _, x in places))
        # PyTorch's own modules count every write, unless a method of theirs has been replaced.
        code = type(module), forward, *filter(callable, vars(module).values())
        homes = (getattr(each, "__module__", None) or "" for each in code)
        is_expert = all(x._weight.expert_layer is not None for _, x in places)
        self._is_plain_expert = is_expert and type(module) is torch.nn.Linear
        self._is_watched = not all(home.startswith("torch.nn.modules.") for home in homes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A graph would keep one copy of each weight.
            return torch.compiler.disable(Forward.__call__)(self, *args, **kwargs)
        if self._supply.is_closed:  # Another library has wrapped it since, and still calls it.
            return self._forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            if (
                self._is_plain_expert and len(args) == 1 and not args[0].numel()
            ):  # No token chose it.
                return args[0].new_empty((*args[0].shape[:-1], self._module.out_features))
            return self._call(args, kwargs)
        with as_plain_tensors():
            asked = [x._weight.name for _, x in self._places if x.requires_grad]
            trains = wants_gradients((args, kwargs)) or any(
                x.requires_grad for x in self._module.parameters()
            )
        if not asked:
            return self._forward(*args, **kwargs) if trains else self._call(args, kwargs)
        with torch.no_grad():  # Its backward pass could only fail, so it needs no graph.
            result = self._call(args, kwargs)
        return without_backward(result, asked[0])

    def _call(self, args: Any, kwargs: Any) -> Any:
        with (
            without_autocast_cache(),
            self._supply.lending(self._numbers, self._is_watched) as lent,
        ):
            # A parameter that has been replaced, before the call or within it, is left alone.
            places = [
                (at, x) for at, x in self._places if at.table.get(at.key) is x and not x._casts
            ]
            try:
                with as_plain_tensors():
                    for at, x in places:
                        at.table[at.key] = _Lent(lent[x._number], x.requires_grad)
                        vars(at.table[at.key]).update(vars(at.original), _stand_in=x)
                return self._forward(*args, **kwargs)
            finally:
                for at, _ in places:  # The call may have tied or swapped them.
                    if hasattr(at.table.get(at.key), "_stand_in"):
                        at.table[at.key] = at.table[at.key]._stand_in

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy of a module has ordinary tensors, and its own `forward`."""
        return copy.deepcopy(self._forward, memo)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("a module can't be saved or copied")
