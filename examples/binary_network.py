"""Train a network with binary layers on scikit-learn's digits, then freeze it to packed weights."""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from oddmul.nn import BinaryConv2d, BinaryLinear, freeze

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--picture", default="binary_network.png")
options = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
test, train = torch.randperm(len(labels)).tensor_split([360])

# A binary layer takes the sign of its input, so the batch norm before it sets the thresholds.
model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    BinaryConv2d(32, 64, 3, padding=1),
    nn.MaxPool2d(2),
    nn.BatchNorm2d(64),
    nn.Flatten(),
    BinaryLinear(1024, 10),
)
optimiser = torch.optim.Adam(model.parameters(), 3e-3)
for _ in range(options.epochs):
    for batch in train[torch.randperm(len(train))].split(64):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()


def size():
    return sum(tensor.nbytes for tensor in model.state_dict().values())


in_floats, before = model.eval()(images[test]), size()
with torch.no_grad():
    packed = freeze(model)(images[test])
guesses = packed.argmax(1)
print(f"Accuracy {(guesses == labels[test]).float().mean():.1%}. Freezing took {before:,} bytes to {size():,}.")
print(f"The packed layers give the same outputs: {torch.equal(packed, in_floats)}.")

figure, panels = plt.subplots(4, 10, figsize=(8, 4), layout="constrained")
for axes, row, guess in zip(panels.flat, test, guesses):
    axes.imshow(images[row, 0], cmap="binary")
    axes.set_title(str(int(guess)), color="black" if guess == labels[row] else "red")
    axes.axis("off")
figure.savefig(options.picture)
