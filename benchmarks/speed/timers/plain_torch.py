"""Our plain PyTorch ConvGRU or Transformer with Adam, on data in memory."""

import torch

from benchmarks.speed.table import Measurement
from benchmarks.speed.timers.timing import Request, measure_rate, run_timer_main
from benchmarks.speed.torch_baselines import make_baseline_and_batch
from mtlcc_keras.core.process import count_usable_cores


def time_torch(case: Request) -> dict[str, Measurement]:
    torch.set_num_threads(count_usable_cores())
    (model, series, labels), batch_size = make_baseline_and_batch(case), case["batch"]
    optimizer = torch.optim.Adam(model.parameters())

    def train_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(series), labels).backward()
        optimizer.step()

    training = measure_rate(train_step, batch_size, case["seconds"])
    model.eval()
    with torch.inference_mode():
        return {
            "training": training,
            "inference": measure_rate(lambda: model(series).softmax(1), batch_size, case["seconds"]),
        }


if __name__ == "__main__":
    run_timer_main(time_torch)
