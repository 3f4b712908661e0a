"""Points the loader at another folder of compiled libraries, and the chooser back to its first call."""

import contextlib
from unittest import mock

from stratformer.ops import native
from stratformer.ops.attention import backends
from stratformer.ops.attention.backends import checks


def _forget():
    for cached in (native._load, native.supported_isas, native._best_isa, checks._import):
        cached.cache_clear()
    backends._warned.clear()


@contextlib.contextmanager
def libraries_in(folder):
    with mock.patch.object(native, "_FOLDER", folder), mock.patch.dict("os.environ") as environment:
        environment.pop("STRATFORMER_CPU_ISA", None)
        environment.pop("STRATFORMER_BACKEND", None)
        _forget()
        try:
            yield
        finally:
            _forget()
