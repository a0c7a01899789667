"""The autoencoder's custom layer: pass this file to --code."""

import keras


class ReconstructionLoss(keras.layers.Layer):
    """Pass the reconstruction on, and add its mean squared error to the model's loss."""

    def call(self, original, reconstruction):
        self.add_loss(keras.ops.mean(keras.ops.square(original - reconstruction)))
        return reconstruction
