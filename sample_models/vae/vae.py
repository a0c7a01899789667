"""A variational autoencoder whose loss exists only in its train_step. It has no `call`."""

import keras
import tensorflow as tf
from keras import layers, ops


class VAE(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder = keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layers.Conv2D(8, 4, 4, activation="relu", name="conv"),
                layers.Flatten(),
                layers.Dense(8, name="code"),
            ]
        )
        self.decoder = keras.Sequential(
            [
                keras.Input((4,)),
                layers.Dense(7 * 7 * 8, activation="relu", name="expand"),
                layers.Reshape((7, 7, 8)),
                layers.Conv2DTranspose(1, 4, 4, name="logits"),
            ]
        )
        self.seeds = keras.random.SeedGenerator(0)
        self.mean_loss = keras.metrics.Mean(name="loss")

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
            errors = ops.binary_crossentropy(images, logits, from_logits=True)
            divergence = ops.exp(log_variance) + mean**2 - 1 - log_variance
            loss = ops.mean(ops.sum(errors, axis=(1, 2, 3)) + ops.sum(divergence, axis=1) / 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"loss": self.mean_loss.result()}
