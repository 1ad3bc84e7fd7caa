"""Five kinds of model by their Hub names, and a LoRA adapter, on real vLLM. It takes several minutes."""

import json
import os
import random
import shutil
import struct

import pytest
from support.bundles import clean_env, offline_env, run, succeeds, ttbundle, write_spec

from ttbundle.runtime.base.http import request
from ttbundle.runtime.engine.tasks import CHAT, TASKS

pytestmark = [
    pytest.mark.stack,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not os.environ.get("TTBUNDLE_TEST_TASKS"), reason="set TTBUNDLE_TEST_TASKS=1 to run it"
    ),
]
MODELS = {
    "transcription": "openai/whisper-tiny",
    "completion": "distilbert/distilgpt2",
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "reranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.mark.parametrize("task", MODELS)
def test_a_model_by_name_prints_a_request_that_works_and_passes_smoke(cpu_bundle, tmp_path, runtime, task):
    env = clean_env(TTBUNDLE_RUNTIME_DIR=runtime, VENV=cpu_bundle / "venv", VLLM_API_KEY="test-key-0123")
    bundle = tmp_path / MODELS[task].partition("/")[2].lower()
    try:
        said = succeeds(
            ttbundle("serve", MODELS[task], "--detach", "--port", 0, env=env, cwd=tmp_path)
        ).stdout
        pasted = said[said.index("curl ") : said.index("Its log:")]
        answer = succeeds(run("bash", "-c", pasted, env=env)).stdout
        print(said, answer[:300])
        assert TASKS[task].read(json.loads(answer))
        (status,) = json.loads(succeeds(ttbundle("status", bundle, "--json", env=env)).stdout)
        assert status["task"] == task and f'task = "{task}"' in (bundle / "bundle.toml").read_text()
        assert (bundle / "venv").exists() == (task == "transcription")
        print(succeeds(ttbundle("smoke", bundle, env=env)).stderr)

        # The catalog's bundle names no task, as no released one does, so the server must tell it.
        plan = json.loads((bundle / ".ttbundle/plan.json").read_text())
        (bundle / ".ttbundle/plan.json").write_text(json.dumps(plan | {"task": None}))
        found = succeeds(ttbundle("smoke", bundle, "--url", status["url"], "--json", env=env))
        assert json.loads(found.stdout)["server"]["task"] == task
    finally:
        ttbundle("stop", bundle, "--force", env=env)


def write_seeded_adapter(folder, layers=30, width=576, rank=24):
    seeded, header, data = random.Random(0), {}, bytearray()
    for layer in range(layers):
        for half, shape in {"A": [rank, width], "B": [width, rank]}.items():
            values = struct.pack(f"<{rank * width}f", *(seeded.gauss(0, 0.4) for _ in range(rank * width)))
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data + values)]}
            data += values
    folder.mkdir()
    head = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_an_unpacked_adapter_answers_differently_under_its_name_with_no_network(tmp_path, runtime):
    built, archive, unpacked = tmp_path / "built", tmp_path / "a.tar.zst", tmp_path / "un, packed"
    write_seeded_adapter(tmp_path / "seeded")
    spec = write_spec(tmp_path, 'extends = "smollm2"\nserve.max_model_len = 512\nlora.tuned = "./seeded"')
    succeeds(ttbundle("build", spec, "-o", built, "--install"))
    succeeds(ttbundle("pack", built, "--weights", "-o", archive))
    shutil.rmtree(built)
    shutil.rmtree(tmp_path / "seeded")

    empty = {"HF_HOME": tmp_path / "hf", "TTBUNDLE_CACHE_DIR": tmp_path / "store"}
    env = offline_env(TTBUNDLE_RUNTIME_DIR=runtime, **empty)
    succeeds(ttbundle("unpack", archive, "-o", unpacked, env=env))

    def answer(url, model):
        fields = {"model": model, "temperature": 0, "max_tokens": 16, **CHAT.example}
        with request(url + CHAT.route, fields) as response:
            return CHAT.read(json.load(response))

    try:
        started = succeeds(run(unpacked / "run.sh", "--detach", "--json", "--port", 0, env=env))
        base, tuned, again = (
            answer(json.loads(started.stdout)["url"], m) for m in ("smollm2", "tuned", "smollm2")
        )
    finally:
        run(unpacked / "run.sh", "--stop", "--force", env=env)
    print(repr(base), repr(tuned))
    assert "Paris" in base and base == again != tuned
    archive.unlink()
    shutil.rmtree(unpacked)
