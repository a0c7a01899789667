"""LeNet-5 as a subclassed model with no get_config, so only its weights can be saved."""

import tensorflow as tf
from tensorflow import keras


class LeNet5(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv1 = keras.layers.Conv2D(6, 5, activation="relu")
        self.pool1 = keras.layers.MaxPooling2D()
        self.conv2 = keras.layers.Conv2D(16, 5, activation="relu")
        self.pool2 = keras.layers.MaxPooling2D()
        self.flatten = keras.layers.Flatten()
        self.dense1 = keras.layers.Dense(120, activation="relu")
        self.dense2 = keras.layers.Dense(84, activation="relu")
        self.output_layer = keras.layers.Dense(10)

    def call(self, x):
        x = self.pool1(self.conv1(x))
        x = self.pool2(self.conv2(x))
        x = self.dense2(self.dense1(self.flatten(x)))
        return tf.nn.softmax(self.output_layer(x))
