"""The timing baseline of `manipt fit`: open_clip's features and scikit-learn's regression.

Usage: plain_fit.py DIRECTORY [MODEL]
"""

import sys

import open_clip
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


@torch.no_grad()
def main(directory: str, name: str = "hf-hub:timm/ViT-B-16-SigLIP2") -> None:
    """Print the held-out accuracy of the open_clip model `name` on the images in `directory`."""
    tag = None if name.startswith("hf-hub:") else "openai"
    model, _, preprocess = open_clip.create_model_and_transforms(name, pretrained=tag)
    dataset = ImageFolder(directory, preprocess)
    batches = (model.eval().encode_image(x, normalize=True) for x, _ in DataLoader(dataset, 16))
    features, labels = torch.cat(list(batches)).numpy(), dataset.targets
    train, test, train_labels, test_labels = train_test_split(
        features, labels, test_size=0.2, stratify=labels
    )
    print(
        LogisticRegression(alpha=0.01, max_iter=1000)
        .fit(train, train_labels)
        .score(test, test_labels)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
