"""The table of operators. One that is missing here stops batching and keeps its model off the event loop.

Names are ONNX's, with `ms.` for the com.microsoft domain and `ml.` for ai.onnx.ml. Those that start with
`tg.` stand for operators of OpenVINO, or of older ONNX versions, that have no equal among them.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial, reduce

from tensorgate.backends.analysis import compute, layout, sizes
from tensorgate.backends.analysis.graph import Refusal, Step, Value

Rule = Callable[[Step], Value | list[Value]]  # a single value stands for every output
REST = range(1, 2**31)


@dataclass(frozen=True, slots=True)
class Operator:
    rule: Rule
    sizing: Container[int] = ()  # operands whose values set the shape of the result, or the amount of work
    takes_batch_size: Container[int] = ()  # operands in which the rule itself handles the batch size
    takes_row_numbers: Container[int] = ()  # likewise, for indices made from the numbers of the rows
    reads_values: bool = True
    fixed_work: bool = True
    random: bool = False  # its result varies from run to run, like an input
    per_row_sizes: bool = False  # the sizing operand has an entry for each row, which the rule checks

    def results(self, step: Step) -> list[Value]:
        result = self.rule(step)
        return result[: step.outputs] if isinstance(result, list) else [result] * step.outputs


def _refuse(reason: str) -> Rule:
    def rule(step: Step) -> Value:
        raise Refusal(reason)

    return rule


def _quantized(rule: Rule, *positions: int) -> Rule:
    """`rule` on the operands at `positions`. The others are scales and zero points."""

    def on_data(step: Step) -> Value | list[Value]:
        others = [operand for position, operand in enumerate(step.operands) if position not in positions]
        replace(step, operands=others).weights(0)
        return rule(replace(step, operands=[step.optional(position) for position in positions]))

    return on_data


def _arithmetic(calculate: Callable[..., sizes.Item]) -> Operator:
    return Operator(partial(compute.elementwise, calculate=calculate))


def _attention(per_row: Container[int], masks: Container[int], shared: Container[int]) -> Operator:
    return Operator(partial(compute.fused_attention, per_row=per_row, masks=masks, shared=shared))


_ROWS = {
    """Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Clip
    Cos Cosh Elu Erf Exp Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Mean Min Mish Neg Not Or Pow PRelu Reciprocal Relu Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu Xor tg.Elementwise ms.BiasAdd ms.BiasGelu
    ms.FastGelu ms.Gelu ms.QuickGelu ml.Binarizer""": Operator(compute.elementwise),
    "Identity ml.ZipMap": Operator(layout.identity),
    "Ceil Floor Round": _arithmetic(sizes.rounded),
    "Abs": _arithmetic(sizes.absolute),
    "Add": Operator(compute.add),
    "Sub": _arithmetic(sizes.subtract),
    "Mul": Operator(compute.multiply),
    "Div": _arithmetic(sizes.divide),
    "Mod": _arithmetic(sizes.remainder),
    "Max": _arithmetic(lambda *items: reduce(sizes.maximum, items)),
    "Equal": _arithmetic(sizes.equal),
    "Where": _arithmetic(sizes.choose),
    "Cast": Operator(compute.cast),
    "Dropout": Operator(compute.dropout),
    # Shapes and movement
    "Shape": Operator(layout.shape_of, reads_values=False),
    "Size": Operator(layout.size_of, reads_values=False),
    "Reshape": Operator(layout.reshape, REST, {1}),
    "Flatten": Operator(layout.flatten),
    "Squeeze": Operator(layout.squeeze, REST),
    "Unsqueeze": Operator(layout.unsqueeze, REST),
    "Transpose": Operator(layout.transpose, REST),
    "Expand": Operator(layout.expand, REST, {1}),
    "ConstantOfShape": Operator(layout.constant_of_shape, {0}, {0}),
    "Tile": Operator(layout.tile, REST, {1}),
    "Range": Operator(layout.arange, {0, 1, 2}, {1}),
    "Concat": Operator(layout.concat),
    "Split": Operator(layout.split, REST),
    "Slice": Operator(layout.slice_, REST, {2}),
    "tg.StridedSlice": Operator(layout.strided_slice, REST, {2}),
    "Pad": Operator(layout.pad, {1, 3}),
    "tg.PadEnds": Operator(layout.pad_ends, {1, 2}),
    "Gather": Operator(layout.gather, {2}, takes_row_numbers={1}),
    "GatherElements": Operator(layout.gather_elements),
    "GatherND": Operator(layout.gather_nd, takes_row_numbers={1}),
    "OneHot": Operator(layout.one_hot, {1}),
    "Resize": Operator(compute.resize, REST, {3}),
    # Along chosen axes
    "Softmax LogSoftmax Hardmax LpNormalization CumSum tg.Along": Operator(compute.along, REST),
    "tg.FlatSoftmax": Operator(partial(compute.trailing, default=1)),
    "tg.Roll": Operator(partial(compute.along, position=2), {2}),
    "Trilu": Operator(compute.triangle),
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare""": Operator(compute.reduction, REST),
    "ReduceProd": Operator(compute.product, REST),
    "ArgMax ArgMin": Operator(compute.arg_extreme),
    "TopK": Operator(compute.top_k, REST),
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": Operator(compute.layer_norm),
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization": Operator(compute.skip_layer_norm),
    # Within each sample
    "InstanceNormalization GroupNormalization LRN tg.PerSample ml.Imputer ml.Normalizer ml.Scaler": Operator(
        compute.per_sample
    ),
    "DepthToSpace SpaceToDepth tg.PerSampleResized": Operator(compute.per_sample_resized),
    "ConvTranspose": Operator(compute.transposed_convolution),
    "ml.LinearClassifier ml.LinearRegressor": Operator(compute.linear_scores),
    "ml.SVMClassifier ml.SVMRegressor ml.TreeEnsembleClassifier ml.TreeEnsembleRegressor": Operator(
        compute.scores
    ),
    "tg.PerSampleSized": Operator(compute.per_sample_resized, REST),
    "BatchNormalization": Operator(compute.batch_norm),
    "Conv ConvInteger ms.FusedConv": Operator(compute.convolution),
    "QLinearConv": Operator(partial(compute.convolution, weights=3)),
    "AveragePool LpPool MaxPool": Operator(compute.pool),
    "GlobalAveragePool GlobalLpPool GlobalMaxPool": Operator(compute.global_pool),
    # Products, recurrences and attention
    "MatMul Gemm ms.FusedGemm ms.FusedMatMul": Operator(compute.matmul),
    "Einsum": Operator(compute.einsum),
    "RNN GRU LSTM": Operator(compute.recurrent, {4}, per_row_sizes=True),
    "tg.GRUSequence": Operator(partial(compute.recurrent_batch_first, per_row=3), {2}, per_row_sizes=True),
    "tg.LSTMSequence": Operator(partial(compute.recurrent_batch_first, per_row=4), {3}, per_row_sizes=True),
    "tg.ScaledDotProductAttention": Operator(compute.attention),
    "Attention": _attention(per_row={0, 1, 2}, masks={3}, shared=()),
    "ms.Attention": _attention(per_row={0, 3}, masks={5}, shared={1, 2}),
    "ms.MultiHeadAttention": _attention(per_row={0, 1, 2, 4}, masks={5}, shared={3}),
    "ms.EmbedLayerNormalization": Operator(compute.embed_layer_norm),
    # Static quantisation
    "QuantizeLinear DequantizeLinear ms.QuantizeLinear ms.DequantizeLinear": Operator(compute.quantize),
    "MatMulInteger": Operator(_quantized(compute.matmul, 0, 1)),
    "ms.MatMulIntegerToFloat": Operator(_quantized(compute.matmul, 0, 1)),
    "QLinearMatMul": Operator(_quantized(compute.matmul, 0, 3)),
    "ms.QGemm": Operator(_quantized(compute.matmul, 0, 3, 6)),
    "ms.QLinearAdd ms.QLinearMul": Operator(_quantized(compute.elementwise, 0, 3)),
    "ms.QLinearLeakyRelu ms.QLinearSigmoid": Operator(_quantized(compute.elementwise, 0)),
    "ms.QLinearGlobalAveragePool": Operator(compute.global_pool),
    "ms.MatMulNBits": Operator(compute.packed_matmul),
    # Never batched
    "DynamicQuantizeLinear ms.DynamicQuantizeMatMul": Operator(
        _refuse("takes one scale from the whole batch")
    ),
    "Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Operator(
        _refuse("is random"), {0}, random=True
    ),
    "ScatterND ScatterElements": Operator(_refuse("may write to any row")),
    "If Loop Scan": Operator(_refuse("is control flow"), fixed_work=False),
    "Compress NonMaxSuppression NonZero Unique": Operator(
        _refuse("has a result whose size depends on values"), fixed_work=False
    ),
    "tg.State": Operator(_refuse("keeps state between calls"), fixed_work=False),
}

OPERATORS = {name: operator for names, operator in _ROWS.items() for name in names.split()}
UNKNOWN = Operator(_refuse("is not an operator known to keep rows apart"), fixed_work=False)
