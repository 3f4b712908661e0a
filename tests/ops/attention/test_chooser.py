"""Each backend's reasons for refusing, and what `auto` makes of them."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import stratformer
from stratformer._build_record import library_name
from stratformer.errors import InputError
from stratformer.ops import native
from stratformer.ops.attention.backends import checks, choose_backend, reference, self_check
from tests.ops.libraries import libraries_in

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BUILT = native._FOLDER

needs_kernels = pytest.mark.skipif(not native.available(), reason="needs the compiled kernels")


@pytest.fixture
def libraries(tmp_path):
    """A copy of the built libraries that a test may damage before their first use."""
    folder = tmp_path / "_lib"
    shutil.copytree(BUILT, folder) if BUILT.exists() else folder.mkdir()
    with libraries_in(folder):
        yield folder


@pytest.fixture
def shadow(libraries, tmp_path, monkeypatch):
    """Replaces a package with one whose import runs the given line."""

    def replace(package, line):
        (tmp_path / f"{package}.py").write_text(line)
        monkeypatch.syspath_prepend(tmp_path)
        for module in (package, "stratformer.ops.attention.backends.scatter"):
            monkeypatch.setitem(sys.modules, module, None)  # so that the undo also removes a stand-in
            del sys.modules[module]

    return replace


@pytest.fixture
def gpu(libraries, monkeypatch):
    """Pretends that there is a GPU of the given architecture, and no torch-scatter."""

    def pretend(architecture, torch_built_for=()):
        amd = isinstance(architecture, str)
        monkeypatch.setattr(torch.version, "hip", "6.4" if amd else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: architecture)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(torch_built_for))
        monkeypatch.setitem(checks.CHECKS, "scatter", lambda *_: checks.Refusal("package missing"))
        monkeypatch.setattr(checks, "self_check", lambda *_: None)

    return pretend


def choose_quietly(device, dtype=torch.float32):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return choose_backend("auto", device, dtype)


def assert_refused(name, device, reason):
    """By name it raises. Auto takes another backend, and warns once."""
    with pytest.raises(InputError, match=reason):
        choose_backend(name, device, torch.float32)
    with pytest.warns(UserWarning, match=f"{reason}.*Remedy: "):
        choice = choose_backend("auto", device, torch.float32)
    assert choice.name in ("scatter", "reference")
    assert choose_quietly(device) == choice


@needs_kernels
def test_auto_takes_the_kernel_and_is_quiet_where_nothing_could_be_faster(libraries):
    assert choose_quietly(CPU).name == "cpu"
    assert "unsupported dtype torch.float64" in choose_quietly(CPU, torch.float64).reason
    assert choose_quietly(torch.device("mps")).name == "reference"


def test_the_variable_replaces_auto_only(monkeypatch):
    monkeypatch.setenv("STRATFORMER_BACKEND", "reference")
    assert choose_backend("auto", CPU, torch.float32).name == "reference"
    monkeypatch.setenv("STRATFORMER_BACKEND", "flash")
    assert choose_backend("reference", CPU, torch.float32).name == "reference"
    with pytest.raises(InputError, match="STRATFORMER_BACKEND=flash is unknown; choose from auto, cpu, triton"):
        choose_backend("auto", CPU, torch.float32)


@pytest.mark.parametrize(("name", "device"), [("cpu", "cuda"), ("triton", "mps"), ("scatter", "mps")])
def test_a_backend_refuses_devices_that_it_has_no_code_for(name, device):
    with pytest.raises(InputError, match=f"unsupported device {device}"):
        choose_backend(name, torch.device(device), torch.float32)


@needs_kernels
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: shutil.rmtree(path.parent), "not built"),
        (lambda path: path.write_bytes(b"junk"), "library broken"),
        (lambda path: path.write_bytes(b""), "library broken"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "library broken"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"sf_interface", b"xx_interface")), "library broken"),
        (lambda path: path.write_bytes(path.read_bytes().replace(_interface(), b"0" * 16)), "library stale"),
    ],
    ids=["missing", "junk", "empty", "cut short", "foreign", "stale"],
)
def test_a_bad_library_is_a_reason_and_not_a_crash(libraries, damage, reason):
    damage(libraries / library_name("portable", sys.platform))
    assert_refused("cpu", CPU, reason)


def _interface():
    return native.build_record().interface.encode()


@pytest.mark.skipif("avx2" not in native.supported_isas(), reason="needs two instruction sets")
def test_a_bad_fast_library_leaves_the_slower_ones(libraries, monkeypatch):
    for isa in native.ISAS[1:]:
        (libraries / library_name(isa, sys.platform)).write_bytes(b"junk")
    with pytest.warns(UserWarning, match="portable kernels instead of avx.*library broken"):
        assert native.isa() == "portable"
    for isa, reason in [("avx2", "library broken"), ("neon", "there is no such instruction set")]:
        monkeypatch.setenv("STRATFORMER_CPU_ISA", isa)
        with pytest.raises(InputError, match=f"STRATFORMER_CPU_ISA={isa} cannot run: {reason}"):
            native.isa()


def test_junk_libraries_and_no_other_packages_leave_ops_and_layers_working(tmp_path):
    package = shutil.copytree(Path(stratformer.__file__).parent, tmp_path / "stratformer")
    (package / "ops" / "_lib").mkdir(exist_ok=True)
    for name in [*(library_name(isa, sys.platform) for isa in native.ISAS), "build.json"]:
        (package / "ops" / "_lib" / name).write_text("junk")
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['scipy', 'lightning', 'hydra', 'torch_scatter', 'triton']))\n"
        "import torch, stratformer.layers\n"
        "from stratformer.ops import AttentionPattern, sparse_attention\n"
        "q, offsets = torch.ones(3, 1, 8), torch.tensor([0, 3])\n"
        "print(sparse_attention(q, q, q, AttentionPattern.from_offsets(offsets, offsets)).sum().item())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "STRATFORMER_BACKEND"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "24.0", done.stderr
    assert done.stderr.count("library broken") == 1


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("raise OSError('undefined symbol: _ZN2at')", "package broken: importing torch-scatter raised OSError"),
        ("raise ModuleNotFoundError(name='torch_scatter')", "package missing: torch-scatter"),
    ],
)
def test_a_torch_scatter_that_does_not_import_is_passed_over(shadow, line, reason):
    shadow("torch_scatter", line)
    with pytest.raises(InputError, match=reason):
        choose_backend("scatter", CPU, torch.float32)
    assert choose_quietly(CPU, torch.float64).name == "reference"


@pytest.mark.parametrize(
    ("line", "reason"),
    [("raise ModuleNotFoundError(name='triton')", "package missing: triton"), ("__version__ = '3.1.0'", "too old")],
)
def test_a_gpu_without_a_fit_triton_is_told_so(gpu, shadow, line, reason):
    gpu((9, 0))
    shadow("triton", line)
    assert_refused("triton", GPU, reason)


@pytest.mark.parametrize(
    ("architecture", "built_for", "reason"),
    [
        ((7, 5), [], "unsupported architecture sm_75"),
        ("gfx906:sramecc+:xnack-", ["gfx906"], "unsupported architecture gfx906"),
        ("gfx942:sramecc+:xnack-", ["gfx90a", "gfx1100"], "gfx942: this torch was built for gfx90a, gfx1100"),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name(gpu, architecture, built_for, reason):
    gpu(architecture, built_for)
    assert_refused("triton", GPU, reason)


@pytest.mark.parametrize("architecture", [(8, 0), (12, 0), "gfx942:sramecc+:xnack-"])
def test_a_supported_gpu_gets_triton(gpu, architecture):
    pytest.importorskip("triton")
    gpu(architecture, ["gfx942"])
    assert choose_quietly(GPU, torch.bfloat16).name == "triton"
    assert choose_quietly(GPU, torch.float64).name == "reference"


def _wrong_table_gradient(problem, *arguments):
    reference.backward(problem, *arguments)
    arguments[-1].key_table[30] *= 1.5


def _cannot_compile(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("backward", "reason"),
    [(_wrong_table_gradient, "the gradient of key_table differs"), (_cannot_compile, "Failed to find C compiler")],
)
def test_the_self_check_catches_a_bad_kernel_once(monkeypatch, backward, reason):
    monkeypatch.setattr(self_check, "_verdicts", {})
    kernels, state = SimpleNamespace(forward=reference.forward, backward=backward), torch.get_rng_state()
    refusal = self_check.self_check(kernels, CPU, torch.float32)
    assert reason in refusal.reason
    assert self_check.self_check(None, CPU, torch.float32) is refusal
    assert torch.equal(torch.get_rng_state(), state)
