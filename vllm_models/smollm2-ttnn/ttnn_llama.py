"""A Llama that computes on Tenstorrent chips, as an adapter for Tenstorrent's vLLM plugin.

Every layer runs in ttnn. The host only prepares the rotary angles and samples from the logits.
On two chips, each holds half of the MLP's wide weights and half of the vocabulary. Both compute
the whole attention, because SmolLM2's three key heads do not divide by two.

The adapter remembers nothing about a request. vLLM lends each one some blocks of the KV cache, and names
them in a page table at every call. That is why requests can come, go, change rows and be preempted.
"""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import ttnn
from transformers import LlamaForCausalLM

TILE = 32  # The chip computes on tiles of 32 by 32 numbers.


class Layer(NamedTuple):
    """These are the weights of one decoder layer, on the device."""

    attention_norm: ttnn.Tensor
    qkv: ttnn.Tensor
    out: ttnn.Tensor
    mlp_norm: ttnn.Tensor
    gate: ttnn.Tensor
    up: ttnn.Tensor
    down: ttnn.Tensor


class Pages(NamedTuple):
    """This is one layer's KV cache. Both tensors have the shape [blocks, heads, block size, head size]."""

    keys: ttnn.Tensor
    values: ttnn.Tensor


# Prefill and decode differ only in this step. It takes q, k and v as [1, heads, rows, head size].
Attend = Callable[[ttnn.Tensor, ttnn.Tensor, ttnn.Tensor, Pages], ttnn.Tensor]


class TtnnLlama:
    """The plugin calls the public methods of this class. The private ones are the model."""

    def __init__(self, model: LlamaForCausalLM, mesh: ttnn.MeshDevice, tensor_cache: Path) -> None:
        self.config, self.mesh, self.tensor_cache = model.config, mesh, tensor_cache
        self.rotary = model.model.rotary_emb
        # ttnn's defaults trade accuracy for speed. These settings keep the answers close to torch's.
        self.precision = ttnn.init_device_compute_kernel_config(
            mesh.arch(), math_fidelity=ttnn.MathFidelity.HiFi4, math_approx_mode=False, fp32_dest_acc_en=True
        )
        self.embedding = self._load("embedding", model.model.embed_tokens.weight, ttnn.ROW_MAJOR_LAYOUT)
        self.layers = [self._load_layer(number, layer) for number, layer in enumerate(model.model.layers)]
        self.final_norm = self._load("final_norm", model.model.norm.weight)
        self.head = self._load("head", model.lm_head.weight.T, split=True)

    @classmethod
    def initialize_vllm_model(
        cls, hf_config: Any, mesh_device: ttnn.MeshDevice, max_batch_size: int, **settings: Any
    ) -> Self:
        """Put the weights on the mesh, which the plugin has opened."""
        model = LlamaForCausalLM.from_pretrained(os.environ["HF_MODEL"], dtype=torch.bfloat16)
        return cls(model.requires_grad_(False), mesh_device, Path(os.environ["TT_CACHE_PATH"]))

    @classmethod
    def get_max_tokens_all_users(cls, max_model_len: int, max_num_seqs: int, **settings: Any) -> int:
        """Say how many tokens the KV cache holds, over all requests."""
        return max_model_len * max_num_seqs

    def allocate_kv_cache(self, shape: tuple[int, ...], dtype: torch.dtype, num_layers: int) -> list[Pages]:
        """Make the KV cache on the device. It comes back as `kv_cache` in both forward methods."""
        blocks, _, block_size, head_size = shape  # The plugin assumes that the chips share out the heads.
        whole = (blocks, self.config.num_key_value_heads, block_size, head_size)

        def zeros() -> ttnn.Tensor:
            return ttnn.zeros(whole, ttnn.bfloat16, ttnn.TILE_LAYOUT, self.mesh)

        return [Pages(zeros(), zeros()) for _ in range(num_layers)]

    def warmup_model_prefill(self, **settings: Any) -> None:
        """Do nothing, so ttnn compiles each kernel at its first use. A tuned model captures traces here."""

    def warmup_model_decode(self, **settings: Any) -> None:
        """Do nothing, as for prefill."""

    def prefill_forward(
        self,
        tokens: torch.Tensor,
        page_table: torch.Tensor,
        kv_cache: list[Pages],
        prompt_lens: Sequence[int],
        **settings: Any,
    ) -> torch.Tensor:
        """Read whole prompts into the KV cache, and return logits as [requests, 1, vocabulary]."""
        prompts = [row[:length] for row, length in zip(tokens, prompt_lens, strict=True)]
        return torch.stack([self._prefill(each, page_table[n], kv_cache) for n, each in enumerate(prompts)])

    def decode_forward(
        self,
        tokens: torch.Tensor,
        page_table: torch.Tensor,
        kv_cache: list[Pages],
        start_pos: torch.Tensor,
        **settings: Any,
    ) -> torch.Tensor:
        """Add one token to every request at once. An unused row has the position -1, which ttnn skips."""
        table, positions = self._send_integers(page_table), self._send_integers(start_pos)
        cores = ttnn.num_cores_to_corerangeset(len(tokens), self.mesh.compute_with_storage_grid_size(), True)
        one_core_each = ttnn.create_sharded_memory_config(
            (TILE, self.config.head_dim),
            cores,
            ttnn.ShardStrategy.HEIGHT,
            use_height_and_width_as_shard_shape=True,
        )

        def attend(q: ttnn.Tensor, k: ttnn.Tensor, v: ttnn.Tensor, pages: Pages) -> ttnn.Tensor:
            # The decode operations want the requests before the heads.
            q, k, v = (ttnn.transpose(each, 1, 2) for each in (q, k, v))
            for cache, new in ((pages.keys, k), (pages.values, v)):
                sharded = ttnn.to_memory_config(new, one_core_each)
                ttnn.experimental.paged_update_cache(
                    cache, sharded, update_idxs_tensor=positions, page_table=table
                )
            heads = ttnn.transformer.paged_scaled_dot_product_attention_decode(
                q, *pages, table, cur_pos_tensor=positions, compute_kernel_config=self.precision
            )
            return ttnn.transpose(heads, 1, 2)

        return self._logits(self._run_layers(tokens[:, 0], start_pos, kv_cache, attend))[:, None]

    def _prefill(self, prompt: torch.Tensor, blocks: torch.Tensor, kv_cache: list[Pages]) -> torch.Tensor:
        """Read one prompt, and return the logits that follow its last token."""
        # Each new shape compiles new kernels, so prompts are padded to a power of two.
        rows = max(TILE, 2 ** math.ceil(math.log2(len(prompt))))
        # The rest of the page table may name other requests' blocks. Padding goes to block 0, which is spare.
        block_size = kv_cache[0].keys.shape[2]
        owned = blocks[: math.ceil(len(prompt) / block_size)]
        table = self._send_integers(_pad(owned, math.ceil(rows / block_size))[None])

        def attend(q: ttnn.Tensor, k: ttnn.Tensor, v: ttnn.Tensor, pages: Pages) -> ttnn.Tensor:
            ttnn.experimental.paged_fill_cache(pages.keys, k, table)
            ttnn.experimental.paged_fill_cache(pages.values, v, table)
            return ttnn.transformer.scaled_dot_product_attention(
                q, k, v, is_causal=True, compute_kernel_config=self.precision
            )

        x = self._run_layers(_pad(prompt, rows), torch.arange(rows), kv_cache, attend)
        tile, row = divmod(len(prompt) - 1, TILE)
        return self._logits(x[:, :, tile * TILE : (tile + 1) * TILE, :])[row, None]

    def _run_layers(
        self, tokens: torch.Tensor, positions: torch.Tensor, kv_cache: list[Pages], attend: Attend
    ) -> ttnn.Tensor:
        """Run the model on rows of tokens: those of one prompt, or one from each request."""
        angles = self.rotary(torch.empty(0), positions[None])  # The first argument only gives the dtype.
        cos, sin = (self._send(each[None]) for each in angles)
        ids = self._send_integers(tokens[None], ttnn.uint32)
        x = ttnn.unsqueeze_to_4D(ttnn.embedding(ids, self.embedding, layout=ttnn.TILE_LAYOUT))
        for layer, pages in zip(self.layers, kv_cache, strict=True):
            q, k, v = ttnn.experimental.nlp_create_qkv_heads(
                self._linear(self._norm(x, layer.attention_norm), layer.qkv),
                num_heads=self.config.num_attention_heads,
                num_kv_heads=self.config.num_key_value_heads,
                transpose_k_heads=False,
            )
            q, k = (ttnn.experimental.rotary_embedding_hf(each, cos, sin) for each in (q, k))
            x = x + self._linear(ttnn.experimental.nlp_concat_heads(attend(q, k, v, pages)), layer.out)
            x = x + self._mlp(self._norm(x, layer.mlp_norm), layer)
        return x

    def _mlp(self, x: ttnn.Tensor, layer: Layer) -> ttnn.Tensor:
        hidden = ttnn.silu(self._linear(x, layer.gate)) * self._linear(x, layer.up)
        if self.mesh.get_num_devices() > 1:
            hidden = ttnn.all_gather(hidden, dim=3)  # Each chip sends its columns to the other.
        return self._linear(hidden, layer.down)

    def _logits(self, x: ttnn.Tensor) -> torch.Tensor:
        """Score the vocabulary for each row, and join the chips' shares on the host."""
        shares = self._linear(self._norm(x, self.final_norm), self.head)
        return ttnn.to_torch(shares, mesh_composer=ttnn.ConcatMeshToTensor(self.mesh, dim=3))[0, 0].float()

    def _linear(self, x: ttnn.Tensor, weight: ttnn.Tensor) -> ttnn.Tensor:
        return ttnn.linear(x, weight, compute_kernel_config=self.precision)

    def _norm(self, x: ttnn.Tensor, weight: ttnn.Tensor) -> ttnn.Tensor:
        epsilon = self.config.rms_norm_eps
        return ttnn.rms_norm(x, weight=weight, epsilon=epsilon, compute_kernel_config=self.precision)

    def _load_layer(self, number: int, layer: torch.nn.Module) -> Layer:
        """Load one layer. torch keeps a matrix as [outputs, inputs], and ttnn wants its transpose."""
        attention, mlp = layer.self_attn, layer.mlp
        qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        return Layer(
            attention_norm=self._load(f"{number}.attention_norm", layer.input_layernorm.weight),
            qkv=self._load(f"{number}.qkv", qkv.T),
            out=self._load(f"{number}.out", attention.o_proj.weight.T),
            mlp_norm=self._load(f"{number}.mlp_norm", layer.post_attention_layernorm.weight),
            gate=self._load(f"{number}.gate", mlp.gate_proj.weight.T, split=True),
            up=self._load(f"{number}.up", mlp.up_proj.weight.T, split=True),
            down=self._load(f"{number}.down", mlp.down_proj.weight.T),
        )

    def _load(
        self, name: str, weight: torch.Tensor, layout: ttnn.Layout = ttnn.TILE_LAYOUT, split: bool = False
    ) -> ttnn.Tensor:
        """Copy a weight to every chip, or split its columns among them. ttnn converts it only once."""
        mesh = self.mesh
        return ttnn.as_tensor(
            weight.reshape(1, 1, -1, weight.shape[-1]),
            dtype=ttnn.bfloat16,
            layout=layout,
            device=mesh,
            memory_config=ttnn.DRAM_MEMORY_CONFIG,
            mesh_mapper=ttnn.ShardTensorToMesh(mesh, dim=3) if split else ttnn.ReplicateTensorToMesh(mesh),
            cache_file_name=self.tensor_cache / name,
        )

    def _send(self, tensor: torch.Tensor) -> ttnn.Tensor:
        return ttnn.from_torch(tensor, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT).to(self.mesh)

    def _send_integers(self, tensor: torch.Tensor, dtype: ttnn.DataType = ttnn.int32) -> ttnn.Tensor:
        return ttnn.from_torch(tensor.int(), dtype, layout=ttnn.ROW_MAJOR_LAYOUT).to(self.mesh)


def _pad(row: torch.Tensor, length: int) -> torch.Tensor:
    return torch.nn.functional.pad(row, (0, length - len(row)))
