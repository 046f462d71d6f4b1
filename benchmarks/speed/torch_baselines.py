"""The papers' ConvGRU and Transformer in plain PyTorch, as baselines."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _make_reflect_conv(channels: int, filters: int) -> nn.Conv2d:
    return nn.Conv2d(channels, filters, 3, padding=1, padding_mode="reflect", bias=False)


class ConvGRUCell(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.gates = _make_reflect_conv(channels + filters, 2 * filters)
        self.gate_norm = nn.GroupNorm(2, 2 * filters, eps=1e-12)
        self.candidate = _make_reflect_conv(channels + filters, filters)
        self.candidate_norm = nn.GroupNorm(1, filters, eps=1e-12)

    def forward(self, image: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        reset, update = self.gate_norm(self.gates(torch.cat([image, state], 1))).sigmoid().chunk(2, 1)
        candidate = self.candidate_norm(self.candidate(torch.cat([image, reset * state], 1))).tanh()
        return (update * state + (1 - update) * candidate).to(state.dtype)


class ConvGRU(nn.Module):
    """Maps `(batch, dates, channels, rows, columns)` to logits. One cell reads the dates forwards, then backwards."""

    def __init__(self, channels: int, filters: int, classes: int) -> None:
        super().__init__()
        self.filters = filters
        self.cell = ConvGRUCell(channels, filters)
        self.head = nn.Sequential(
            _make_reflect_conv(2 * filters, classes), nn.BatchNorm2d(classes, eps=1e-3), nn.LeakyReLU(0.2)
        )

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        images, states = series.unbind(1), []
        for ordered in (images, images[::-1]):
            state = torch.zeros_like(images[0][:, :1]).repeat(1, self.filters, 1, 1)
            for image in ordered:
                state = self.cell(image, state)
            states.append(state)
        return self.head(torch.cat(states, 1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        inner = width // heads * heads
        self.project, self.merge = nn.Linear(width, 3 * inner), nn.Linear(inner, width)
        self.attention_norm = nn.LayerNorm(width)
        self.dense = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
        self.dense_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.262039)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.project(steps).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, dropout_p=0.1 * self.training)
        steps = self.attention_norm(steps + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        return self.dense_norm(steps + self.dropout(self.dense(steps)))


class Transformer(nn.Module):
    """Maps `(batch, dates, bands)` to logits, for up to 512 dates."""

    positions: torch.Tensor

    def __init__(self, bands: int, classes: int, width: int = 128, heads: int = 3, layers: int = 3) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.LayerNorm(bands), nn.Linear(bands, width), nn.LayerNorm(width))
        channels = torch.arange(width)
        angles = torch.arange(1, 513)[:, None] * 10_000 ** -(channels // 2 * 2 / width)
        self.register_buffer("positions", torch.where(channels % 2 == 0, angles.sin(), angles.cos()))
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.classes = nn.Linear(width, classes, bias=False)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        steps = self.embed(series) + self.positions[: series.shape[1]]
        return self.classes(self.blocks(steps).amax(1))


def make_baseline_and_batch(case: Mapping[str, Any]) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Return the baseline model for `case`, a batch of random series, and random labels."""
    settings, batch_size, classes = case["settings"], case["batch"], case["classes"]
    model: nn.Module
    if case["pixels"]:
        channels, pixels = case["bands"] + 2, [case["pixels"]] * 2
        model = ConvGRU(channels, settings["filters"], classes)
    else:
        channels, pixels = case["bands"], []
        model = Transformer(channels, classes, settings["width"], settings["heads"], settings["layers"])
    return (
        model,
        0.4 * torch.rand(batch_size, case["dates"], channels, *pixels),
        torch.randint(classes, (batch_size, *pixels)),
    )
