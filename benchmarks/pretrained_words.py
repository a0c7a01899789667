"""Explains distilgpt2's next token and DistilBERT's class, and compares with a plain tape.

    python benchmarks/pretrained_words.py [REPORT.html]    # needs what architectures.py does

DistilBERT's own weights are pretrained, and its head is new.
"""

import sys

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import gradscope


def plain(model, text, table, score):
    """The gradient at the table's first output. `score` takes the output and the last position."""
    x = getattr(model.preprocessor, "generate_preprocess", model.preprocessor)([text])
    kept, call = [], table.call
    vars(table)["call"] = lambda *a, **k: kept.append(call(*a, **k)) or kept[-1]
    with tf.GradientTape() as tape:
        value = score(model(x)[0], np.flatnonzero(x["padding_mask"][0])[-1])
    del vars(table)["call"]
    return tape.gradient(value, kept[0]).numpy()


def compare(model, text, score, **options):
    model.preprocessor.sequence_length = 16
    got = gradscope.input_gradients(model, np.array([text]), **options)["token_ids"]
    want = plain(model, text, model.backbone.token_embedding, score)
    print(f"relative error {np.linalg.norm(got - want) / np.linalg.norm(want):.0e}")
    options |= {"method": "integrated", "check": True}
    print(result := gradscope.input_gradients(model, np.array([text]), **options))
    return result


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    gpt = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    paris, london = map(gpt.preprocessor.tokenizer.token_to_id, ("ĠParis", "ĠLondon"))
    first = compare(
        gpt,
        "The Eiffel Tower is in the city of",
        lambda logits, last: logits[last, paris] - logits[last, london],
        of="class: Paris",
        against=" London",
    )
    preset = "hf://distilbert/distilbert-base-uncased"
    bert = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
    second = compare(bert, "A dull story, badly told.", lambda z, _: z[1], of="class:1")
    for path in sys.argv[1:]:
        gradscope.report([first, second], output=path)
