"""Pieces of a config.pbtxt."""


def tensor(side, name, datatype, dims, more=""):
    return f' {side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }} '


def control(name, values, kind=None):
    return (
        f' control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind or name} {values} }} }} '
    )


def parameters(**values):
    return "".join(
        f' parameters {{ key: "{k}" value {{ string_value: "{v}" }} }} ' for k, v in values.items()
    )


def ensemble(declared, *steps):
    """A step is `MODEL OWN=TENSOR ...`. The model's own names that begin with y are its outputs."""

    def step(model, *pairs):
        maps = (
            f'{"output" if own.startswith("y") else "input"}_map {{ key: "{own}" value: "{name}" }}'
            for own, name in (pair.split("=") for pair in pairs)
        )
        return f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}'

    listed = "\n".join(step(*each.split()) for each in steps)
    return f'platform: "ensemble" {declared} ensemble_scheduling {{ {listed} }}\n'
