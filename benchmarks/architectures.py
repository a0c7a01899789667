"""Checks all four kinds of gradient on real architectures, against a plain tape on batches of one.

    pip install . keras-hub keras==3.15.1 'tokenizers<1' huggingface_hub safetensors
    pip install scikit-learn sentencepiece
    python benchmarks/architectures.py [NAME...]

The keras-hub models are downloaded from huggingface.co. Each model runs in a process of its own,
so that its peak memory is its own.
"""

import resource
import subprocess
import sys
import time
from collections import Counter

import numpy as np

ROWS = 4
SENTENCES = [
    "The film starts slowly, but by the second half it has earned every one of its quiet moments.",
    "A dull story, badly told.",
    "Nobody in the cast seems to believe a word of the script, and neither did I.",
    "Warm, funny and far better than its title suggests.",
]


def photos(size):
    """Crops of the two photographs that ship with scikit-learn, with values from 0 to 255."""
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    crops = [images[n % 2][100 : 100 + size, 90 * n : 90 * n + size] for n in range(1, ROWS + 1)]
    return np.stack(crops).astype("float32")


def application(name, module, dtype="float32"):
    """Random weights. BatchNormalization's statistics come from the photographs, as in training."""
    import keras

    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    model = getattr(keras.applications, name)(weights=None)
    x = getattr(keras.applications, module).preprocess_input(photos(224)).astype(dtype)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)
    model.compile(loss="sparse_categorical_crossentropy")
    return model, x, np.arange(ROWS)


def resnet18():
    import keras
    import keras_hub

    model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
    x, model.preprocessor = np.asarray(model.preprocessor(photos(224))), None
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, x, np.arange(ROWS)


def distilbert():
    import keras_hub

    preset = "hf://distilbert/distilbert-base-uncased"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
    model.preprocessor.sequence_length = 32
    x, model.preprocessor = model.preprocessor(SENTENCES), None
    return model, x, np.array([1, 0, 0, 1])


def gpt2():
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset("hf://openai-community/gpt2")
    model.preprocessor.sequence_length = 32
    (x, y, weights), model.preprocessor = model.preprocessor(SENTENCES), None
    return model, x, y, weights


MODELS = {
    "ResNet50": lambda: application("ResNet50", "resnet50"),
    "MobileNetV2": lambda: application("MobileNetV2", "mobilenet_v2"),
    "EfficientNetB0": lambda: application("EfficientNetB0", "efficientnet"),
    "MobileNetV2, float64": lambda: application("MobileNetV2", "mobilenet_v2", "float64"),
    "ResNet-18": resnet18,
    "DistilBERT": distilbert,
    "GPT-2": gpt2,
}


def oracle(model, data, watched, last):
    """Eager batches of one. `watched` holds layers whose first output is differentiated too."""
    import tensorflow as tf

    weights, kept = model.trainable_weights, {}
    for layer in watched:

        def call(*args, _call=layer.call, _layer=layer, **kwargs):
            output = _call(*args, **kwargs)
            kept.setdefault(_layer, output)
            return output

        vars(layer)["call"] = call
    found = {"norms": [], "last": [], "layers": [], "input": []}
    total = [0] * len(weights)
    for row in range(ROWS):
        kept.clear()
        x, *labels = tf.nest.map_structure(lambda a, n=row: tf.constant(a[n : n + 1]), data)
        with tf.GradientTape() as tape:
            point = x if tf.is_tensor(x) else None
            tape.watch([] if point is None else point)
            loss = model.compute_loss(x, labels[0], model(x, training=False), *labels[1:])
        sources = [kept[watched[0]], kept[watched[1]] if point is None else point, weights]
        at_layer, at_input, gradients = tape.gradient(loss, sources)
        gradients = [tf.convert_to_tensor(gradient).numpy() for gradient in gradients]
        found["norms"].append([np.sqrt(np.square(g).sum(dtype=np.float64)) for g in gradients])
        found["last"].append(flat(gradients[position] for position in last))
        found["layers"].append(at_layer[0])
        found["input"].append(at_input[0])
        for position, gradient in enumerate(gradients):
            total[position] += gradient / ROWS
    for layer in watched:
        del vars(layer)["call"]
    return found | {"aggregate": total}


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def error(got, want):
    pairs = [(np.ravel(a), np.ravel(b)) for a, b in zip(got, want, strict=True)]
    wrong = sum(np.square(a - b).sum(dtype=np.float64) for a, b in pairs)
    return np.sqrt(wrong / sum(np.square(b).sum(dtype=np.float64) for _, b in pairs))


def check(name):
    from gradscope.models.runtime import import_tensorflow

    tf = import_tensorflow(quiet=True)
    import keras

    import gradscope
    from gradscope.models.naming import Names

    keras.utils.set_random_seed(0)
    model, *data = MODELS[name]()
    data = tuple(tf.nest.map_structure(np.asarray, data))
    names = Names(model)
    kinds = (keras.layers.Conv2D, keras.layers.Dense)
    inner = [key for key, layer in names.layers.items() if isinstance(layer, kinds)]
    middle = inner[len(inner) // 2]
    tables = [layer for layer in names.layers.values() if isinstance(layer, keras.layers.Embedding)]

    began = time.perf_counter()
    norms = gradscope.per_example(model, data, store="norms")
    seconds = time.perf_counter() - began
    last = gradscope.per_example(model, data, weights="last")
    at_layer = gradscope.intermediate(model, data, layer=middle)
    at_input = gradscope.input_gradients(model, data)
    mean = gradscope.aggregate(model, data)
    findings = gradscope.doctor(model, data).records["findings"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    positions = [list(norms).index(weight) for weight in last]
    want = oracle(model, data, [names.layers[middle], *tables[:1]], positions)
    errors = [
        error(mean.values(), want["aggregate"]),
        error(norms.values(), np.transpose(want["norms"])),
        error([flat(last[w][row] for w in last) for row in range(ROWS)], want["last"]),
        error(at_layer[middle], want["layers"]),
        error(next(iter(at_input.values())), want["input"]),
    ]
    methods = Counter(t["method"].split(":")[0] for t in norms.tensors if t["group"] == "norms")
    alarms = [finding["code"] for finding in findings if finding["severity"] != "note"]
    cells = [
        name,
        f"{methods['rule']} of {methods.total()}",
        *(f"{value:.0e}" for value in errors),
        f"{seconds:.0f} s",
        f"{peak:.1f} GiB",
        ", ".join(alarms) or "none",
    ]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        check(sys.argv[1])
    else:
        print(
            "| model | weights by rule | aggregate | norms | last layer | intermediate | input "
            "| norms, cold | peak memory | doctor's alarms |\n" + "|---" * 10 + "|",
            flush=True,
        )
        for name in sys.argv[1:] or MODELS:
            subprocess.run([sys.executable, __file__, name], check=True)
