"""On random programs, every way to run agrees with eager execution: values, gradients, errors."""

import pytest

from tensorad._compiler import schedule
from tests.compiler import sanitized
from tests.compiler.agreement import check_many
from tests.compiler.programs import FORMS
from tests.tools import missing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_replay(poisoned_pool):
    check_many(50, 0, "replay")


def test_native(each_compiler, poisoned_pool):
    check_many(10, each_compiler, "native")


@pytest.mark.parametrize("form", FORMS)
def test_other_arguments_and_transforms(form, backend, poisoned_pool):
    check_many(3 if backend == "native" else 8, form + backend, backend, form=form)


@pytest.mark.emulated
@pytest.mark.parametrize("backend", [None, "replay", "native"], ids=["eager", "replay", "graph"])
def test_emulated_cuda(backend, emulated_cuda):
    check_many(20, str(backend), backend, "cuda")


@pytest.mark.emulated
@pytest.mark.parametrize("form", FORMS)
def test_other_arguments_and_transforms_on_emulated_cuda(form, emulated_cuda):
    check_many(4, form, "native", "cuda", form=form)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "replay", "native"], ids=["eager", "replay", "graph"])
def test_gpu(backend, real_cuda):
    check_many(20, str(backend), backend, "cuda")


def test_a_planted_fault_is_found(monkeypatch):
    """Every update takes over the buffer of its root, though the old value may be read later."""
    monkeypatch.setattr(schedule, "last_reads", lambda steps: {})
    with pytest.raises(AssertionError, match="of the gradients, values and arguments"):
        for start in range(1, 13):  # one seed's programs are too much alike
            check_many(30, start, "replay", shrink=False)


@pytest.fixture
def sanitizers():
    if sanitized.runtime() is None:
        missing("needs Linux, gcc and its libasan")


def test_generated_code_is_clean_under_the_sanitizers(sanitizers):
    done = sanitized.launch("--programs", "3")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("fault", "report"), [("overrun", "heap-buffer-overflow"), ("misaligned", "misaligned address")]
)
def test_the_sanitizers_catch_a_planted_fault(fault, report, sanitizers):
    done = sanitized.launch("--fault", fault)
    assert done.returncode and report in done.stderr
