"""Makes OpenVINO refuse a call whose numbers it would get wrong.

It does not check indices, and its CPU plugin holds every integer in 32 bits, and calculates with most of them
in FP32. Where `ranges` cannot show that a tensor stays within what its reader gets right, it gets a limit.
A limit on an input is checked before the run. Any other becomes a few nodes, which raise a flag in an extra
output. A tensor with such a second reader is also never fused away, into a kernel that works in floats.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import openvino.opset13 as op

from tensorgate.backends.openvino import ranges
from tensorgate.backends.openvino.indices import indices_of
from tensorgate.backends.openvino.integers import (
    COMPARING,
    DIVISIBLE,
    IN_FP32,
    NUMBERS,
    ROUNDING,
    SUMMING,
    UNSATURATED,
    WRAPPING,
    keep_ties_in_order,
    rebuilt,
    widen,
)
from tensorgate.backends.openvino.ranges import (
    INT32,
    INTEGERS,
    MOVERS,
    PICKERS,
    VIEWS,
    Facts,
    Origin,
    Range,
    type_of,
    type_range,
)
from tensorgate.core.tensors import Array
from tensorgate.errors import InvalidArgument

FINITE_FP32 = Range(float(np.finfo(np.float32).min), float(np.finfo(np.float32).max))
QUANTISED = Range(-255, 255)
ADVICE = "serve the original model on its own runtime, such as onnxruntime, without OpenVINO's settings"

_OUT_OF_RANGE = "got an index that is out of range"
_BODIES = ("If", "Loop", "TensorIterator")


class Target(NamedTuple):
    on_cpu: bool = True
    """What other devices do with integers is not known, so there only indices are guarded."""
    is_tensorflow: bool = False
    """Its formats have no negative indices."""


class InputLimit(NamedTuple):
    """A range that all values of one input must lie in."""

    position: int
    range: Range
    reason: str

    def check(self, name: str, array: Array) -> None:
        outside = (array < self.range.low) | (array > self.range.high)
        if np.count_nonzero(outside):
            raise InvalidArgument(f"input {name!r} holds {array[outside][0]}, but {self.reason}")


@dataclass
class Guarded:
    """A copy of a model, with what must be checked around each run of it."""

    model: Any
    limits: list[InputLimit] = field(default_factory=list)
    flags: dict[int, list[str]] = field(default_factory=dict)
    """For each extra output, by its position, what each of its elements stands for."""
    fault: str | None = None
    """Why no call would be answered right."""
    arithmetic: dict[str, bool] = field(default_factory=dict)
    """The nodes for which valid calls may be refused, each with whether ordinary ones are likely to be."""
    indexing: set[str] = field(default_factory=set)
    is_network: bool = False

    @property
    def better_elsewhere(self) -> str | None:
        """Why another runtime should have it. A network only adds up a few masks and positions."""
        reasons = (label for label, likely in self.arithmetic.items() if likely or not self.is_network)
        label = next(reasons, None)
        return self.fault or (label and f"OpenVINO would get large integers wrong in {label}")

    @property
    def note(self) -> str | None:
        parts = [
            f"{what} {min(labels)}{f' and {len(labels) - 1} more' if len(labels) > 1 else ''}"
            for what, labels in (
                ("an index is out of range in", self.indexing),
                ("a number is too large for OpenVINO to get right in", self.arithmetic),
            )
            if labels
        ]
        return f"on: a call is refused if {', or if '.join(parts)}" if parts else None


def guard(model: Any, target: Target) -> Guarded:
    guarded = Guarded(model.clone())
    flags = _GraphGuard(guarded, guarded.model, target).run()
    # Where the CPU computes in BF16, it keeps FP32 for the nodes just before any output of another type.
    # Checks in floats need that. A check of an index would only slow the layers whose size it looks at.
    of_indices = [message for message in flags if target.on_cpu and message.endswith(_OUT_OF_RANGE)]
    for messages, kind in ((of_indices, "bf16"), (sorted(flags.keys() - of_indices), "u8")):
        if messages:
            guarded.flags[len(guarded.model.outputs)] = messages
            raised = op.concat([flags[message] for message in messages], 0)
            guarded.model.add_results([op.result(op.convert(raised, kind))])
    return guarded


class _GraphGuard:
    """Guards one graph, node by node. `given` has the facts of a body's parameters, where they are known."""

    def __init__(
        self, guarded: Guarded, model: Any, target: Target, given: dict[int, Facts] | None = None
    ) -> None:
        self._guarded, self._model, self._target, self._given = guarded, model, target, given
        self._facts: dict[Hashable, Facts] = {}
        self._flags: dict[str, Any] = {}
        self._label = ""
        self._origin = Origin.CONSTANTS

    def run(self) -> dict[str, Any]:
        """The flags, each a tensor of one boolean, by the message that it stands for."""
        if self._target.on_cpu:
            widen(self._model)
            keep_ties_in_order(self._model)
        nodes = self._model.get_ordered_ops()
        shaping = _only_shaping(nodes)
        for node in nodes:
            kind, inputs, outputs = node.get_type_name(), node.input_values(), node.outputs()
            self._label = f"{kind} {node.get_friendly_name()!r}"
            self._origin = origin = self._origin_of(node, kind, inputs)
            # Constants are folded in their own types. A size that goes wrong makes the run fail.
            checked = origin >= Origin.VALUES or (origin and node.get_instance_id() not in shaping)
            if checked:
                self._guard_indices(node, kind, inputs)
            found = self._range_of(node, kind, inputs)
            if self._target.on_cpu and (checked or kind == "Result"):
                self._guard_doubles(node, kind, inputs)
                found = self._guard_integers(node, kind, inputs, found)
            if self._target.on_cpu and kind == "Pad" and inputs[3:] and self._origin_at(inputs[3]):
                self._fail("would ignore its padding value, which is not a constant")
            if kind in _BODIES:
                self._guard_bodies(node, kind)
            for port in outputs:
                self._record(port, found)
                found = None
            if kind in ("Convolution", "Gather", "MatMul") and type_of(outputs[0]) not in INTEGERS:
                self._guarded.is_network |= origin >= Origin.VALUES
        return self._flags

    def _origin_of(self, node: Any, kind: str, inputs: list[Any]) -> Origin:
        if kind == "Parameter":
            known = (self._given or {}).get(self._model.get_parameter_index(node))
            return known.origin if known else Origin.INTEGER_INPUTS
        if kind == "ShapeOf":
            return Origin.CONSTANTS if inputs[0].get_partial_shape().is_static else Origin.SHAPES
        if kind == "ConvertLike":
            return self._origin_at(inputs[0])
        least = Origin.VALUES if kind in ("RandomUniform", "ReadValue", *_BODIES) else Origin.CONSTANTS
        return max([least, *map(self._origin_at, inputs)])

    def _range_of(self, node: Any, kind: str, inputs: list[Any]) -> Range | None:
        if kind == "Constant":
            return ranges.constant_range(node)
        if kind == "Parameter" and (known := (self._given or {}).get(self._model.get_parameter_index(node))):
            return known.range
        if type_of(node.output(0)) not in INTEGERS:
            return None
        return ranges.result_range(node, kind, [self._range(port) for port in inputs])

    def _record(self, port: Any, found: Range | None) -> None:
        whole = type_range(port)
        is_integer = type_of(port) in INTEGERS
        if found is None:  # what a run makes has 32 bits, and the runner holds inputs to that
            found = whole.cut_to(INT32) if is_integer and self._origin else whole
        origin = self._origin if is_integer else min(self._origin, Origin.VALUES)
        self._facts[_key(port)] = Facts(origin, found if found.within(whole) else whole)

    def _known(self, port: Any) -> Facts:
        return self._facts.get(_key(port)) or Facts(self._origin, ranges.ANYTHING)

    def _origin_at(self, port: Any) -> Origin:
        return self._known(port).origin

    def _range(self, port: Any) -> Range:
        return self._known(port).range

    # Indices

    def _guard_indices(self, node: Any, kind: str, inputs: list[Any]) -> None:
        message = f"{self._label} {_OUT_OF_RANGE}"
        for position, index, low, size in indices_of(node, kind, inputs, self._known):
            if low is None and self._target.is_tensorflow and self._origin_at(index) >= Origin.VALUES:
                low = 0
            fixed = isinstance(size, int)
            allowed = Range(-size if low is None else low, size - 1) if fixed else None
            # A range may rest on a flag, and so not hold in the very run that memory must be kept from.
            trusted = kind == "Gather" or not self._flags or not self._origin_at(index)
            if allowed and trusted and self._range(index).within(allowed):
                continue
            self._guarded.indexing.add(self._label)
            reason = allowed and f"{self._label} takes indices from {allowed.low} to {allowed.high}"
            if allowed and reason and self._limit_input(index, allowed, reason):
                continue
            if type_of(index) in INTEGERS:
                index = op.convert(index, "i64")
            size = op.convert_like(np.int64(size) if fixed else size, index)
            below = op.subtract(_like(-1, index), size) if low is None else _like(low - 1, index)
            flag = self._flag(
                op.logical_or(op.less_equal(index, below), op.greater_equal(index, size)), message
            )
            if kind != "Gather":  # which alone keeps within its memory
                _zero_if(flag, node, position)
        if kind.startswith("EmbeddingBagOffsets") and self._origin_at(inputs[2]):
            earlier, later = (
                op.slice(inputs[2], [first], [end], [1]) for first, end in ((0, -1), (1, INT32.high))
            )
            _zero_if(
                self._flag(op.greater(earlier, later), f"{self._label} got offsets that decrease"), node, 2
            )

    # Arithmetic

    def _guard_doubles(self, node: Any, kind: str, inputs: list[Any]) -> None:
        """FP64 may only pass straight through, or be converted from or to a narrower float."""
        result = type_of(node.output(0))
        if "f64" not in (result, *map(type_of, inputs[:3])) or kind in ("Identity", "Parameter", "ShapeOf"):
            return
        if kind in ("Convert", "ConvertLike") and result in ("bf16", "f16", "f32", "f64"):
            if type_of(inputs[0]) in INTEGERS:
                self._limit(inputs[0], IN_FP32)
            elif result != "f64":
                self._limit_input(inputs[0], FINITE_FP32, "OpenVINO reads this FP64 input as FP32")
            return
        if kind == "Result":
            source = _source(inputs[0], lambda each: each.get_type_name() == "Identity").get_node()
            if source.get_type_name() == "Parameter" or (
                source.get_type_name() == "Convert" and type_of(source.input_value(0)) != "f64"
            ):
                return
        elif self._origin < Origin.VALUES:
            return
        self._guarded.fault = (
            self._guarded.fault or f"OpenVINO would compute the FP64 of {self._label} in FP32"
        )

    def _guard_integers(self, node: Any, kind: str, inputs: list[Any], found: Range | None) -> Range | None:
        """Returns the range of the result, in the runs that raise no flag."""
        result = node.output(0)
        numbers = inputs[NUMBERS.get(kind, slice(0))]
        if kind in ("Convert", "ConvertLike"):
            return self._guard_conversion(inputs[0], result)
        if not numbers or type_of(numbers[0]) not in INTEGERS:
            return found
        spans = [self._range(port) for port in numbers]
        if kind in COMPARING:  # rounding keeps the order, so one exact side is enough
            if not any(span.within(IN_FP32) for span in spans):
                self._limit(max(numbers, key=self._origin_at), IN_FP32)
            return found
        if kind in MOVERS and not ranges.accumulates(node, kind):
            return found
        if kind in PICKERS:
            return found if found and found.within(IN_FP32) else self._limit(result, IN_FP32)
        if kind in ROUNDING:
            return self._guard_rounding(node, kind, numbers, found)
        if kind in SUMMING or kind in MOVERS:
            return self._guard_sum(node, kind, numbers)
        if kind in ("Maximum", "Minimum"):  # which an operand that is rounded or saturated does not upset
            if found and not found.within(IN_FP32):
                self._must_not_wrap(result, rebuilt(node, slice(2), _floats))
            return found
        for port in numbers:
            self._unsaturated(port)
        whole = type_range(result)
        if kind in WRAPPING and not (found and ranges.hull([found, *spans]).within(IN_FP32.cut_to(whole))):
            self._must_not_wrap(result, rebuilt(node, NUMBERS[kind], _floats))
        elif kind.endswith("Shift"):
            self._limit(numbers[1], Range(0, min(31, int(whole.high - whole.low).bit_length() - 1)))
            if kind == "BitwiseLeftShift":
                factor = op.power(np.float32(2), _floats(numbers[1]))
                self._must_not_wrap(result, op.multiply(_floats(numbers[0]), factor))
        elif kind == "BitwiseNot" and type_of(result) in ("u32", "u64"):
            self._fail("would lose its upper bits")
        return found and found.cut_to(whole.cut_to(INT32))

    def _guard_conversion(self, source: Any, result: Any) -> Range | None:
        kind, whole = type_of(result), type_range(result)
        if type_of(source) in INTEGERS:
            if kind in INTEGERS and not self._range(source).within(whole):
                return self._limit(source, whole.cut_to(UNSATURATED))
            if kind == "boolean":  # the least INT32 would come out false
                if self._range(source).low <= INT32.low:
                    self._limit(source, UNSATURATED)
            elif kind not in ranges.WIDE:
                self._unsaturated(source)
        elif kind in ("i32", *ranges.WIDE):  # narrower ones saturate, which is how pictures are made
            return self._limit(source, whole.cut_to(UNSATURATED))
        return self._range(source).cut_to(whole) if kind in INTEGERS else None

    def _guard_rounding(self, node: Any, kind: str, numbers: list[Any], found: Range | None) -> Range | None:
        result, divides = node.output(0), kind in ("Divide", "FloorMod", "Mod")
        hashes = self._origin == Origin.INTEGER_INPUTS and (divides or kind == "Power")
        if kind not in ("Clamp", "Relu"):
            for port in numbers:
                self._limit(port, DIVISIBLE if kind.endswith("Mod") else IN_FP32, likely=hashes)
        if divides and (divisor := self._range(numbers[1])).low <= 0 <= divisor.high:
            self._flag(op.equal(numbers[1], _like(0, numbers[1])), f"{self._label} divides by zero")
        if (
            kind == "Divide"
            and node.get_attributes()["m_pythondiv"]
            and any(self._range(port).low < 0 for port in numbers)
        ):
            # It is to round down, as when constants are folded, but the CPU plugin rounds towards zero.
            message = f"{self._label} has a negative quotient, which OpenVINO rounds wrongly; {ADVICE}"
            self._note_arithmetic(likely=False)
            a, b = map(_floats, numbers)
            excess = op.subtract(a, op.multiply(_floats(result), b))
            self._flag(op.less(op.multiply(excess, b), np.float32(0)), message)
        if divides and found:
            return found
        whole = type_range(result)
        return whole if whole.within(IN_FP32) else self._limit(result, IN_FP32.cut_to(whole))

    def _guard_sum(self, node: Any, kind: str, numbers: list[Any]) -> Range | None:
        """While the magnitudes add up to a number that FP32 holds, so does every partial sum."""
        result = node.output(0)
        readers = [each.get_node() for each in result.get_target_inputs()]
        if len(numbers) == 2 and all(self._range(port).within(QUANTISED) for port in numbers):  # noqa: SIM102
            if all(each.get_type_name() == "Convert" and type_of(each) == "f32" for each in readers):
                return None  # a quantised layer, whose sums are rounded to FP32 anyway
        changes = {"reduction": "sum"} if node.get_attributes().get("reduction") in ("mean", "sub") else {}
        total = rebuilt(
            node,
            NUMBERS[kind],
            lambda port: op.abs(_floats(port)),
            {"ReduceMean": "ReduceSum"}.get(kind, kind),
            changes,
        )
        most = 2**12 if kind == "ReduceL2" else IN_FP32.high
        allowed = Range(-most, most).cut_to(type_range(result))
        self._inexact(op.greater(total, np.float32(allowed.high)))
        return self._limit(result, allowed)

    def _must_not_wrap(self, result: Any, in_floats: Any) -> None:
        """A result that has wrapped is far from the same one in floats, or is of the wrong sign."""
        whole, got = type_range(result), _floats(result)
        tolerance = 0.5 if whole.within(IN_FP32) else 2**24
        self._inexact(op.greater(op.abs(op.subtract(got, in_floats)), np.float32(tolerance)))
        if whole.low == 0:
            self._inexact(op.less(got, np.float32(0)))

    def _unsaturated(self, port: Any) -> None:
        if not (span := self._range(port)).within(INT32):
            self._limit(port, UNSATURATED, likely=span != type_range(port))

    def _limit(self, port: Any, allowed: Range, *, likely: bool = False) -> Range:
        """Refuse the runs in which a tensor leaves `allowed`. Returns the range that it then lies in."""
        if (span := self._range(port)).within(allowed):
            return span
        reason = f"OpenVINO gets {self._label} right only from {allowed.low} to {allowed.high}; {ADVICE}"
        if port.get_node().get_type_name() == "Constant":
            self._fail(
                f"has a constant outside {allowed.low} to {allowed.high}, the range that it gets right"
            )
        elif self._limit_input(port, allowed, reason):
            self._note_arithmetic(likely)
        else:
            x = _floats(port)
            low, high = np.float32(allowed.low - 1), np.float32(allowed.high + 1)
            self._inexact(op.logical_or(op.less_equal(x, low), op.greater_equal(x, high)), likely)
            if known := self._facts.get(_key(port)):
                self._facts[_key(port)] = known._replace(range=span.cut_to(allowed))
        return span.cut_to(allowed)

    def _limit_input(self, port: Any, allowed: Range, reason: str) -> bool:
        """False unless the tensor holds the very values of an input."""
        source = _source(port, _keeps_values)
        if self._given is not None or source.get_node().get_type_name() != "Parameter":
            return False
        if not self._range(source).within(allowed):
            position = self._model.get_parameter_index(source.get_node())
            self._guarded.limits.append(InputLimit(position, allowed, reason))
        for each in (port, source):
            self._facts[_key(each)] = self._facts[_key(each)]._replace(
                range=self._range(each).cut_to(allowed)
            )
        return True

    def _inexact(self, wrong: Any, likely: bool = False) -> None:
        self._note_arithmetic(likely)
        self._flag(
            wrong, f"{self._label} meets a number that is too large for OpenVINO to get right; {ADVICE}"
        )

    def _note_arithmetic(self, likely: bool) -> None:
        arithmetic = self._guarded.arithmetic
        arithmetic[self._label] = likely or arithmetic.get(self._label, False)

    def _fail(self, what: str) -> None:
        self._guarded.fault = self._guarded.fault or f"on OpenVINO, {self._label} {what}"

    def _flag(self, wrong: Any, message: str) -> Any:
        """`wrong` holds any number of booleans. The flag is whether any is true."""
        flag = op.reduce_logical_or(op.reshape(wrong, [-1], False), [0], keep_dims=True)
        self._flags[message] = op.logical_or(self._flags[message], flag) if message in self._flags else flag
        return flag

    # Control flow

    def _guard_bodies(self, node: Any, kind: str) -> None:
        """A body's flags leave it as one, in an extra output. A loop carries that from turn to turn."""
        if kind == "If":
            parts = [(node.get_function(index), node.get_input_descriptions(index)) for index in (0, 1)]
        else:
            parts = [(node.get_function(), node.get_input_descriptions())]
        found = []
        for body, descriptions in parts:
            given = {}
            for each in descriptions:
                facts = self._facts[_key(node.input_value(each.input_index))]
                if type(each).__name__.startswith("Merged"):
                    whole = type_range(node.input_value(each.input_index))
                    made = whole if whole == ranges.ANYTHING else whole.cut_to(INT32)
                    facts = Facts(max(facts.origin, Origin.VALUES), ranges.hull([facts.range, made]))
                # Not all that is constant outside is folded inside.
                given[each.body_parameter_index] = facts._replace(origin=max(facts.origin, Origin.SHAPES))
            found.append(_GraphGuard(self._guarded, body, self._target, given).run())
        if not any(found):
            return
        results, lowered = [], op.constant(np.zeros(1, bool))
        for (body, _), flags in zip(parts, found, strict=True):
            before = op.constant(np.zeros(1, bool)) if kind == "If" else op.parameter([1], bool)
            results.append(
                op.result(op.reduce_logical_or(op.concat([before, *flags.values()], 0), [0], True))
            )
            body.add_results(results[-1:])
        if kind == "If":
            raised = node.set_output(*results)
        else:
            body.add_parameters([before])
            node.set_merged_input(before, lowered.output(0), results[0].output(0))
            raised = node.get_iter_value(results[0].output(0), -1)
        node.validate_and_infer_types()
        messages = [message for flags in found for message in flags]
        self._flag(raised, f"{', or '.join(messages[:3])} (in {kind} {node.get_friendly_name()!r})")


def _key(port: Any) -> Hashable:
    return port.get_node().get_instance_id(), port.get_index()


def _only_shaping(nodes: Sequence[Any]) -> set[int]:
    """The nodes whose integers end up as shapes, axes and the like, and never as numbers or indices."""
    shaping: set[int] = set()
    numbers: set[int] = set()
    for node in reversed(nodes):
        kind, identity = node.get_type_name(), node.get_instance_id()
        makes_integers = all(type_of(port) in (*INTEGERS, "boolean") for port in node.outputs())
        if makes_integers and identity not in numbers and kind not in ("Assign", "Result", *_BODIES):
            shaping.add(identity)
        elif kind != "ShapeOf":
            inputs = node.input_values()
            read = inputs if kind in _BODIES else inputs[NUMBERS.get(kind, slice(0))]
            if kind.startswith(("Gather", "Scatter", "Logical", "OneHot", "Select")):
                read = [*read, *inputs[:2]]
            numbers.update(port.get_node().get_instance_id() for port in read)
    return shaping


def _keeps_values(node: Any) -> bool:
    if node.get_type_name() == "Convert":  # one that narrows has a limit of its own
        return type_of(node) in INTEGERS and type_of(node.input_value(0)) in INTEGERS
    return node.get_type_name() in VIEWS


def _source(port: Any, through: Callable[[Any], bool]) -> Any:
    while through(node := port.get_node()):
        port = node.input_value(0)
    return port


def _floats(port: Any) -> Any:
    return op.convert(port, "f32")


def _like(number: int, port: Any) -> Any:
    return op.constant(number, port.get_element_type())


def _zero_if(flag: Any, node: Any, position: int) -> None:
    """Keeps a kernel from reading or writing out of bounds in a run that will be refused."""
    operand = node.input_value(position)
    keep = op.convert(op.logical_not(op.squeeze(flag, [0])), operand.get_element_type())
    node.input(position).replace_source_output(op.multiply(operand, keep).output(0))
