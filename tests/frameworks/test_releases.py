"""A framework that is too old, or has lost a private name, is reported and never guessed at."""

import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.python.eager import context

import forebay as fb
from forebay._frameworks import global_random, jax_has_started, load, torch_private


@pytest.fixture(autouse=True)
def _check_again():
    load.cache_clear()


@pytest.mark.parametrize(("module", "version"), [(jax, "0.4.38"), (tf, "2.9.1"), (torch, "2.5.1")])
def test_an_old_release_is_refused_only_where_its_arrays_are_wanted(module, version, monkeypatch):
    name = module.__name__
    monkeypatch.setattr(module, "__version__", version)
    assert len(list(fb.prefetch([np.ones(2)], "cpu", depth=1))) == 1
    with pytest.raises(ImportError, match=f"{name} {version} is too old. Run: pip install"):
        fb.prefetch([np.ones(2)], "cpu", framework=name)


def test_a_vendors_build_of_the_oldest_release_is_taken(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0a0+df5bbc0.nv24.12")
    assert len(list(fb.prefetch([np.ones(2)], "cpu", framework="torch"))) == 1


def test_an_old_jax_that_is_only_imported_does_not_stop_a_loader(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.4.38")
    monkeypatch.delattr(jax.distributed, "is_initialized")
    assert len(list(fb.Loader(range(4), 2, shuffle=True, workers=0, device="cpu"))) == 2


def test_lost_thread_settings_are_reported_and_the_others_still_passed_on(monkeypatch):
    def source():
        yield torch.is_grad_enabled()

    monkeypatch.delattr(jax._src.config, "config_states")
    with torch.no_grad(), pytest.warns(UserWarning, match="jax .* thread-local settings"):
        assert list(fb.prefetch(source, "cpu", depth=1)) == [False]


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (jax._src.xla_bridge, "backends_are_initialized", jax_has_started),
        (context, "context_safe", global_random.read),
        (torch._C, "_storage_Use_Count", torch_private._warn_of_missing_names),
    ],
)
def test_a_private_name_that_is_gone_is_named_in_a_warning(owner, name, use, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.warns(UserWarning, match=f"lacks something .*{name}"):
        use()


def test_a_framework_is_the_same_object_after_pickling():
    assert pickle.loads(pickle.dumps(load("torch"))) is load("torch")
