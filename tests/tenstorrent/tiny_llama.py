"""Run in a bundle: write a two-layer random Llama, and print prompts with torch's greedy tokens for each."""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 6
# With this lead of the best logit at every step, rounding to bfloat16 cannot change a token.
MARGIN = 0.3


def clear_case(model, length):
    while True:
        text = torch.randint(3, 512, (length,)).tolist()
        for _ in range(STEPS):
            best = model(torch.tensor([text])).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < MARGIN:
                break
            text.append(int(best.indices[0]))
        else:
            return text[:length], text[length:]


folder, tokenizer = map(Path, sys.argv[1:])
torch.set_num_threads(1)
torch.manual_seed(0)
# The heads are grouped as SmolLM2's. Wide weights make attention sharp, so a wrong cache changes the tokens.
heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64}
sizes = {"vocab_size": 512, "hidden_size": 384, "intermediate_size": 256, "num_hidden_layers": 2}
LlamaForCausalLM(LlamaConfig(**heads, **sizes, initializer_range=0.08)).bfloat16().save_pretrained(folder)
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copyfile(tokenizer / name, folder / name)
reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
torch.manual_seed(0)
# The longer prompt crosses from one block of the KV cache into the next as it decodes.
print(json.dumps([clear_case(reference, length) for length in (5, 62)]))
