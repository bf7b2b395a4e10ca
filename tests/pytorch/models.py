"""Run with PyTorch: saves small models in the folder given, with PyTorch's own answers in answers.pickle."""

import copy
import dataclasses
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

ROOT = Path(sys.argv[1])
ROWS = {0: Dim("rows", max=64)}
answers = {}
torch.manual_seed(0)


def place(name, suffix):
    (ROOT / "models" / name / "1").mkdir(parents=True)
    return ROOT / "models" / name / "1" / f"model{suffix}"


def export(name, model, arguments, shapes=(ROWS,), keywords=None):
    program = torch.export.export(copy.deepcopy(model).eval(), arguments, keywords, dynamic_shapes=shapes)
    torch.export.save(program, place(name, ".pt2"))


def record(name, inputs, outputs):
    def plain(value):
        if not isinstance(value, Tensor):
            return value
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()

    answers[name] = tuple({key: plain(value) for key, value in each.items()} for each in (inputs, outputs))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@dataclasses.dataclass
class Report:
    total: Tensor
    parts: tuple
    absent: None = None


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


torch.export.register_dataclass(Report, serialized_type_name="elsewhere.Report")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="elsewhere.Pair")


class Nested(nn.Module):
    def forward(self, x, pair, count, *, scale, negate):
        total = (x.sum(1) + pair["a"].sum(1)) * scale * count
        return Report(-total if negate else total, (pair["b"][0] + 1, Pair(x.amin(1), x.amax(1))))


class Mutating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, x):
        x.mul_(2)
        self.seen[1:].add_(x.sum(0)[1:])
        return x + self.seen


class Scripted(nn.Module):
    def forward(self, x: Tensor, words: list[str], times: int = 2, bias: Tensor | None = None):
        y = x * times if bias is None else x * times + bias
        return y, [word.upper() for word in words]


class Keyed(nn.Module):
    def forward(self, features: dict[str, Tensor]):
        return {"sum": features["a"] + features["b"], "difference": features["a"] - features["b"]}


class Two(nn.Module):
    def forward(self, a, b):
        return Pair(a - b, a + b)


class Tupled(nn.Module):
    def forward(self, ids, state):
        return [ids + 1, state[0] - state[1]]


cnn = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    nn.Dropout(0.5), nn.Linear(4, 5), nn.Softmax(-1),
)  # fmt: skip
pictures, x = torch.rand(4, 3, 8, 8), torch.rand(4, 3)
cnn(pictures)  # moves the running statistics
torch.jit.script(cnn).save(place("cnn_scripted", ".pt"))
torch.export.save(torch.export.export(cnn, (pictures,)), ROOT / "training.pt2")
torch.jit.trace(copy.deepcopy(cnn), pictures, check_trace=False).save(ROOT / "training.pt")
export("cnn", cnn, (pictures,), ({**ROWS, 2: Dim("height", min=5, max=32)},))
torch.jit.trace(cnn.eval(), pictures).save(place("cnn_traced", ".pt"))
for name in ("cnn", "cnn_scripted", "cnn_traced"):
    record(name, {"input": (other := torch.rand(1, 3, 11, 8))}, {"output": cnn(other)})
torch.save(cnn.state_dict(), ROOT / "weights.pth")
torch.save(cnn, ROOT / "module.pt")

pair, keywords = {"a": torch.rand(4, 5), "b": [torch.arange(4)]}, {"scale": torch.tensor(2.0), "negate": True}
shapes = {"x": ROWS, "pair": {"a": ROWS, "b": [ROWS]}, "count": Dim.DYNAMIC, "scale": None, "negate": None}
export("nested", Nested(), (x, pair, 3), shapes, keywords)
total, (plus, (low, high)), _ = vars(Nested()(x, pair, 7, **keywords)).values()
record(
    "nested",
    {"x": x, "pair_a": pair["a"], "pair_b_0": pair["b"][0], "count": [7], "scale": keywords["scale"]},
    {"total": total, "parts_0": plus, "parts_1_low": low, "parts_1_high": high},
)

half = nn.Linear(3, 2).bfloat16()
export("half", half, (x.bfloat16(),))
record("half", {"input": x.bfloat16()}, {"output": half(x.bfloat16())})

export("mutating", Mutating(), (x.clone(),))
torch.jit.script(Mutating()).save(place("mutating_scripted", ".pt"))
for name in ("mutating", "mutating_scripted"):
    record(name, {"x": x}, {"output": Mutating()(x.clone())})

torch.jit.script(Scripted()).save(place("scripted", ".pt"))
record("scripted", {"x": x, "words": [b"a"], "bias": x}, {"output_0": x * 3, "output_1": [b"A"]})
torch.jit.script(Keyed()).save(place("keyed", ".pt"))
record("keyed", {"a": x, "b": x * x}, Keyed()({"a": x, "b": x * x}))
torch.jit.script(Two()).save(place("two", ".pt"))
record("two", {"a": x, "b": x * x}, Two()(x, x * x)._asdict())
ids = torch.arange(3)
torch.jit.trace(Tupled(), (ids, (x, x + 1)), strict=False).save(place("tupled", ".pt"))
record("tupled", {"ids": ids, "state_0": x, "state_1": x * x}, {"output_0": ids + 1, "output_1": x - x * x})

mlp = nn.Sequential(
    Function(lambda x: torch.hstack([x, x[:, [0, 2]]])), nn.Linear(5, 8), nn.BatchNorm1d(8), nn.SELU(),
    nn.AlphaDropout(), Function(lambda x: x.view(x.size(0), -1)), nn.Linear(8, 2),
)  # fmt: skip
export("mlp", mlp, (x,), ({0: Dim.AUTO},))
record("mlp", {"input": x}, {"output": mlp.eval()(x)})
lowered = torch.export.load(ROOT / "models/cnn/1/model.pt2").run_decompositions()
torch.export.save(lowered, place("cnn_lowered", ".pt2"))

MIXING = {
    "centred": lambda x: x - x.mean(0),
    "running": lambda x: x.cumsum(-2),
    "by_count": lambda x: x / x.shape[0],
    "clipped": lambda x: x.clamp(max=x.max() * 100),
    "picked": lambda x: x[x[:, 0].argsort()],
    "reversed": lambda x: x.flip(0),
    "numbered": lambda x: x + torch.arange(x.shape[0])[:, None],
    "refolded": lambda x: x.t().contiguous().view(-1, 3),
}
for name, function in MIXING.items():
    export(f"mixes_{name}", Function(function), (x,), ({0: Dim.DYNAMIC},))

(ROOT / "answers.pickle").write_bytes(pickle.dumps(answers))
