"""An embedding model with a Dense layer gives its own vectors on the real vLLM."""

import json
import math
import shutil
import urllib.request

import pytest
from huggingface_hub import snapshot_download
from support.bundles import run, succeeds, ttbundle, write_spec

pytestmark = pytest.mark.stack
TEXTS = ["The capital of France is Paris.", "A hermetic folder needs nothing from its host."]
# Adds a seeded layer as sentence-transformers stores one, and works out the vectors without vLLM.
ADD_DENSE_LAYER = """
import json, pathlib, sys, torch, transformers
from safetensors.torch import save_file

model, texts = pathlib.Path(sys.argv[1]), sys.argv[2:]
torch.manual_seed(0)
linear = torch.nn.Linear(384, 128)
(model / "2_Dense").mkdir()
save_file({f"linear.{name}": value for name, value in linear.state_dict().items()},
          model / "2_Dense/model.safetensors")
(model / "2_Dense/config.json").write_text(json.dumps(
    {"in_features": 384, "out_features": 128, "bias": True,
     "activation_function": "torch.nn.modules.activation.Tanh"}))
layers = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
(model / "modules.json").write_text(json.dumps(
    [{"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
     for n, (kind, path) in enumerate(layers.items())]))
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
encoder = transformers.AutoModel.from_pretrained(model)
means = (encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts)
print(json.dumps([linear(mean).tanh().tolist() for mean in means]))
"""


def cosine(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True)) / math.hypot(*first) / math.hypot(*second)


def test_an_embedding_model_with_a_dense_layer_gives_its_own_vectors(tmp_path):
    model, bundle = tmp_path / "model", tmp_path / "embed"
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    shutil.copytree(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted), model)
    spec = write_spec(tmp_path, 'name = "embed"\n[weights]\npath = "model"\n[target]\nkind = "cpu"\n')
    succeeds(ttbundle("build", spec, "-o", bundle, "--install"))
    made = succeeds(run(bundle / "venv/bin/python", "-B", "-c", ADD_DENSE_LAYER, model, *TEXTS))
    succeeds(ttbundle("build", spec, "-o", bundle))
    try:
        port = json.loads(succeeds(run(bundle / "run.sh", "--detach", "--json", "--port", 0)).stdout)["port"]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/embeddings",
            json.dumps({"input": TEXTS}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            served = [row["embedding"] for row in json.load(reply)["data"]]
    finally:
        run(bundle / "run.sh", "--stop", "--force")
    cosines = [cosine(*pair) for pair in zip(served, json.loads(made.stdout), strict=True)]
    assert min(cosines) > 0.999
    shutil.rmtree(bundle)
