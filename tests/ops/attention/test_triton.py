"""What the conformance suite cannot see of the Triton backend: its work lists, its order of sums, and compilation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stratformer.models.backbones.stratified.original import original_name
from stratformer.ops.attention.backends import self_check
from stratformer.ops.attention.backends.problem import Problem, dropout_hash
from tests.models.golden import CASES, Golden
from tests.ops.attention.cases import Case
from tests.ops.attention.oracle import TABLES, run_backend
from tests.ops.conformance import GPU, deterministic_algorithms, use_backend

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from stratformer.ops.attention.backends import triton as kernels  # noqa: E402
from stratformer.ops.attention.backends.triton import arguments, plan  # noqa: E402
from stratformer.ops.attention.backends.triton.tiles import dropout_factors  # noqa: E402

SCRIPT = Path(__file__).resolve().parents[3] / "scripts" / "compile_kernels.py"


@pytest.fixture
def backend(monkeypatch):
    return use_backend("triton", monkeypatch)


def problem_of(query_counts, key_counts, device="cpu"):
    query_offsets, key_offsets = (torch.tensor([0, *counts]).cumsum(0) for counts in (query_counts, key_counts))
    q, k = (torch.empty(1, 2, 16, device=device).expand(sum(counts), -1, -1) for counts in (query_counts, key_counts))
    fields = dict.fromkeys(Problem._fields) | {"scale": 1, "position_offset": 0, "inverse_step": 1, "dropout": 0.5}
    offsets = {"query_offsets": query_offsets.to(device), "key_offsets": key_offsets.to(device)}
    return Problem(**fields | offsets | {"q": q, "k": k, "v": k})


@pytest.mark.parametrize("seed", range(20))
def test_work_lists_cover_every_group_within_their_bounds(seed, monkeypatch):
    monkeypatch.setattr(plan, "resident_programs", lambda _: 528)
    generator = torch.Generator().manual_seed(seed)
    queries, keys = ((top ** torch.rand(1 + seed**2, generator=generator)).long() - 1 for top in (300, 10**5))
    made = plan.Plan(problem_of(queries.tolist(), keys.tolist()), plan.TileShape(queries=4, keys=8, warps=1))
    spans = (keys / made.work.span).ceil().long()
    items = (queries / 4).ceil().long() * spans
    assert made.splits or spans.max() <= 1
    for work, expected in [(made.work, items), *([(made.split_work(), items * (spans > 1))] if made.splits else [])]:
        assert work.used == expected.sum() <= work.size
        assert torch.equal(work.groups[: work.used], torch.repeat_interleave(expected))


def test_one_long_key_list_is_spread_over_the_device(monkeypatch):
    monkeypatch.setattr(plan, "resident_programs", lambda _: 528)
    monkeypatch.setattr(plan, "WIDEN_TILES", False)
    problem = problem_of([100], [35_000])
    assert plan.Plan(problem, plan.row_tile(problem)).work.used * problem.q.shape[1] > 500


def test_planning_reads_no_tensor_on_the_host():
    problem = problem_of([3, 40], [7, 900], device="meta")
    assert plan.Plan(problem, plan.row_tile(problem)).split_work().groups.is_meta


def test_deterministic_sums_do_not_depend_on_the_order_of_the_groups(backend):
    """The interpreter runs programs in order, so only a different order shows what a GPU's scheduler could do."""
    call = Case(((2, 9),) * 6, heads=1, tables=TABLES[:1]).build(torch.float32)
    queries, keys = (torch.tensor([group[side] for group in reversed(call.groups)]).flatten() for side in (0, 1))
    with deterministic_algorithms():
        first = run_backend(call, *backend)
        call.pattern.query_index, call.pattern.key_index = queries, keys
        second = run_backend(call, *backend)
    assert all(torch.equal(first[name], second[name]) for name in ("out", "grad_q", "grad_k", "grad_v"))


@triton.jit
def _store_dropout_factors(a, pairs, out):
    head = tl.program_id(0).to(tl.int64)
    tl.store(out + head * 64 + tl.arange(0, 64), dropout_factors(a, tl.load(pairs + tl.arange(0, 64)), head))


def test_dropout_of_pairs_beyond_32_bits(backend):
    seed, pairs = torch.tensor([2**62 - 12345]), torch.arange(64) * (2**30 + 7)
    problem = problem_of([1], [1], backend.device)._replace(seed=seed.to(backend.device))
    factors = torch.empty(3, 64, device=backend.device)
    _store_dropout_factors[(3,)](arguments.kernel_arguments(problem), pairs.to(backend.device), factors)
    assert torch.equal(factors.cpu(), 2.0 * (dropout_hash(seed, pairs, torch.arange(3)[:, None]) >= 2**23))


def test_the_kernels_pass_their_self_check(backend, monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    assert self_check.self_check(kernels, backend.device, torch.float16) is None


def golden_case(shared, case, device, monkeypatch):
    monkeypatch.setenv("STRATFORMER_BACKEND", "triton")
    golden = Golden.load(shared, case)
    return golden, golden.model().to(device), golden.batch().to(device)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES if GPU else ["s3dis"])
def test_golden_logits(backend, shared, case, monkeypatch):
    golden, model, batch = golden_case(shared, case, backend.device, monkeypatch)
    with torch.no_grad():
        torch.testing.assert_close(model(batch).cpu(), golden.arrays["logits"], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(GPU is None, reason="takes minutes in the interpreter")
@pytest.mark.parametrize("case", CASES)
def test_golden_loss_and_gradients(backend, shared, case, monkeypatch):
    golden, model, batch = golden_case(shared, case, backend.device, monkeypatch)
    loss = torch.nn.functional.cross_entropy(
        model.train()(batch).cpu(), golden.arrays["labels"].long(), ignore_index=-1
    )
    loss.backward()
    assert loss.item() == pytest.approx(golden.arrays["train_loss"].item(), abs=1e-5)
    gradients = {original_name(name, model): parameter.grad for name, parameter in model.named_parameters()}
    for name, expected in golden.gradients.items():
        assert (gradients[name].cpu() - expected).abs().max() <= 1e-3 * max(expected.abs().max(), 1e-4), name


@pytest.mark.slow
def test_every_kernel_compiles_for_each_gpu():
    targets = "sm_80", "sm_90", "gfx942"
    done = subprocess.run([sys.executable, SCRIPT, "--targets", *targets], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {(row["target"], row["kernel"]) for row in map(json.loads, done.stdout.splitlines())} == {
        (target, kernel)
        for target in targets
        for kernel in ("forward", "merge", "backward", "table", "convolve", "conv_weight")
    }
