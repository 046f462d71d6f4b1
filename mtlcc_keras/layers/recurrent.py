"""A loop over time steps that every backend can differentiate, and the recurrent layers for parcels."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, register

StepFunction = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, list[Tensor]]]
"""Maps the inputs of one time step and the previous states to the step's output, or None, and the new states."""

_MERGE_FUNCTIONS: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda forward, backward: [ops.concatenate([forward, backward], axis=-2)],
    "sum": lambda forward, backward: [forward + backward],
    "ave": lambda forward, backward: [(forward + backward) / 2],
    "mul": lambda forward, backward: [forward * backward],
    None: lambda forward, backward: [forward, backward],
}
"""For each `merge_mode`, the function that merges the two directions' outputs of shape `(..., units, batch)`."""


_STEP_FUNCTION: contextvars.ContextVar[StepFunction] = contextvars.ContextVar("step_function")
"""The `step` of the running `scan_time_steps` call. It is thread-local, because replicas are traced in threads."""


class _DelegatingCell:
    """An RNN cell without weights that calls `_STEP_FUNCTION`."""

    state_size = 1  # Required by `keras.layers.RNN`, but unused with explicit initial states.

    def call(self, inputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        output, states = _STEP_FUNCTION.get()(inputs, states)
        return ops.zeros((1,), inputs.dtype) if output is None else output, states

    __call__ = call


_LOOPS = {
    unroll: keras.layers.RNN(_DelegatingCell(), return_sequences=True, unroll=unroll, dtype="float32", name="loop")
    for unroll in (False, True)
}
"""Stateless loops by `unroll`. They are shared, because a sublayer would change the layout of `model.keras`."""


def scan_time_steps(
    step: StepFunction, series: Tensor, states: Sequence[Tensor], unroll: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Apply `step` to each time step of `series`.

    This uses the loop of `keras.layers.RNN`: a bounded while loop on TensorFlow and a scan on JAX. `keras.ops` has no
    equivalent, because JAX cannot differentiate `ops.while_loop` and TensorFlow's XLA cannot differentiate `ops.scan`.

    Args:
        step: The loop body. It may capture tensors that were computed before the loop. Nothing is cast for it.
        series: Inputs of shape `(batch, dates, ...)`.
        states: The initial states.
        unroll: Whether to unroll the loop, which requires a static number of dates.

    Returns:
        The outputs of shape `(batch, dates, ...)`, or a placeholder if `step` has no output, and the final states.
    """
    token = _STEP_FUNCTION.set(step)
    try:
        _, outputs, final_states = _LOOPS[unroll].inner_loop(series, list(states), mask=None)
    finally:
        _STEP_FUNCTION.reset(token)
    return outputs, list(final_states)


@register
class BidirectionalLSTM(keras.layers.Bidirectional):
    """A bidirectional LSTM with the weights and outputs of Keras's `Bidirectional(LSTM(..., return_state=True))`.

    It uses fewer and smaller operations. TensorFlow runs each on one thread, and the two directions in parallel.

    Args:
        units: The size of the state in each direction.
        use_bias: Whether the gates have a bias.
        return_sequences: Whether to return the output of every date instead of the final one.
        **kwargs: `merge_mode`, as in `keras.layers.Bidirectional`, and the base layer arguments.

    Call arguments:
        sequences: Float tensor of shape `(batch, dates, channels)`.
        mask: Optional boolean tensor of shape `(batch, dates)`. The states do not change where it is false.

    Returns:
        A tuple `(outputs, forward_output, forward_memory, backward_output, backward_memory)`. With the default
        `merge_mode`, `outputs` has shape `(batch, 2 * units)`, or `(batch, dates, 2 * units)` with `return_sequences`.
        `merge_mode=None` gives two `outputs`. Each final state has shape `(batch, units)`.

    Raises:
        ValueError: If `backward_layer` or `weights` is given.

    Example:
        ```python
        layer = mtlcc_keras.layers.BidirectionalLSTM(8, return_sequences=True)
        outputs, *states = layer(np.ones((2, 5, 3), "float32"))
        assert outputs.shape == (2, 5, 16) and len(states) == 4
        ```
    """

    def __init__(self, units: int, use_bias: bool = True, return_sequences: bool = False, **kwargs: Any) -> None:
        if unsupported := [name for name in ("backward_layer", "weights") if kwargs.get(name) is not None]:
            raise ValueError(f"BidirectionalLSTM does not support `{unsupported[0]}`. Use keras.layers.Bidirectional.")
        lstm = keras.layers.LSTM(
            units, use_bias=use_bias, return_sequences=return_sequences, return_state=True, dtype=kwargs.get("dtype")
        )
        super().__init__(lstm, **kwargs)
        self.units = units
        self.use_bias = use_bias

    def build(self, sequences_shape: Shape) -> None:
        super().build(sequences_shape)

    def compute_output_shape(self, sequences_shape: Shape) -> tuple[Shape, ...]:
        return super().compute_output_shape(sequences_shape)

    def call(self, sequences: Tensor, mask: Tensor = None) -> tuple[Tensor, ...]:
        # With the batch axis last, splitting the gates needs no copy.
        steps = ops.transpose(sequences, (1, 2, 0))
        valid = None if mask is None else ops.expand_dims(ops.transpose(ops.cast(mask, steps.dtype)), 1)
        if valid is not None:
            steps = ops.concatenate([steps, valid], axis=1)
        forward, *forward_states = self._run_direction(self.forward_layer.cell, steps)
        backward, *backward_states = self._run_direction(self.backward_layer.cell, ops.flip(steps, axis=0))
        if self.return_sequences:
            merged = _MERGE_FUNCTIONS[self.merge_mode](forward, ops.flip(backward, axis=0))
            outputs = [ops.transpose(output if valid is None else output * valid, (2, 0, 1)) for output in merged]
        else:
            outputs = [
                ops.transpose(output)
                for output in _MERGE_FUNCTIONS[self.merge_mode](forward_states[0], backward_states[0])
            ]
        return *outputs, *map(ops.transpose, (*forward_states, *backward_states))

    def _run_direction(self, cell: keras.layers.LSTMCell, steps: Tensor) -> tuple[Tensor, ...]:
        """Return outputs and final states for `steps` `(dates, channels, batch)`. An extra channel is the mask."""
        channels = cell.kernel.shape[0]
        # The weights stay in float32, so that their gradients accumulate over the dates in full precision.
        kernel = ops.cast(ops.transpose(ops.concatenate([cell.kernel, cell.recurrent_kernel])), "float32")
        bias = ops.cast(ops.expand_dims(cell.bias, 1), "float32") if self.use_bias else None

        def step(inputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            inputs, valid = ops.split(inputs, [channels]) if inputs.shape[0] > channels else (inputs, None)
            dtype = inputs.dtype
            gates = ops.matmul(ops.cast(kernel, dtype), ops.concatenate([inputs, states[0]]))
            gates = gates if bias is None else gates + ops.cast(bias, dtype)
            input_gate, forget_gate, candidate, output_gate = ops.split(gates, 4)
            memory = ops.sigmoid(forget_gate) * states[1] + ops.sigmoid(input_gate) * ops.tanh(candidate)
            new_states = [ops.sigmoid(output_gate) * ops.tanh(memory), memory]
            if valid is not None:
                new_states = [
                    previous + valid * (updated - previous)
                    for previous, updated in zip(states, new_states, strict=True)
                ]
            return new_states[0] if self.return_sequences else None, new_states

        zeros = ops.zeros((self.units, ops.shape(steps)[2]), steps.dtype)
        # The loop applies the inverse transpose, and TensorFlow's graph optimizer removes both.
        outputs, states = scan_time_steps(step, ops.transpose(steps, (1, 0, 2)), [zeros, zeros])
        return ops.transpose(outputs, (1, 0, 2)) if self.return_sequences else None, *states

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            "units": self.units,
            "use_bias": self.use_bias,
            "return_sequences": self.return_sequences,
            "merge_mode": self.merge_mode,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


@register
class SequenceGRU(keras.layers.GRU):
    """A GRU with the weights and outputs of Keras's `GRU(units, return_sequences=True)` and a faster gradient.

    With a mask, or any argument that changes the recurrence, it falls back to Keras's implementation.

    Args:
        units: The size of the state.
        **kwargs: The arguments of `keras.layers.GRU`, except `return_sequences`.

    Call arguments:
        sequences: Float tensor of shape `(batch, dates, channels)`.
        mask: Optional boolean tensor of shape `(batch, dates)`. The state does not change where it is false.
        training: Whether to apply dropout.

    Returns:
        The state after each date, of shape `(batch, dates, units)`.

    Example:
        ```python
        outputs = mtlcc_keras.layers.SequenceGRU(8)(np.ones((2, 5, 3), "float32"))
        assert outputs.shape == (2, 5, 8)
        ```
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(units, return_sequences=True, **kwargs)

    def build(self, sequences_shape: Shape) -> None:
        super().build(sequences_shape)

    def compute_output_shape(self, sequences_shape: Shape) -> Shape:
        return super().compute_output_shape(sequences_shape)

    def call(self, sequences: Tensor, mask: Tensor = None, training: bool = False) -> Tensor:
        if mask is not None or not self._has_default_recurrence():
            return super().call(sequences, mask=mask, training=training)

        def step(inputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            (state,) = states
            bias, recurrent_bias = ops.unstack(ops.convert_to_tensor(self.cell.bias))
            input_update, input_reset, input_candidate = ops.split(
                ops.add(ops.matmul(inputs, self.cell.kernel), bias), 3, axis=1
            )
            state_update, state_reset, state_candidate = ops.split(
                ops.add(ops.matmul(state, self.cell.recurrent_kernel), recurrent_bias), 3, axis=1
            )
            candidate = ops.tanh(input_candidate + ops.sigmoid(input_reset + state_reset) * state_candidate)
            state = candidate + ops.sigmoid(input_update + state_update) * (state - candidate)
            return state, [state]

        zeros = ops.zeros((ops.shape(sequences)[0], self.units), sequences.dtype)
        return scan_time_steps(step, sequences, [zeros])[0]

    def _has_default_recurrence(self) -> bool:
        cell = self.cell
        return (
            cell.activation is keras.activations.tanh
            and cell.recurrent_activation is keras.activations.sigmoid
            and cell.use_bias
            and cell.reset_after
            and not (cell.dropout or cell.recurrent_dropout)
            and not (self.go_backwards or self.stateful or self.return_state or self.unroll or self.use_cudnn is True)
        )

    def get_config(self) -> dict[str, Any]:
        return {key: value for key, value in super().get_config().items() if key != "return_sequences"}
