"""Seeded data with known properties."""

import torch


def generator(seed, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def classification(n, classes, seed=0, *, spread=3.0, true_spread=2.0, device="cpu"):
    """Logits of one spread, with labels drawn at another: a model that is wrong about itself."""
    random = generator(seed, device)
    noise = torch.randn(n, classes, generator=random, device=device)
    race = torch.empty_like(noise).exponential_(generator=random).log_()
    labels = race.sub_(noise, alpha=true_spread).argmin(1)
    return noise.mul_(spread), labels
