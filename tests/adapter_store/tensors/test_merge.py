"""Sums and merges, against PEFT's own and against dense arithmetic."""

import numpy as np
import pytest
import torch
from peft.utils import merge_utils
from pydantic import ValidationError

from lorafleet.errors import InvalidRequestError
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.canonical import CanonicalAdapter, CanonicalHeader
from lorafleet_store.tensors.merge import MergeRecipe, write_merge
from lorafleet_store.tensors.mix import write_mix
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, ModuleUpdate

HEADER = CanonicalHeader(tenant="t", base_fingerprint="f")
# Only the first adapter has `lone`. `wide` is larger than the sketch, and `experts` has three.
SHAPES = {"both": (48, 40), "lone": (24, 40), "wide": (300, 400), "experts": (3, 16, 24)}
SCALES = (0.7, -0.4)


def random_update(random, shape, rank):
    *experts, outputs, inputs = shape
    return ModuleUpdate(
        a=random.standard_normal((*experts, rank, inputs), np.float32),
        b=random.standard_normal((*experts, outputs, rank), np.float32),
        bias_delta=None if experts else random.standard_normal(outputs, np.float32),
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for name, rank, modules in [("a", 4, SHAPES), ("b", 6, SHAPES.keys() - {"lone"})]:
        updates = [(m, random_update(random, SHAPES[m], rank)) for m in sorted(modules)]
        canonical.write_canonical(HEADER, updates, folder / name)
    return [folder / "a", folder / "b"]


def dense(file):
    return {module: update.b @ update.a for module, update in CanonicalAdapter(file).items()}


def exact_sum(files):
    parts = [dense(file) for file in files]
    return {m: sum(s * p.get(m, 0) for s, p in zip(SCALES, parts, strict=True)) for m in SHAPES}


def merge(files, output, scales=SCALES, **recipe):
    adapters = [(CanonicalAdapter(file), scale) for file, scale in zip(files, scales, strict=True)]
    return write_merge(adapters, MergeRecipe(**recipe), HEADER, output)


def cut(matrix, rank):
    u, values, vt = np.linalg.svd(matrix, full_matrices=False)
    return (u[..., :rank] * values[..., None, :rank]) @ vt[..., :rank, :]


def distance(found, expected):
    squares = [
        sum(np.square(m).sum() for m in ms)
        for ms in ([found[module] - expected[module] for module in expected], expected.values())
    ]
    return float(np.sqrt(squares[0] / squares[1]))


def test_a_sum_is_exact_at_the_summed_rank(files, tmp_path):
    write_mix(list(zip(files, SCALES, strict=True)), tmp_path / "sum")
    assert distance(dense(tmp_path / "sum"), exact_sum(files)) < 1e-6
    mixed, first, second = map(CanonicalAdapter, [tmp_path / "sum", *files])
    assert (mixed.rank, len(mixed["lone"].a)) == (10, 4)
    expected = 0.7 * first["both"].bias_delta - 0.4 * second["both"].bias_delta
    np.testing.assert_allclose(mixed["both"].bias_delta, expected, atol=1e-6)

    assert merge(files, tmp_path / "merged") == 0
    assert (tmp_path / "merged").read_bytes() == (tmp_path / "sum").read_bytes()


@pytest.mark.parametrize("rank", [1, 5, 10, 500])
def test_svd_is_the_nearest_of_its_rank(files, tmp_path, rank):
    merge(files, tmp_path / "out", method="svd", rank=rank)
    best = {module: cut(update, rank) for module, update in exact_sum(files).items()}
    assert distance(dense(tmp_path / "out"), best) < 1e-4
    assert CanonicalAdapter(tmp_path / "out").rank == min(rank, 10)


def test_ties_is_pefts(files, tmp_path):
    merge(files, tmp_path / "out", scales=(0.6, 0.6), method="ties", density=0.3)
    for module in ("both", "wide"):
        updates = [torch.tensor(dense(file)[module]) for file in files]
        expected = cut(merge_utils.ties(updates, torch.tensor([0.6, 0.6]), 0.3).numpy(), 6)
        assert distance(dense(tmp_path / "out"), {module: expected}) < 1e-3


def test_ties_elects_signs_after_scaling(files, tmp_path):
    """Or an adapter that is subtracted would vote as if it were added."""
    merge(files, tmp_path / "out", method="ties", rank=40)
    updates = [torch.tensor(s * dense(f)["both"]) for f, s in zip(files, SCALES, strict=True)]
    expected = merge_utils.ties(updates, torch.ones(2), 0.5).numpy()
    assert distance(dense(tmp_path / "out"), {"both": expected}) < 1e-4


def test_dare_drops_at_random_and_rescales(files, tmp_path):
    merge(files[:1], tmp_path / "out", scales=[1], method="dare", density=0.25, rank=300)
    ratios = (dense(tmp_path / "out")["wide"] / dense(files[0])["wide"]).round(1)
    assert np.mean(ratios == 4) == pytest.approx(0.25, abs=0.01)
    assert np.mean(ratios == 0) == pytest.approx(0.75, abs=0.01)


def test_dare_follows_its_seed(files, tmp_path):
    for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
        merge(files, tmp_path / name, method="dare", seed=seed)
    first, again, other = ((tmp_path / name).read_bytes() for name in ("first", "again", "other"))
    assert first == again != other


@pytest.mark.parametrize("method", ["svd", "ties", "dare"])
def test_the_reported_error_is_the_true_one(files, tmp_path, method):
    reported = merge(files, tmp_path / "out", method=method)
    assert reported == pytest.approx(distance(dense(tmp_path / "out"), exact_sum(files)), rel=1e-3)
    assert reported > 0.1


@pytest.mark.parametrize("method", ["sum", "svd", "ties", "dare"])
def test_an_overflow_is_refused(tmp_path, method):
    huge = np.full((2, 2), 1e37, np.float32)
    canonical.write_canonical(HEADER, [("m", ModuleUpdate(a=huge, b=huge))], tmp_path / "huge")
    with pytest.raises(InvalidRequestError, match="overflows float32"):
        merge([tmp_path / "huge"], tmp_path / "out", [100 if method == "sum" else 1], method=method)


def test_a_setting_that_would_be_ignored_is_refused():
    with pytest.raises(ValidationError, match=r"sum takes no rank.*svd or ties or dare"):
        MergeRecipe(rank=4)


@pytest.mark.parametrize("scale", [-1, 1e-4])
def test_a_token_that_was_cut_stays_cut(tmp_path, scale):
    cut_short = ModuleUpdate(bias_delta=np.array([2, MASKED_LOGIT_BIAS], np.float32))
    canonical.write_canonical(HEADER, [("lm_head", cut_short)], tmp_path / "part")
    write_mix([(tmp_path / "part", scale / 2)] * 2, tmp_path / "sum")
    assert CanonicalAdapter(tmp_path / "sum")["lm_head"].bias_delta == pytest.approx(
        [2 * scale, MASKED_LOGIT_BIAS]
    )
