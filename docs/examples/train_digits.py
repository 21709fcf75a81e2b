"""Train `digits.onnx`, and save some digits that it has not seen in `digits.npz`.

Needs torch, onnx and scikit-learn. The data are scikit-learn's copy of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
HELD_OUT, SAMPLES = 297, 8


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    layers = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)]
    network = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    for _ in range(15):
        for batch in torch.randperm(len(images) - HELD_OUT).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()

    network.append(nn.Softmax(-1)).eval()
    right = network(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]
    print(f"{int(right.sum())} of {HELD_OUT} held-out digits are right")
    torch.onnx.export(
        network,
        (images[:1],),
        HERE / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )
    np.savez_compressed(HERE / "digits.npz", image=images[-HELD_OUT:][:SAMPLES].numpy())


if __name__ == "__main__":
    main()
