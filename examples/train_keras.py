"""Fits a Keras model to scikit-learn's digits, on whichever back end KERAS_BACKEND names."""

import keras
from sklearn.datasets import load_digits

import forebay as fb
from forebay.keras import dataset

if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32") / 16
    training = fb.Loader(fb.Arrays(images[300:], labels[300:]), 64, shuffle=True)
    held_out = fb.Loader(fb.Arrays(images[:300], labels[:300]), 100)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(dataset(training), epochs=4, verbose=0)
    print(f"held-out accuracy: {model.evaluate(dataset(held_out), verbose=0)[1]:.3f}")
