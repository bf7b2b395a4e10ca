"""Small SavedModels and TFLite files, each written by TensorFlow itself into the folder of one version."""

from contextlib import contextmanager

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as tflite
from flatbuffers import flexbuffers
from tensorflow.core.protobuf import saved_model_pb2

v1 = tf.compat.v1
info = v1.saved_model.utils.build_tensor_info
PREDICT, CLASSIFY, REGRESS = (f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress"))

ECHOED = [
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool, tf.string),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64, tf.qint8),
]


def signature(inputs, outputs, method=PREDICT):
    def infos(tensors):
        return {key: info(tensor) for key, tensor in tensors.items()}

    return v1.saved_model.build_signature_def(infos(inputs), infos(outputs), method)


@contextmanager
def tf1(folder, tags=("serve",)):
    """Build a graph in the block, and put its signatures into the dict."""
    with tf.Graph().as_default(), v1.Session() as session:
        signatures = {}
        yield signatures
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            tags,
            signatures,
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()


def estimator(folder, vocabulary):
    """TF1: y = 2x + 1 over Examples or floats, words looked up in an asset, and some untidy signatures."""
    with tf1(folder) as signatures:
        examples = v1.placeholder(tf.string)
        described = {
            "x": tf.io.FixedLenFeature([1], tf.float32),
            "n": tf.io.FixedLenFeature([1], tf.int64, [0]),
            "s": tf.io.FixedLenFeature([1], tf.string, ["none"]),
        }
        features = tf.io.parse_example(examples, described)
        x = tf.identity(features["x"])  # an inner tensor, which Predict feeds
        y = v1.Variable(2.0, use_resource=False) * x + 1
        shifted = y + tf.cast(features["n"], tf.float32)
        labels = tf.concat([features["s"], tf.fill(tf.shape(x), "other")], 1)
        word = v1.placeholder(tf.string, [None])
        table = tf.lookup.StaticHashTable(_lines_of(vocabulary), -1)
        counter, delta = v1.Variable(0.0, use_resource=False), v1.placeholder(tf.float32)
        sparse = v1.sparse_placeholder(tf.float32)
        signatures.update(
            serving_default=signature({"x": x}, {"y": y}),
            regress=signature({"inputs": examples}, {"outputs": shifted}, REGRESS),
            classify=signature(
                {"inputs": examples}, {"classes": labels, "scores": tf.concat([y, -y], 1)}, CLASSIFY
            ),
            wide=signature({"inputs": examples}, {"outputs": tf.concat([y, y], 1)}, REGRESS),
            lookup=signature({"word": word}, {"id": table.lookup(word)}),
            add=signature({"delta": delta}, {"count": v1.assign_add(counter, delta)}),
            count=signature({}, {"count": counter}),
            mislabelled=signature({"x": x}, {"y": y, "x": x}, "mine"),
            sparse=signature({"x": sparse}, {"y": sparse.values}),
        )
        signatures["mislabelled"].inputs["x"].dtype = tf.string.as_datatype_enum
        signatures["mislabelled"].outputs["y"].dtype = tf.int32.as_datatype_enum


def echo(folder):
    """y = x, with a signature named after each type, and "pair" for two at once."""
    with tf1(folder) as signatures:
        for dtype in ECHOED:
            x = v1.placeholder(dtype)
            signatures[dtype.name] = signature({"x": x}, {"y": tf.identity(x)})
        a, b = v1.placeholder(tf.float32), v1.placeholder(tf.string)
        signatures["pair"] = signature({"a": a, "b": b}, {"p": tf.identity(a), "q_bytes": tf.identity(b)})


def plus(folder, amount, tags=("serve",)):
    """y = x + amount. "seen" tells each row the shape of the batch it ran in, and "calls" counts runs."""
    with tf1(folder, tags) as signatures:
        x, calls = v1.placeholder(tf.float32, [None]), v1.Variable(0.0)
        with tf.control_dependencies([calls.assign_add(1.0)]):
            y = x + amount
        rows = v1.placeholder(tf.float32, [None, None])
        shape = tf.tile(tf.shape(rows)[None], [tf.shape(rows)[0], 1])
        signatures.update(
            serving_default=signature({"x": x}, {"y": y}),
            calls=signature({}, {"calls": tf.identity(calls)}),
            seen=signature({"x": rows}, {"y": rows + amount, "shape": shape}),
            total=signature({"x": x}, {"y": tf.reduce_sum(x)}),
        )


def module(folder, vocabulary):
    """TF2: a variable, a table from an asset, an input with a default, and ways to fail or to take long."""
    root = tf.Module()
    root.weight = tf.Variable(3.0)
    root.table = tf.lookup.StaticHashTable(_lines_of(vocabulary), -1)
    floats, integers = tf.TensorSpec([None], tf.float32), tf.TensorSpec([], tf.int64)

    @tf.function(input_signature=[floats, floats])
    def scale(x, offset):
        return {"y": root.weight * x + offset, "negated": -x}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def lookup(word):
        return {"id": root.table.lookup(word)}

    @tf.function(input_signature=[integers])
    def spin(turns):
        return {"turns": tf.while_loop(lambda turn: turn < turns, lambda turn: [turn + 1], [turns * 0])[0]}

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def read(name):
        return {"text": tf.io.read_file(tf.strings.join([str(folder), name], "/"))}

    tf.saved_model.save(
        root, folder, {"serving_default": scale, "lookup": lookup, "spin": spin, "read": read}
    )
    file = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    saved.meta_graphs[0].signature_def["serving_default"].defaults["offset"].CopyFrom(
        tf.make_tensor_proto([10.0])
    )
    file.write_bytes(saved.SerializeToString())


def keras_export(folder):
    """Returns the model, whose own answers are the right ones."""
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,), name="features"), *layers])
    model(np.zeros((1, 4)))
    model.export(folder, verbose=False)
    return model


def with_tflite(folder):
    """A SavedModel of sum = a + b and product = a * b, with its conversion beside it."""
    root = tf.Module()
    rows = tf.TensorSpec([None], tf.float32)
    root.both = tf.function(lambda a, b: {"sum": a + b, "product": a * b}, input_signature=[rows, rows])
    root.twice = tf.function(lambda x: {"y": x * 2}, input_signature=[rows])
    root.text = tf.function(
        lambda x: {"y": tf.gather(x, [1, 0])}, input_signature=[tf.TensorSpec([None], tf.string)]
    )
    signatures = {"serving_default": root.both, "twice": root.twice, "text": root.text}
    tf.saved_model.save(root, folder, signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), list(signatures))
    (folder / "model.tflite").write_bytes(converter.convert())


def with_signature_defs(content, serialised):
    """A TFLite file with the metadata entry that TensorFlow Serving reads."""
    model, buffer, entry = tflite.ModelT.InitFromPackedBuf(content, 0), tflite.BufferT(), tflite.MetadataT()
    buffer.data = np.frombuffer(flexbuffers.Dumps(serialised), np.uint8)
    entry.name, entry.buffer = "signature_defs_metadata", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata.append(entry)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def _lines_of(file):
    index = tf.lookup.TextFileIndex
    return tf.lookup.TextFileInitializer(str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
