"""Plain PyTorch training steps under bfloat16 autocast, on data that is on the device. With `side`, the matmul peak.

`eager` and `compiled` are each the better of two memory layouts for a ConvGRU.
"""

from typing import Any, cast

import torch

from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_async_rate, run_timer_main
from benchmarks.speed.torch_baselines import ConvGRU, make_baseline_and_batch


def _get_device(case: Request) -> str:
    return "cuda" if case["gpu"] else "cpu"


def _measure_training(case: Request, compiled: bool, layout: torch.memory_format) -> Measurement:
    with torch.device(_get_device(case)):
        model, series, labels = make_baseline_and_batch(case)
    model = cast(Any, model).to(memory_format=layout)
    if isinstance(model, ConvGRU):
        series = series.bfloat16()
    if compiled:
        (model.cell if isinstance(model, ConvGRU) else model).compile(backend="inductor" if case["gpu"] else "eager")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def train_step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(series.device.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(series), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return measure_async_rate(train_step, float, case["batch"], case["seconds"])


def time_torch(case: Request) -> dict[str, Measurement]:
    torch.backends.cudnn.benchmark = True
    if side := case.get("side"):
        square = torch.randn(side, side, dtype=torch.bfloat16, device=_get_device(case))
        return {"flops": measure_async_rate(lambda: (square @ square)[0, 0], float, 2 * side**3, case["seconds"] / 10)}
    layouts = [torch.contiguous_format, *([torch.channels_last] if case["pixels"] else [])]
    return {
        name: max(
            (_measure_training(case, name == "compiled", layout) for layout in layouts), key=lambda rate: rate.value
        )
        for name in ("eager", "compiled")
    }


if __name__ == "__main__":
    run_timer_main(time_torch)
