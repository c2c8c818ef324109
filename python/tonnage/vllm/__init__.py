"""Tonnage for vLLM: `vllm serve MODEL --load-format tonnage`, or `LLM(..., load_format="tonnage")`.

There is nothing to import, as vLLM finds the loader through the entry point in `_tonnage_vllm`.
"""
