"""Larq Compute Engine's side of a race: `python larq_peer.py FOLDER THREADS`. Each line in asks for one run."""

import sys

import larq
import larq_compute_engine as engine
import numpy as np
import tensorflow as tf

folder, threads = sys.argv[1], int(sys.argv[2])
x, weights = np.load(f"{folder}/x.npy"), np.load(f"{folder}/weights.npy")
signs = {"input_quantizer": "ste_sign", "kernel_quantizer": "ste_sign", "kernel_constraint": "weight_clip"}
image = tf.keras.Input(x.shape[1:], batch_size=len(x))
model = tf.keras.Model(image, larq.layers.QuantConv2D(len(weights), 3, padding="same", use_bias=False, **signs)(image))
model.set_weights([weights.transpose(1, 2, 3, 0)])
converted = engine.convert_keras_model(model)
assert b"LceBconv2d" in converted
runners = [engine.testing.Interpreter(converted, threads, use_indirect_bgemm=way).interpreter for way in (False, True)]
for way, runner in enumerate(runners):
    np.save(f"{folder}/{way}.npy", runner.predict([x])[0])
print("ready", flush=True)
for line in sys.stdin:
    runners[int(line)].predict([x])
    print(flush=True)
