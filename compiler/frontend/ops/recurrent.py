"""Recurrent networks. The inputs of all steps are multiplied at once, before the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnxc.frontend.ops.activation import named_activations
from onnxc.frontend.ops.operands import picked, shaped
from onnxc.frontend.ops.slicing import concat, narrowed
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import larger, smaller, where
from onnxc.ir.dtypes import INT64
from onnxc.ir.expr import Expr, scalar
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.tracing.control import Step, loop
from onnxc.ir.tracing.tensor import Tensor, contract, full, tabulate

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_FUNCTIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}

Rounding = Callable[[Tensor], Tensor]


def recur(steps: Size, initial: Sequence[Tensor], step: Step) -> list[Tensor]:
    """Like `loop`, but a single step, as streaming models take, fuses with its surroundings."""
    if steps != 1:
        return loop(steps, initial, step)
    results = list(step(0, list(initial)))
    stacks = [result.reshape([1, *result.shape]) for result in results[len(initial) :]]
    return results[: len(initial)] + stacks


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. The gates lie side by side, each `hidden` wide."""

    number: int
    hidden: Size
    recurrence: Tensor
    biases: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None
    rounded: Rounding

    def product(self, state: Tensor, first: int, gates: int) -> Tensor:
        state = self.rounded(state)
        return contract(
            [state.shape[0], gates * self.hidden],
            [self.hidden],
            lambda i, k: state[i[0], *k],
            lambda i, k: self.recurrence[self.number, first * self.hidden + i[1], *k],
        )

    def gate(self, gates: Tensor, number: int) -> Tensor:
        return narrowed(gates, gates.rank - 1, number * self.hidden, self.hidden)

    def activate(self, function: int, x: Tensor) -> Tensor:
        x = x if self.clip is None else smaller(larger(x, -self.clip), self.clip)
        return self.activations[function](x)


Cell = Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]]


def _rnn_cell(own: _Direction, inputs: Tensor, states: list[Tensor]) -> list[Tensor]:
    return [own.activate(0, inputs + own.product(states[0], 0, 1))]


def _gru_cell(own: _Direction, inputs: Tensor, states: list[Tensor], late: bool) -> list[Tensor]:
    """If `late`, the reset gate applies after the product, so one product serves all gates."""
    [state] = states
    products = own.product(state, 0, 3 if late else 2)
    update, reset = (own.activate(0, own.gate(inputs, n) + own.gate(products, n)) for n in (0, 1))
    if not late:
        recalled = own.product(reset * state, 2, 1)
    elif own.biases is None:
        recalled = reset * own.gate(products, 2)
    else:
        recalled = reset * (own.gate(products, 2) + own.gate(own.biases, 5))
    return [(1 - update) * own.activate(1, own.gate(inputs, 2) + recalled) + update * state]


def _lstm_cell(
    own: _Direction, inputs: Tensor, states: list[Tensor], peepholes: Tensor | None, coupled: bool
) -> list[Tensor]:
    state, cell = states
    gates = inputs + own.product(state, 0, 4)

    def opening(number: int, seen: Tensor) -> Tensor:
        total = own.gate(gates, number)
        if peepholes is not None:
            total += own.gate(picked(peepholes, 0, own.number), number) * seen
        return own.activate(0, total)

    admitted = opening(0, cell)
    kept = 1 - admitted if coupled else opening(2, cell)
    cell = kept * cell + admitted * own.activate(1, own.gate(gates, 3))
    return [opening(1, cell) * own.activations[2](cell), cell]


def recurrent_network(op_type: str, rounded: Rounding = lambda x: x) -> Callable[..., list[Tensor]]:
    """Return an operator's definition. Inputs and states are `rounded` before each product."""
    gates, functions = _GATES[op_type], _FUNCTIONS[op_type]

    def network(
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        biases: Tensor | None,
        lengths: Tensor | None,
        initial_h: Tensor | None,
        initial_c: Tensor | None,
        peepholes: Tensor | None,
        *,
        activation_alpha: list[float] | None,
        activation_beta: list[float] | None,
        activations: list[str] | None,
        clip: float | None,
        direction: str,
        hidden_size: int | None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        if direction not in _BACKWARD:
            raise ValueError(f"unknown direction {direction!r}")
        count, hidden = len(_BACKWARD[direction]), hidden_size or recurrence.shape[2]
        order = [1, 0, 2] if layout else [0, 1, 2]
        sequence = x.widened().transpose(order)
        _, batch, depth = sequence.shape
        sequence = rounded(sequence)
        weights = shaped(weights.widened(), [count, gates * hidden, depth], "W")
        recurrence = shaped(recurrence.widened(), [count, gates * hidden, hidden], "R")
        if biases is not None:
            biases = shaped(biases.widened(), [count, 2 * gates * hidden], "B")
        if lengths is not None:
            lengths = shaped(lengths, [batch], "sequence_lens").cast(INT64).reshape([batch, 1])
        if peepholes is not None:
            peepholes = shaped(peepholes.widened(), [count, 3 * hidden], "P")
        initial = [
            full([count, batch, hidden], 0, sequence.dtype)
            if state is None
            else shaped(state.widened().transpose(order), [count, batch, hidden], "a state")
            for state in [initial_h, initial_c][: 1 + (op_type == "LSTM")]
        ]
        chosen = named_activations(
            activations or functions * count, activation_alpha, activation_beta
        )
        if len(chosen) < count * len(functions):
            raise ValueError(f"it needs {count * len(functions)} activations")
        cells: dict[str, Cell] = {
            "RNN": _rnn_cell,
            "GRU": partial(_gru_cell, late=bool(linear_before_reset)),
            "LSTM": partial(_lstm_cell, peepholes=peepholes, coupled=bool(input_forget)),
        }
        results = []
        for n, backward in enumerate(_BACKWARD[direction]):
            own_biases = None if biases is None else picked(biases, 0, n)
            own_functions = chosen[n * len(functions) :]
            own = _Direction(n, hidden, recurrence, own_biases, own_functions, clip, rounded)
            inputs = _projected(own, sequence, weights, gates - bool(linear_before_reset))
            states = [picked(state, 0, n) for state in initial]
            results.append(_run(own, cells[op_type], inputs, states, lengths, backward))
        y, *finals = (
            concat(*(part.reshape([1, *part.shape]) for part in parts), axis=0).cast(x.dtype)
            for parts in zip(*results)
        )
        y = y.transpose([2, 1, 0, 3] if layout else [1, 0, 2, 3])
        return [y, *(final.transpose(order) for final in finals)]

    return network


def _projected(own: _Direction, sequence: Tensor, weights: Tensor, early_gates: int) -> Tensor:
    """Return what the inputs add to each gate, with the recurrent biases of the early gates."""
    width = weights.shape[1]
    inputs = contract(
        [*sequence.shape[:2], width],
        sequence.shape[2:],
        lambda i, k: sequence[*i[:2], *k],
        lambda i, k: weights[own.number, i[2], *k],
    )
    if (biases := own.biases) is None:
        return inputs

    def bias(i: Shape) -> Expr:
        return biases[i] + where(scalar(i[0]) < early_gates * own.hidden, biases[width + i[0]], 0)

    return inputs + tabulate([width], bias)


def _run(
    own: _Direction,
    cell: Cell,
    inputs: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    backward: bool,
) -> list[Tensor]:
    """Return the outputs of all steps in the order of time, and then the final states."""
    steps = inputs.shape[0]

    def step(iteration: Size, states: list[Tensor]) -> list[Tensor]:
        time = steps - 1 - iteration if backward else iteration
        new = cell(own, picked(inputs, 0, time), states)
        if lengths is None:
            return [*new, new[0]]
        is_live = lengths > time
        return [*map(partial(where, is_live), new, states), where(is_live, new[0], 0)]

    *finals, outputs = recur(steps, initial, step)
    if lengths is not None:  # an empty sequence has no last output
        finals = [where(lengths > 0, final, 0) for final in finals]
    return [narrowed(outputs, 0, steps - 1, steps, -1) if backward else outputs, *finals]


for _op_type in _GATES:
    operator(_op_type)(recurrent_network(_op_type))
