"""Write synthetic film reviews, and a classifier of them that holds its own tokeniser."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

HERE = Path(__file__).parent
PARTS = ["plot", "acting", "music", "ending", "script", "pace"]
VERDICTS = {
    "negative": ["dull", "awful", "clumsy", "tedious", "flat"],
    "positive": ["superb", "moving", "clever", "lovely", "gripping"],
}
FORMS = [
    "The {0} was {2} and the {1} was {3}.",
    "A {2} film with a {3} {0}.",
    "I saw it last night, and found the {0} {2}.",
    "{2} {0}, {3} {1}.",
]

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
labels = rng.choice(list(VERDICTS), 200)
texts = [
    rng.choice(FORMS).format(*rng.permutation(PARTS)[:2], *rng.permutation(VERDICTS[label]))
    for label in labels
]
table = pd.DataFrame({"text": [text[0].upper() + text[1:] for text in texts], "label": labels})
table.to_csv(HERE / "data.csv", index=False)

tokeniser = layers.TextVectorization(output_sequence_length=12, name="tokeniser")
tokeniser.adapt(texts)
model = keras.Sequential(
    [
        keras.Input((), dtype="string", name="text"),
        tokeniser,
        layers.Embedding(tokeniser.vocabulary_size(), 8, mask_zero=True, name="embedding"),
        layers.GlobalAveragePooling1D(name="mean"),
        layers.Dense(1, "sigmoid", name="label"),
    ],
    name="reviews",
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
model.fit(tf.constant(texts), labels == "positive", epochs=15, verbose=2)
model.save(HERE / "model.keras")
