"""The defaults that depend on the device: XLA, precision and padding."""

import tensorflow as tf

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.models.settings import Precision

_DATES_MULTIPLE = 8


def has_gpu() -> bool:
    """Return whether a GPU is visible, and so XLA is used. On a CPU, XLA slows the recurrent loop 40-fold."""
    return bool(tf.config.get_visible_devices("GPU"))


def runs_on_cpu(xla: bool) -> bool:
    """Return whether a graph will run in TensorFlow's own CPU kernels."""
    return not xla and not has_gpu()


def require_gpu() -> None:
    """Raise `InputError` without a GPU, where TensorFlow would silently take the CPU."""
    if not has_gpu():
        raise InputError(
            "A GPU is required, and TensorFlow sees none. Check the driver, CUDA_VISIBLE_DEVICES, the `gpu` extra and, "
            "in a container, `--gpus all`.\nTF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's reason. To use the CPU, leave "
            "out --require-gpu and set MTLCC_REQUIRE_GPU=0."
        )


def choose_training_precision() -> Precision:
    """Return mixed precision on GPUs with tensor cores: bfloat16 from Ampere on, float16 on Volta and Turing."""
    gpus = tf.config.get_visible_devices("GPU")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    generation = min((detail.get("compute_capability", (0, 0))[0] for detail in details), default=0)
    return "mixed_bfloat16" if generation >= 8 else "mixed_float16" if generation == 7 else "float32"


def pad_dates(batch: dict[str, tf.Tensor], length: int | None = None) -> dict[str, tf.Tensor]:
    """Pad a batch to `length`, or else to one of a few lengths, since XLA compiles anew for each."""
    extra = -tf.shape(batch["dates"])[1] % (length or _DATES_MULTIPLE)
    return batch | {
        name: tf.pad(batch[name], [[0, 0], [0, extra]] + [[0, 0]] * (len(batch[name].shape) - 2))
        for name in ("reflectance", "dates")
    }
