"""The smallest adapter for Tenstorrent's vLLM plugin: every method that the plugin calls, and no kernel.

The arithmetic is done by transformers on the host, so its answers are right even on a mock mesh.
A real model keeps these methods, and does their work with ttnn on `mesh_device`.
"""

import os

import torch


class HostLlama:
    def __init__(self, model):
        self.model = model
        # A request keeps its first KV block while it runs, so that block's number tells requests apart.
        self.past = {}

    @classmethod
    def initialize_vllm_model(cls, hf_config, mesh_device, max_batch_size, **settings):
        """Load the weights. The mesh is open by now. Keep converted tensors under TT_CACHE_PATH."""
        from transformers import LlamaForCausalLM

        print(f"HostLlama is on a {tuple(mesh_device.shape)} mesh", flush=True)
        return cls(LlamaForCausalLM.from_pretrained(os.environ["HF_MODEL"], dtype=torch.float32))

    @classmethod
    def get_max_tokens_all_users(cls, max_model_len, max_num_seqs, **settings):
        """How many tokens the KV cache holds, over all requests."""
        return max_model_len * max_num_seqs

    def allocate_kv_cache(self, shape, dtype, num_layers):
        """What this returns comes back as `kv_cache` in both forward methods."""
        return []

    def warmup_model_prefill(self, **settings):
        """Compile the kernels and capture the traces for prompts."""

    def warmup_model_decode(self, **settings):
        """The same for single steps."""

    def prefill_forward(self, tokens, page_table, prompt_lens, **settings):
        """Read whole prompts, padded to one length. Returns logits of shape [batch, 1, vocabulary]."""
        rows = zip(tokens, page_table[:, 0].tolist(), prompt_lens, strict=False)
        return torch.stack([self._advance(block, row[:length], None) for row, block, length in rows])

    def decode_forward(self, tokens, page_table, start_pos, **settings):
        """Add one token to each request. The batch is padded with rows whose position is -1."""
        logits = torch.zeros(len(tokens), 1, self.model.config.vocab_size)
        for row, block in enumerate(page_table[:, 0].tolist()):
            if start_pos[row] >= 0:
                logits[row] = self._advance(block, tokens[row], self.past[block])
        return logits

    @torch.no_grad()
    def _advance(self, block, tokens, past):
        output = self.model(tokens.long()[None], past_key_values=past, use_cache=True, logits_to_keep=1)
        self.past[block] = output.past_key_values
        return output.logits[0]
