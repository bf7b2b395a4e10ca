"""MLflow's flavours that run on our own backends, with no MLflow installed."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from tensorgate.backends import Context, NoOptions, registry
from tensorgate.backends.tabular import mlmodel
from tensorgate.backends.tabular.mlmodel import MLModel
from tensorgate.core.servable import DEFAULT_SIGNATURE, Runner
from tensorgate.core.tables import Prediction, Table
from tensorgate.core.tensors import BYTES


def load(file: Path, context: Context) -> Runner:
    model = mlmodel.read(file)
    inner, kind = model.model_file(file.parent)
    if kind == "onnx":
        return _onnx(inner, model, context)

    from tensorgate.backends.tabular import files

    saved = files.READERS[kind](inner, context)
    saved = saved._replace(differences={**mlmodel.version_differences(file.parent), **saved.differences})
    method = model.pyfunc.get("predict_fn")
    return files.serve(saved, inner, context, partial(_signed, model.table()), method=method)


def _signed(signed: Table | None, own: Table) -> Table:
    """The signature's columns, with what the model knows of them."""
    if signed is None or (own.named and not signed.named):
        return own
    columns = []
    for place, column in enumerate(signed.columns):
        same: Any = own.names.get(column.name) or own.names.get(column.name.replace(" ", "_"))
        same = same if own.named else own.names.get(str(place))
        if same and same.known:  # MLflow calls a column of categories a string, whatever they are
            column = column._replace(
                known=same.known, dtype=same.dtype if column.dtype == BYTES else column.dtype
            )
        columns.append(column)
    return replace(signed, columns=tuple(columns), takes_codes=own.takes_codes)


def _onnx(file: Path, model: MLModel, context: Context) -> Runner:
    """It stays the tensor model that it is. A signature of columns says how they fill its one input."""
    spec = structs.replace(context.spec, file=None, options={})
    spec = structs.replace(spec, runtime=None) if spec.runtime == "mlflow" else spec
    runner = registry.load(registry.choose(file, spec), replace(context, spec=spec, options=NoOptions()))
    assert isinstance(runner, Runner)
    signature, table = runner.description.signature(), model.table()
    if table and table.named and len(signature.inputs) == 1:
        [(name, tensor)] = signature.inputs.items()
        if tensor.dtype != BYTES and tensor.fits((1, len(table.columns))):
            columns = tuple(column._replace(dtype=tensor.dtype, required=True) for column in table.columns)
            table = replace(table, columns=columns, matrix=name, only_matrix=tensor.dtype)
            signature = replace(signature, table=table)
    runner.description = replace(
        runner.description, signatures={DEFAULT_SIGNATURE: signature}, prediction=Prediction(None)
    )
    runner.renames_itself = True
    return runner
