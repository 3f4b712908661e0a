"""Points the loader at another folder of compiled libraries, and the chooser back to its first call."""

import contextlib
from unittest import mock

from stratformer.ops import _native, backends
from stratformer.ops.backends import checks


def _forget():
    for cached in (_native._load, _native.supported_isas, _native._best_isa, checks._import):
        cached.cache_clear()
    backends._warned.clear()


@contextlib.contextmanager
def libraries_in(folder):
    with mock.patch.object(_native, "_FOLDER", folder), mock.patch.dict("os.environ") as environment:
        environment.pop("STRATFORMER_CPU_ISA", None)
        environment.pop("STRATFORMER_BACKEND", None)
        _forget()
        try:
            yield
        finally:
            _forget()
