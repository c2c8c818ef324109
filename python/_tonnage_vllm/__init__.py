"""The entry point that gives vLLM `--load-format tonnage`.

Every vLLM process runs this, whatever its load format. So it lies outside the package `tonnage`,
whose import loads a shared library, and it imports no part of vLLM either: it waits until vLLM
does. `tonnage.vllm` is imported only once the format is asked for.
"""

import functools
import logging
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

FORMAT = "tonnage"


def _add_loader(loaders: Any) -> None:
    class TonnageLoader(loaders.BaseModelLoader):
        def __new__(cls, load_config: Any) -> Any:
            from tonnage.vllm._loader import Loader

            return Loader(load_config)

    loaders.register_model_loader(FORMAT)(TonnageLoader)


def _add_buckets(arg_utils: Any) -> None:
    """vLLM keeps s3:// for its own loaders, and has no hook before it reads a model's config."""
    original = arg_utils.EngineArgs.create_model_config

    @functools.wraps(original)
    def create_model_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if str(getattr(self, "load_format", "")).lower() == FORMAT:
            from tonnage.vllm._loader import mirror_buckets

            mirror_buckets(self)
        return original(self, *args, **kwargs)

    arg_utils.EngineArgs.create_model_config = create_model_config


class _AfterImport:
    """An import hook that extends one module of vLLM as soon as that has been imported."""

    def __init__(self, name: str, extend: Callable[[Any], None]) -> None:
        self._name, self._extend = name, extend

    def install(self) -> None:
        if self._name in sys.modules:
            self._try(sys.modules[self._name])
        else:
            sys.meta_path.insert(0, self)

    def _try(self, module: Any) -> None:
        try:
            self._extend(module)
        except Exception as error:  # A vLLM that has changed must still serve its own formats.
            logging.getLogger("vllm.plugins").warning(
                "--load-format %s doesn't fit this release of vLLM: %r", FORMAT, error
            )

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        if (spec := next(filter(None, specs), None)) and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # An archive's modules share one loader.
                    self._try(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@functools.cache
def register() -> None:
    """vLLM may call this more than once."""
    _AfterImport("vllm.model_executor.model_loader", _add_loader).install()
    _AfterImport("vllm.engine.arg_utils", _add_buckets).install()
