"""The loader behind `--load-format tonnage`. vLLM's private names stand in this module alone.

It is vLLM's default loader with another way to read the files. So vLLM still downloads from the
hub, chooses among a folder's files, adds secondary weights, decodes quantised ones, and checks that
every parameter was filled.
"""

import copy
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.model_loader import default_loader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import _natural_sort_key

from .. import Remote, trim
from . import _mirror, _weights

_TESTED = "0.32"
"""pyproject.toml allows the same release."""
_REMOTE_OPTIONS = ("endpoint", "region", "credentials", "connections", "retries", "timeout")
_OWN_OPTIONS = ("enable_weights_track",)

logger = init_logger("vllm.tonnage")  # vLLM shows only the loggers under its own.

if not re.match(rf"{re.escape(_TESTED)}\b", vllm.__version__):
    logger.warning("Tonnage is tested with vLLM %s, not %s", _TESTED, vllm.__version__)


def _remote_of(options: Mapping[str, Any]) -> Remote:
    """Checks `--model-loader-extra-config`, and gives the part of it that is for buckets."""
    if unknown := sorted(set(options) - {*_REMOTE_OPTIONS, *_OWN_OPTIONS}):
        known = ", ".join((*_REMOTE_OPTIONS, *_OWN_OPTIONS))
        raise ValueError(f"--load-format tonnage has no option {unknown[0]!r}; it takes {known}")
    return Remote(**{name: options[name] for name in _REMOTE_OPTIONS if name in options})


def mirror_buckets(args: Any) -> None:
    """Replaces each s3:// name in vLLM's EngineArgs with a mirror's path."""
    remote = _remote_of(args.model_loader_extra_config)
    cache = args.download_dir or vllm.envs.VLLM_CACHE_ROOT
    mirrors: dict[str, str] = {}

    def local(name: Any) -> Any:
        if not (isinstance(name, str) and name.lower().startswith("s3://")):
            return name
        if name not in mirrors:
            mirrors[name] = _mirror.mirror(name, remote, cache)
        return mirrors[name]

    if local(args.model) != args.model:
        args.served_model_name = args.served_model_name or args.model
    for field in "model", "tokenizer", "hf_config_path":
        setattr(args, field, local(getattr(args, field)))
    if (draft := args.speculative_config) and "model" in draft:
        args.speculative_config = {**draft, "model": local(draft["model"])}


class Loader(default_loader.DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        options = load_config.model_loader_extra_config
        self._remote = _remote_of(options)
        self._device = torch.device("cpu")
        config = copy.copy(load_config)
        config.load_format = "auto"
        config.model_loader_extra_config = {x: options[x] for x in _OWN_OPTIONS if x in options}
        super().__init__(config)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        self._device = _weights.device_of(model)
        yield from super().get_all_weights(model_config, model)
        trim(self._device)  # vLLM takes the memory that is free after the load for its KV cache.

    def _reason_for_default(self, url: str | None) -> str | None:
        """Why vLLM's own reader must read a source, if it must."""
        if strategy := self.load_config.safetensors_load_strategy:
            if url:
                raise ValueError(f"{url}: the strategy {strategy!r} needs local files")
            return f"the strategy {strategy!r} is its own"
        is_split = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if is_split and not url:
            return "it maps the files, so each rank reads only its slices"
        return None

    def _files_of(self, source: Any) -> list[str]:
        """The default loader's files, in its order."""
        folder, files, are_safetensors, index = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if are_safetensors and (prefixes := self._encoder_only_lm_prefixes):
            files = default_loader.filter_mm_encoder_only_safetensors_files(
                files, folder, index, prefixes, weights_mapper=self._encoder_only_weights_mapper
            )
            if not files:
                raise RuntimeError(f"{source.model_or_path} has no weights for --mm-encoder-only")
        return sorted(files, key=_natural_sort_key)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        url = _mirror.origin_of(source.model_or_path)
        if reason := self._reason_for_default(url):
            logger.info("vLLM's default loader reads %s: %s", source.model_or_path, reason)
            yield from super()._get_weights_iterator(source)
            return
        paths = self._files_of(source)
        if url:
            paths = [url + str(Path(x).relative_to(source.model_or_path)) for x in paths]

        def is_wanted(name: str) -> bool:
            if not paths[0].endswith(".safetensors"):
                return True
            is_unused = source.is_unused_weight and source.is_unused_weight(name)
            return not (is_unused or should_skip_weight(name, self.local_expert_ids))

        logger.info("Tonnage reads %s for %s", url or source.model_or_path, self._device)
        self.counter_before_loading_weights: float = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        for name, tensor in _weights.stream(paths, self._device, is_wanted, self._remote):
            yield source.prefix + name, tensor
