"""From images to logits, labels and metrics."""
