"""Weights from a Hub that caps each connection, against `hf download`."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.hub import hub_of
from benchmarks.processes import warm_page_cache
from benchmarks.rows import BASELINE, OURS
from ttbundle.runtime.base.files import remove_tree, write_atomic

_BYTES = 2_000_000_000


def download(bench: Bench) -> None:
    """Time both sides for each number of shards."""
    bench.cpu.prepared()
    _compare(bench, "", shards=1, size=1)  # This loads both clients into the page cache.
    for shards in (1, 16):
        if bench.results.wants(name := f"weights-{shards}"):
            _compare(bench, name, shards, _BYTES // shards)


def _compare(bench: Bench, name: str, shards: int, size: int) -> None:
    write_model(bench.scratch / "model", shards, size)
    with hub_of(bench.scratch / "model") as hub:
        env = {**hub.env, "VENV": bench.cpu.venv}  # The Hub's client is among the installed packages.
        ours = replace(bench.cpu, work=bench.scratch / "download", extra_env=env)
        for side in bench.in_turn(OURS, BASELINE):
            ours.write_recipe(hub.spec_table)
            warm_page_cache()
            sample = ours.prepare_weights() if side == OURS else hub.hf_download(ours.work / "hf")
            bench.results.add(name, side, sample)
            remove_tree(ours.work)
    remove_tree(hub.folder)


def write_model(folder: Path, shards: int, size: int) -> None:
    """Write a model whose shards each hold one tensor of `size` zeros. They take no room on disk."""
    names = {f"layer{n}.weight": f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)}
    for name, content in {
        "config.json": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
        "tokenizer.json": {"model": {}},
        "model.safetensors.index.json": {"weight_map": names},
    }.items():
        write_atomic(folder / name, json.dumps(content).encode())
    for tensor, name in names.items():
        header = json.dumps({tensor: {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
        (folder / name).write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(folder / name, 8 + len(header) + size)
