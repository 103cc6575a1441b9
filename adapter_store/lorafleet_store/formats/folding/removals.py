"""Recomputes what PiSSA, OLoRA and KaSA take out of a weight, as a pair of factors."""

import numpy as np
from numpy.typing import NDArray

from lorafleet_store.formats.draft import Removal
from lorafleet_store.formats.update import Floats

Doubles = NDArray[np.float64]

TOLERANCE = 1e-7  # float32's rounding, which the trainer's own SVD did not get below
LANCZOS_BLOCK = 16


def removed(removal: Removal, weight: Floats, rank: int, scale: float) -> tuple[Floats, Floats]:
    """A and B. Each method projects the weight on a few vectors, so only those are sought."""
    if removal is Removal.FIRST_OF_QR:
        # The first columns of Q depend on the first columns of the weight alone.
        left = np.linalg.qr(weight[:, :rank].astype(np.float64)).Q.astype(np.float32)
        return left.T @ weight, left * np.float32(scale)
    is_tall = weight.shape[0] >= weight.shape[1]
    tall = weight if is_tall else weight.T
    found = _largest(tall, rank) if removal is Removal.LARGEST else _all(tall)[:, :rank]
    vectors = found.astype(np.float32)
    images = tall @ vectors
    return (vectors.T, images) if is_tall else (images.T, vectors)


def _all(tall: Floats) -> Doubles:
    """The right singular vectors, from the smallest up. Squaring needs the doubled precision."""
    wide = tall.astype(np.float64)
    return np.linalg.eigh(wide.T @ wide).eigenvectors


def _largest(tall: Floats, rank: int) -> Doubles:
    """By block Lanczos, run until it has converged. A whole SVD takes ten times as long."""
    size, width = tall.shape[1], max(LANCZOS_BLOCK, rank // 4)
    basis, projected = np.empty((size, 0)), np.empty((0, 0))
    block = np.random.default_rng(0).standard_normal((size, width))
    while basis.shape[1] + width <= size // 2:
        for _ in range(2):  # once leaves rounding errors, which grow
            block = np.linalg.qr(block - basis @ (basis.T @ block)).Q
        basis = np.hstack([basis, block])
        image = ((tall @ block.astype(np.float32)).T @ tall).T.astype(np.float64)
        projected = np.pad(projected, (0, width))
        projected[:, -width:] = basis.T @ image
        block = image - basis @ projected[:, -width:]
        if basis.shape[1] > rank:
            values, vectors = np.linalg.eigh(projected, UPLO="U")
            residuals = np.linalg.norm(block @ vectors[-width:, -rank:], axis=0)
            if (residuals <= TOLERANCE * values[-rank:]).all():
                return np.asarray(basis @ vectors[:, -rank:])
    return _all(tall)[:, -rank:]
