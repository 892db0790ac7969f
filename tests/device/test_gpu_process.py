"""What needs a fresh process: contexts, fork, faults, exit and a driver that will not start."""

from pathlib import Path

import pytest

import standin
from support import run_script

PRELUDE = f"""
        import sys; sys.path.insert(0, {str(Path(standin.__file__).parent)!r})
        import gc, itertools, os, threading, numpy as np, standin, forebay as fb
"""


def test_a_fresh_thread_feeding_the_second_gpu_makes_no_context_on_the_first():
    run_script(f"""{PRELUDE}
        import torch
        seen = []
        pipeline = fb.prefetch([np.ones(1 << 18)] * 4, "cuda:1")
        for _ in range(2):  # torch has started CUDA by the second pass
            thread = threading.Thread(target=lambda: seen.extend(b.device.index for b in pipeline))
            thread.start(), thread.join()
        assert seen == [1] * 8
        assert standin.context_active(1) and not standin.context_active(0)
    """)


def test_numpy_alone_makes_no_context_and_a_named_gpu_asks_for_a_framework():
    run_script(f"""{PRELUDE}
        import warnings
        assert standin.count("calls") == 0
        list(fb.prefetch([np.ones(3)], "cpu")), fb.memory_stats()
        assert standin.count("calls") == 0
        with warnings.catch_warnings(record=True) as caught:
            list(fb.prefetch([np.ones(3)]))
        assert len(caught) == 1
        try: next(fb.prefetch([np.ones(3)], "cuda"))
        except ValueError as error: assert 'framework="torch"' in str(error)
        else: raise AssertionError
        assert not standin.context_active(0) and "torch" not in sys.modules

        def source():
            import torch
            yield torch.ones(1)
        assert next(fb.prefetch(source)).is_cuda
    """)


def test_pinning_takes_within_five_percent_of_the_batch():
    run_script(f"""{PRELUDE}
        size = int(129.5 * 2**20)
        list(fb.prefetch([np.ones(size, np.uint8)], "cuda", framework="torch"))
        assert size <= standin.count("peak_pinned_bytes") <= 1.05 * size
    """)


def test_steady_state_allocates_registers_and_frees_nothing_over_epochs():
    run_script(f"""{PRELUDE}
        import torch
        source = [(np.ones(3 << 20, np.uint8), np.ones(100, np.uint8))] * 30
        pipeline = fb.prefetch(source, "cuda", depth=2)
        made = []
        for epoch in range(20):
            for batch in pipeline:
                for leaf in batch: standin.step(0, leaf.data_ptr(), leaf.nbytes)
            calls = map(standin.count, ["cuMemAlloc", "cuMemHostRegister", "cudaMalloc"])
            made.append((*calls, torch.cuda.memory_reserved()))

        # When the working set is first reached depends on timing, but its size does not.
        slots, blocks, _, _ = made[-1]
        assert slots <= 7 and blocks <= 12, made
        assert made[0][2:] == made[-1][2:], made
        assert any(len(set(made[i : i + 3])) == 1 for i in range(18)), made
        for never in ["cuMemFree", "cuMemHostUnregister", "cuMemHostAlloc", "pageable_copies"]:
            assert standin.count(never) == 0, never
        assert standin.count("h2d_bytes") == 600 * ((3 << 20) + 100)
        assert standin.violations() == []
    """)


def test_a_forked_child_frees_what_it_inherits_without_a_cuda_call():
    run_script(f"""{PRELUDE}
        source = ((np.full(1 << 18, i), np.full(1 << 18, i)) for i in range(12))
        batches = fb.prefetch(source, "cuda", framework="torch", keep_on_host=[1])
        on_gpu, on_host = next(batches)
        if (child := os.fork()) == 0:
            assert not on_host.numpy().any()
            batches.close()
            del batches, on_host
            gc.collect()
            assert next(fb.prefetch([np.ones(1 << 18)], "cpu")).all()
            try: fb.prefetch([], "cuda:0")
            except RuntimeError as error: assert "spawn" in str(error)
            else: raise AssertionError
            os._exit(standin.count("calls"))
        assert os.waitpid(child, 0)[1] == 0
        assert [int(x.cpu()[-1]) for x, _ in batches] == list(range(1, 12))
        assert standin.violations() == []
    """)


def test_a_device_fault_reaches_the_consumer_and_the_process_exits_cleanly():
    output = run_script(f"""{PRELUDE}
        source = itertools.repeat(np.ones(1 << 18))
        batches = fb.prefetch(source, "cuda", framework="torch", depth=0)
        kept = next(batches)
        standin.fail("cuMemcpyHtoDAsync", 700)
        for _ in range(2):
            try: next(batches)
            except RuntimeError as error: print(error)
    """)
    assert output.count("cuda:0: cuMemcpyHtoDAsync failed with CUDA_ERROR_ILLEGAL_ADDRESS") == 2


def test_python_exits_cleanly_in_the_middle_of_uploads():
    run_script(f"""{PRELUDE}
        source = itertools.repeat(np.ones(1 << 22))
        batches = fb.prefetch(source, "cuda", framework="torch", depth=9)
        next(batches)
    """)


@pytest.mark.parametrize(
    ("error", "advice"), [("34", "link stub"), ("100", "CUDA_VISIBLE_DEVICES"), ("803", "Reboot")]
)
def test_a_driver_that_will_not_start_says_why_and_auto_uses_the_cpu(error, advice):
    script = f"""{PRELUDE}
        assert next(fb.prefetch([np.ones(1)])) == 1
        try: fb.prefetch([], "cuda")
        except RuntimeError as error: print(error)
    """
    assert advice in run_script(script, STANDIN_INIT_ERROR=error)
