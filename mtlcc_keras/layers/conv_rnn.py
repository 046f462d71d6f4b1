"""Convolutional recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mtlcc_keras.layers.base import Shape, Tensor, get_cpu_purpose, register
from mtlcc_keras.layers.normalization import GateNorm, Norm
from mtlcc_keras.layers.recurrent import scan_time_steps
from mtlcc_keras.layers.reflect_conv import Convolve, ReflectConv

StepResult = tuple[list[Tensor], list[Tensor]]
"""The gates of a cell on one date, and its new states."""

_MAX_UNROLLED_DATES = 32
"""An XLA loop copies every activation that its gradient needs. Unrolling avoids that, but compiles more slowly."""


class ConvCell(keras.layers.Layer):
    """Base class for one time step of a convolutional RNN.

    A subclass sets `gate_names`, `state_names` and `convolution_names`, and implements `build_gates` and `step`. A cell
    has no `call`: the call arguments are those of the function from `make_step_function`. The states of a pixel do not
    change on a date where it is invalid.

    Args:
        filters: The number of channels of each state.
        kernel_size: The rows and columns of the kernels, both odd.
        norm: The axes of the gates' layer normalization: `"tile"`, `"pixel"` or `"none"`. See `GateNorm`.
        pool: Whether to accumulate the sum and the maximum of the outputs, as two extra loop states.

    Call arguments:
        inputs: Float tensor of shape `(batch, rows, columns, 1 + channels)`. Channel 0 is the validity mask.
        states: Float tensors of shape `(batch, rows, columns, filters)`: `state_names`, then those of `pool`.

    Returns:
        The gates, in the order of `gate_names`, and the new states. Each has the shape of a state.

    Example:
        ```python
        class SimpleCell(mtlcc_keras.layers.conv_rnn.ConvCell):
            gate_names, state_names, convolution_names = (), ("state",), ("conv",)

            def build_gates(self, concatenated_shape, state_shape):
                self.conv = mtlcc_keras.layers.ReflectConv(self.filters, self.kernel_size)
                self.conv.build(concatenated_shape)

            def step(self, convolutions, previous_output, states):
                return [], [keras.ops.tanh(*convolutions[0](previous_output))]

        layer = mtlcc_keras.layers.conv_rnn.ConvRNN(SimpleCell(8, (3, 3), "none", False), False, False, 0.0)
        assert layer(np.ones((2, 5, 4, 4, 3)), np.ones((2, 5, 4, 4), bool)).shape == (2, 4, 4, 8)
        ```
    """

    gate_names: tuple[str, ...]
    state_names: tuple[str, ...]
    convolution_names: tuple[str, ...]

    def __init__(self, filters: int, kernel_size: Sequence[int], norm: Norm, pool: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = tuple(kernel_size)
        self.norm = norm
        self.pool = pool
        self.state_count = len(self.state_names)
        self.loop_state_count = self.state_count + 2 * pool

    def build_gates(self, concatenated_shape: Shape, state_shape: Shape) -> None:
        """Create the weights, given the shapes of the concatenation `[image, output]` and of one state."""
        raise NotImplementedError

    def step(self, convolutions: Sequence[Convolve], previous_output: Tensor, states: Sequence[Tensor]) -> StepResult:
        """Compute the gates and the new states for one date.

        Args:
            convolutions: One function for each of `convolution_names`. It convolves the concatenation of the date's
                image and its argument, and returns one tensor for each gate.
            previous_output: `states[0]` after recurrent dropout.
            states: The previous states. The first is the output, and `ConvRNN` returns the last.
        """
        raise NotImplementedError

    def build(self, input_shape: Any) -> None:
        *leading, channels = input_shape
        self.build_gates((*leading, channels + self.filters), (*leading, self.filters))

    def make_step_function(
        self, shape: tuple[Tensor, ...], dropout: Tensor = None
    ) -> Callable[[Tensor, Sequence[Tensor]], StepResult]:
        """Return the loop body for inputs of `shape`: `step` with masking, pooling and the `dropout` mask."""
        concatenated_shape = (*shape[:-1], shape[-1] + self.filters)
        layers = [getattr(self, name) for name in self.convolution_names]
        convolutions = [layer.make_step_function(concatenated_shape, layer.filters // self.filters) for layer in layers]

        def masked_step(inputs: Tensor, states: Sequence[Tensor]) -> StepResult:
            def bind_inputs(convolve: Convolve) -> Convolve:
                return lambda state: convolve(ops.concatenate([inputs, state], axis=-1))

            valid, old_states = inputs[..., :1], states[: self.state_count]
            previous_output = old_states[0] if dropout is None else old_states[0] * dropout
            gates, new_states = self.step(list(map(bind_inputs, convolutions)), previous_output, old_states)
            loop_states = [old + valid * (new - old) for old, new in zip(old_states, new_states, strict=True)]
            if self.pool:
                total, maximum = states[self.state_count :]
                # Outputs exceed -1, so an invalid date is never the maximum. `ops.maximum` has a slow gradient.
                shifted_output = (loop_states[0] + 1) * valid
                loop_states += [total + shifted_output, maximum + ops.relu(shifted_output - maximum)]
            return gates, loop_states

        return masked_step


class ConvRNN(keras.layers.Layer):
    """Runs a `ConvCell` over a series of images. It is the base class of `ConvGRU` and `ConvLSTM`.

    Both directions share the cell and run as one batch of twice the size.

    Args:
        cell: The cell, which defines `filters` and `pool`.
        bidirectional: Whether to also process the dates in reverse order, with the same weights.
        return_sequences: Whether to also return the output of every date.
        recurrent_dropout: The dropout rate for the previous output at the gates. All dates share one mask.

    Call arguments:
        images: Float tensor of shape `(batch, dates, rows, columns, channels)`, without NaN.
        valid: Boolean tensor of shape `(batch, dates, rows, columns)`. The states do not change where it is false.
        training: Whether to apply `recurrent_dropout`.

    Returns:
        The final state, of shape `(batch, rows, columns, directions * filters)`, forward direction first. With `pool`,
        the mean and the maximum of each direction's outputs follow it, which triples the channels. With
        `return_sequences`, a tuple of that and the outputs of shape
        `(batch, dates, rows, columns, directions * filters)`, which are 0 where `valid` is false.

    Example:
        ```python
        images, valid = np.ones((2, 5, 4, 4, 3), "float32"), np.ones((2, 5, 4, 4), bool)
        cell = mtlcc_keras.layers.conv_rnn.ConvGRUCell(8, (3, 3), "pixel", pool=False)
        layer = mtlcc_keras.layers.conv_rnn.ConvRNN(cell, True, False, recurrent_dropout=0.0)
        assert layer(images, valid).shape == (2, 4, 4, 16)
        ```
    """

    def __init__(
        self, cell: ConvCell, bidirectional: bool, return_sequences: bool, recurrent_dropout: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.bidirectional = bidirectional
        self.return_sequences = return_sequences
        self.recurrent_dropout = recurrent_dropout
        self.seed_generator = keras.random.SeedGenerator() if recurrent_dropout else None
        self.cell = cell

    def build(self, images_shape: Any) -> None:
        self.cell.build((None, *images_shape[2:]))

    def call(self, images: Tensor, valid: Tensor, training: bool = False) -> Tensor:
        valid = ops.cast(valid[..., None], images.dtype)
        steps, initial_state = self._prepare_inputs(images, valid)
        dropout = None
        if training and self.recurrent_dropout:
            dropout = keras.random.dropout(initial_state + 1, self.recurrent_dropout, seed=self.seed_generator)
        outputs, states = self._scan(
            steps, initial_state, dropout, lambda _, states: states[0] if self.return_sequences else None
        )
        state = states[self.cell.state_count - 1]
        if self.cell.pool:
            total, maximum = states[self.cell.state_count :]
            valid_count = ops.sum(steps[..., :1], axis=1)
            observed = ops.minimum(valid_count, 1)
            state = ops.concatenate(
                [state, total / ops.maximum(valid_count, 1) - observed, maximum - observed], axis=-1
            )
        if self.bidirectional:
            state = ops.concatenate(ops.split(state, 2, axis=0), axis=-1)
        if not self.return_sequences:
            return state
        return state, ops.concatenate(self._split_directions(outputs), axis=-1) * valid

    def trace(self, images: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """Return the gates and states of the cell on each date, by name. The layer must be built.

        Each has shape `(batch, dates, rows, columns, directions, filters)`. Both directions keep the date order of
        `images`, so the backward one ends on the first date. Gates have no effect where `valid` is false.
        """
        steps, initial_state = self._prepare_inputs(
            ops.cast(images, self.compute_dtype), ops.cast(valid[..., None], self.compute_dtype)
        )
        names = (*self.cell.gate_names, *self.cell.state_names)
        outputs, _ = self._scan(
            steps, initial_state, None, lambda gates, states: ops.concatenate([*gates, *states][: len(names)], axis=-1)
        )
        stacked = ops.stack(self._split_directions(outputs), axis=-2)
        return dict(zip(names, ops.split(stacked, len(names), axis=-1), strict=True))

    def _prepare_inputs(self, images: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell inputs, with the directions stacked on the batch axis, and the zero initial state."""
        steps = ops.concatenate([valid, images * valid], axis=-1)
        if self.bidirectional:
            steps = ops.concatenate([steps, ops.flip(steps, axis=1)], axis=0)
        batch, _, rows, columns, _ = ops.shape(steps)
        return steps, ops.zeros((batch, rows, columns, self.cell.filters), images.dtype)

    def _scan(
        self,
        steps: Tensor,
        initial_state: Tensor,
        dropout: Tensor,
        select_output: Callable[[list[Tensor], list[Tensor]], Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `select_output(gates, states)` for each date, and the final states."""
        cell_step = self.cell.make_step_function((*ops.shape(initial_state)[:-1], steps.shape[-1]), dropout)

        def step(inputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            gates, states = cell_step(inputs, states)
            return select_output(gates, states), states

        date_count = steps.shape[1]
        unroll = (
            date_count is not None
            and date_count <= _MAX_UNROLLED_DATES
            and self.cell.kernel_size != (1, 1)
            and not get_cpu_purpose()
        )
        return scan_time_steps(step, steps, [initial_state] * self.cell.loop_state_count, unroll)

    def _split_directions(self, outputs: Tensor) -> list[Tensor]:
        """Split the loop outputs by direction, each in the date order of the inputs."""
        if not self.bidirectional:
            return [outputs]
        forward, backward = ops.split(outputs, 2, axis=0)
        return [forward, ops.flip(backward, axis=1)]

    def compute_output_shape(self, images_shape: Shape) -> Shape | tuple[Shape, Shape]:
        width = self.cell.filters * (2 if self.bidirectional else 1)
        outputs = (*images_shape[:-1], width)
        state = (outputs[0], *outputs[2:-1], width * (3 if self.cell.pool else 1))
        return (state, outputs) if self.return_sequences else state


class ConvGRUCell(ConvCell):
    """The cell of `ConvGRU`. The call arguments are those of the function from `make_step_function`.

    The update gate weights the previous state. The convolutions have a bias only with `norm="none"`.

    Args:
        filters: The number of channels of each state.
        kernel_size: The rows and columns of the kernels, both odd.
        norm: The axes of the gates' layer normalization: `"tile"`, `"pixel"` or `"none"`. See `GateNorm`.
        pool: Whether to accumulate the sum and the maximum of the outputs, as two extra loop states.

    Call arguments:
        inputs: Float tensor of shape `(batch, rows, columns, 1 + channels)`. Channel 0 is the validity mask.
        states: Float tensors of shape `(batch, rows, columns, filters)`: the state, then those of `pool`.

    Returns:
        The gates, in the order of `gate_names`, and the new states. Each has the shape of a state.

    Example:
        ```python
        cell = mtlcc_keras.layers.conv_rnn.ConvGRUCell(8, (3, 3), "pixel", pool=False)
        cell.build((None, 4, 4, 3))
        step = cell.make_step_function((2, 4, 4, 1 + 3))
        gates, states = step(keras.ops.ones((2, 4, 4, 1 + 3)), [keras.ops.zeros((2, 4, 4, 8))])
        assert len(gates) == 3 and states[0].shape == (2, 4, 4, 8)
        ```
    """

    gate_names = ("reset_gate", "update_gate", "candidate")
    state_names = ("state",)
    convolution_names = ("gates", "candidate")

    def build_gates(self, concatenated_shape: Shape, state_shape: Shape) -> None:
        conv_options = {"kernel_size": self.kernel_size, "use_bias": self.norm == "none", "dtype": self.dtype_policy}
        self.gates = ReflectConv(2 * self.filters, bias_start=1.0, name="gates", **conv_options)
        self.candidate = ReflectConv(self.filters, name="candidate", **conv_options)
        self.norms = [
            GateNorm(self.norm, dtype=self.dtype_policy, name=f"{gate}_norm")
            for gate in ("reset", "update", "candidate")
        ]
        self.gates.build(concatenated_shape)
        self.candidate.build(concatenated_shape)
        for norm in self.norms:
            norm.build(state_shape)

    def step(self, convolutions: Sequence[Convolve], previous_output: Tensor, states: Sequence[Tensor]) -> StepResult:
        reset_gate, update_gate = convolutions[0](previous_output)
        reset_gate, update_gate = ops.sigmoid(self.norms[0](reset_gate)), ops.sigmoid(self.norms[1](update_gate))
        candidate = ops.tanh(self.norms[2](*convolutions[1](reset_gate * previous_output)))
        return [reset_gate, update_gate, candidate], [candidate + update_gate * (states[0] - candidate)]


@register
class ConvGRU(ConvRNN):
    """A convolutional GRU with reflect padding, for any number of dates and any tile size.

    Args:
        filters: The number of channels of the state.
        kernel_size: The rows and columns of the kernels, both odd.
        norm: The axes of the gates' layer normalization: `"tile"`, `"pixel"` or `"none"`. See `GateNorm`.
        bidirectional: Whether to also process the dates in reverse order, with the same weights.
        return_sequences: Whether to also return the output of every date.
        recurrent_dropout: The dropout rate for the previous output at the gates. All dates share one mask.
        pool: Whether to append the mean and the maximum of the outputs over the dates, without storing all outputs.

    Call arguments:
        images: Float tensor of shape `(batch, dates, rows, columns, channels)`, without NaN.
        valid: Boolean tensor of shape `(batch, dates, rows, columns)`. The states do not change where it is false.
        training: Whether to apply `recurrent_dropout`.

    Returns:
        The final state, of shape `(batch, rows, columns, directions * filters)`, forward direction first. With `pool`,
        the mean and the maximum of each direction's outputs follow it, which triples the channels. With
        `return_sequences`, a tuple of that and the outputs of shape
        `(batch, dates, rows, columns, directions * filters)`, which are 0 where `valid` is false.

    Example:
        ```python
        images, valid = np.ones((2, 5, 4, 4, 3), "float32"), np.ones((2, 5, 4, 4), bool)
        state = mtlcc_keras.layers.ConvGRU(8)(images, valid)
        assert state.shape == (2, 4, 4, 16)
        ```
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int] = (3, 3),
        norm: Norm = "tile",
        bidirectional: bool = True,
        return_sequences: bool = False,
        recurrent_dropout: float = 0.0,
        pool: bool = False,
        **kwargs: Any,
    ) -> None:
        cell = ConvGRUCell(filters, kernel_size, norm, pool, dtype=kwargs.get("dtype"), name="cell")
        super().__init__(cell, bidirectional, return_sequences, recurrent_dropout, **kwargs)


class ConvLSTMCell(ConvCell):
    """The cell of `ConvLSTM`. The call arguments are those of the function from `make_step_function`.

    The memory is normalized before it is passed to the next date.

    Args:
        filters: The number of channels of each state.
        kernel_size: The rows and columns of the kernels, both odd.
        norm: The axes of the gates' layer normalization: `"tile"`, `"pixel"` or `"none"`. See `GateNorm`.
        pool: Whether to accumulate the sum and the maximum of the outputs, as two extra loop states.
        peephole: Whether the gates also read the memory, with one weight for each pixel and channel.

    Call arguments:
        inputs: Float tensor of shape `(batch, rows, columns, 1 + channels)`. Channel 0 is the validity mask.
        states: Float tensors of shape `(batch, rows, columns, filters)`: output, memory, then those of `pool`.

    Returns:
        The gates, in the order of `gate_names`, and the new states. Each has the shape of a state.

    Example:
        ```python
        cell = mtlcc_keras.layers.conv_rnn.ConvLSTMCell(8, (3, 3), "pixel", pool=False, peephole=False)
        cell.build((None, 4, 4, 3))
        step = cell.make_step_function((2, 4, 4, 1 + 3))
        gates, states = step(keras.ops.ones((2, 4, 4, 1 + 3)), [keras.ops.zeros((2, 4, 4, 8))] * 2)
        assert len(gates) == 4 and states[0].shape == (2, 4, 4, 8)
        ```
    """

    gate_names = ("input_gate", "candidate", "forget_gate", "output_gate")
    state_names = ("output", "memory")
    convolution_names = ("gates",)

    def __init__(
        self, filters: int, kernel_size: Sequence[int], norm: Norm, pool: bool, peephole: bool, **kwargs: Any
    ) -> None:
        super().__init__(filters, kernel_size, norm, pool, **kwargs)
        self.peephole = peephole

    def build_gates(self, concatenated_shape: Shape, state_shape: Shape) -> None:
        policy = self.dtype_policy
        self.gates = ReflectConv(4 * self.filters, self.kernel_size, self.norm == "none", dtype=policy, name="gates")
        self.norms = [
            GateNorm(self.norm, dtype=policy, name=f"{gate}_norm")
            for gate in ("candidate", "input", "forget", "output", "memory")
        ]
        self.gates.build(concatenated_shape)
        for norm in self.norms:
            norm.build(state_shape)
        if self.peephole:
            self.peepholes = [
                self.add_weight(shape=state_shape[1:], initializer="glorot_uniform", name=f"{gate}_peephole")
                for gate in ("input", "forget", "output")
            ]

    def step(self, convolutions: Sequence[Convolve], previous_output: Tensor, states: Sequence[Tensor]) -> StepResult:
        memory = states[1]
        candidate, input_gate, forget_gate, output_gate = convolutions[0](previous_output)
        if self.peephole:
            # `ConvRNN.trace` runs outside the autocast scope of a layer call.
            peepholes = [ops.cast(weight, memory.dtype) for weight in self.peepholes]
            input_gate += memory * peepholes[0]
            forget_gate += memory * peepholes[1]
        input_gate, candidate = ops.sigmoid(self.norms[1](input_gate)), ops.tanh(self.norms[0](candidate))
        forget_gate = ops.sigmoid(self.norms[2](forget_gate) + 1)
        memory = memory * forget_gate + input_gate * candidate
        if self.peephole:
            output_gate += memory * peepholes[2]
        output_gate, memory = ops.sigmoid(self.norms[3](output_gate)), self.norms[4](memory)
        return [input_gate, candidate, forget_gate, output_gate], [output_gate * ops.tanh(memory), memory]


@register
class ConvLSTM(ConvRNN):
    """A convolutional LSTM with reflect padding, for any number of dates and, without `peephole`, any tile size.

    Args:
        filters: The number of channels of the state.
        kernel_size: The rows and columns of the kernels, both odd.
        norm: The axes of the gates' layer normalization: `"tile"`, `"pixel"` or `"none"`. See `GateNorm`.
        bidirectional: Whether to also process the dates in reverse order, with the same weights.
        return_sequences: Whether to also return the output of every date.
        recurrent_dropout: The dropout rate for the previous output at the gates. All dates share one mask.
        pool: Whether to append the mean and the maximum of the outputs over the dates, without storing all outputs.
        peephole: Whether the gates also read the memory, with one weight for each pixel and channel.

    Call arguments:
        images: Float tensor of shape `(batch, dates, rows, columns, channels)`, without NaN.
        valid: Boolean tensor of shape `(batch, dates, rows, columns)`. The states do not change where it is false.
        training: Whether to apply `recurrent_dropout`.

    Returns:
        The final memory, of shape `(batch, rows, columns, directions * filters)`, forward direction first. With `pool`,
        the mean and the maximum of each direction's outputs follow it, which triples the channels. With
        `return_sequences`, a tuple of that and the outputs of shape
        `(batch, dates, rows, columns, directions * filters)`, which are 0 where `valid` is false.

    Example:
        ```python
        images, valid = np.ones((2, 5, 4, 4, 3), "float32"), np.ones((2, 5, 4, 4), bool)
        memory, outputs = mtlcc_keras.layers.ConvLSTM(8, return_sequences=True)(images, valid)
        assert memory.shape == (2, 4, 4, 16) and outputs.shape == (2, 5, 4, 4, 16)
        ```
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int] = (3, 3),
        norm: Norm = "tile",
        bidirectional: bool = True,
        return_sequences: bool = False,
        recurrent_dropout: float = 0.0,
        pool: bool = False,
        peephole: bool = False,
        **kwargs: Any,
    ) -> None:
        cell = ConvLSTMCell(filters, kernel_size, norm, pool, peephole, dtype=kwargs.get("dtype"), name="cell")
        super().__init__(cell, bidirectional, return_sequences, recurrent_dropout, **kwargs)
