"""Carries each framework's thread-local settings to the thread that runs a user's source.

A function for each framework notes the settings, and returns another that applies them. None of
them imports or starts a framework.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType

Apply = Callable[[ExitStack], None]  # what it pushes is undone when the thread is done

# The rest of Keras's thread-local state belongs to the call of a layer that is in progress.
_KERAS_SETTINGS = (
    "custom_objects_scope_dict",
    "distribution",
    "dtype_policy",
    "flash_attention",
    "global_random_seed",
    "global_seed_generator",
    "interactive_logging",
    "nnx_enabled",
    "safe_mode_saving",
    "torch_device",
    "traceback_filtering",
    "use_legacy_config",
)


def thread_state() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Notes this thread's modes, devices and streams. The result gives them to another."""
    noted = [note(module) for name, note in _NOTES.items() if (module := sys.modules.get(name))]

    @contextlib.contextmanager
    def restore() -> Iterator[None]:
        with ExitStack() as stack:
            for apply in noted:
                apply(stack)
            yield

    return restore


def _numpy(np: ModuleType) -> Apply:
    """From NumPy 2 these are context variables, which the thread has already."""
    errors, call = np.geterr(), np.geterrcall()

    def apply(_stack: ExitStack) -> None:
        # In NumPy 1, a thread that sets the defaults can switch off other threads' settings.
        if np.geterr() != errors:
            np.seterr(**errors)
            np.seterrcall(call)

    return apply


def _torch(torch: ModuleType) -> Apply:
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = [
        (kind, torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda", "xpu")
        if hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled(kind)
    ]
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def apply(stack: ExitStack) -> None:
        # Selecting a device makes a context on it, so leave the defaults alone.
        if stream is not None and (stream.device.index != 0 or stream.cuda_stream != 0):
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        for kind, dtype in casts:  # with no cache of weights, which would last the whole pass
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))

    return apply


def _torch_function_modes(overrides: ModuleType) -> Apply:
    """The default device is one of these."""
    return _torch_modes(overrides, overrides._get_current_function_mode_stack())


def _torch_dispatch_modes(dispatch: ModuleType) -> Apply:
    return _torch_modes(dispatch, dispatch._get_current_dispatch_mode_stack())


def _torch_modes(module: ModuleType, modes: list[object]) -> Apply:
    """Leaves out torch's own tracers and counters, which record the step from one thread."""
    homes = (type(mode).__module__ for mode in modes)
    carried = [
        mode
        for mode, home in zip(modes, homes, strict=True)
        if home == "torch.utils._device" or not home.startswith("torch.")
    ]

    def apply(stack: ExitStack) -> None:
        for mode in carried:  # entering one would change the mode itself, and torch's globals
            module._push_mode(mode)
            stack.callback(module._pop_mode)

    return apply


def _cupy(cupy: ModuleType) -> Apply:
    allocator, device, stream = cupy.cuda.get_allocator(), None, None
    with contextlib.suppress(RuntimeError):
        # Asking for the device would start the driver, which a fork cannot survive.
        if cupy.cuda.driver.ctxGetCurrent():
            device = cupy.cuda.Device(cupy.cuda.runtime.getDevice())
            stream = cupy.cuda.get_current_stream()

    def apply(stack: ExitStack) -> None:
        if cupy.cuda.get_allocator() != allocator:
            stack.enter_context(cupy.cuda.using_allocator(allocator))
        if device is not None and stream is not None:
            device.use()  # leaving a `with` would select GPU 0 again, and so make a context on it
            stream.use()

    return apply


def _jax_config(config: ModuleType) -> Apply:
    """Options, and contexts such as the mesh. A trace in progress is kept elsewhere, and stays."""
    native = getattr(config, "config_ext", None)
    if native is None:  # before JAX 0.4.36
        return lambda _stack: None
    options = {*config.config_states.values()}
    options.update(each for each in [*vars(config).values()] if type(each) is native.Config)
    values = [(each, value) for each in options if (value := each.get_local()) is not native.unset]

    def apply(stack: ExitStack) -> None:
        for option, value in values:
            if callable(option):  # its context manager also tells the runtime
                stack.enter_context(option(value))
            else:
                stack.callback(option.set_local, option.swap_local(value))

    return apply


def _jax_mesh(mesh: ModuleType) -> Apply:
    """What `with mesh:` has entered."""
    resources = getattr(mesh, "thread_resources", None)
    entered = list(resources.stack) if resources else []

    def apply(_stack: ExitStack) -> None:
        if resources:
            resources.stack, resources.env = list(entered), entered[-1]

    return apply


def _tensorflow(context: ModuleType) -> Apply:
    tf, eager = sys.modules["tensorflow"], context.context_safe()
    device = eager.device_name if eager else ""
    is_distributed = eager and tf.distribute.in_cross_replica_context()
    strategy = tf.distribute.get_strategy() if is_distributed else None

    def apply(stack: ExitStack) -> None:
        if strategy:
            stack.enter_context(strategy.scope())
        if device:
            stack.enter_context(tf.device(device))

    return apply


def _keras(global_state: ModuleType) -> Apply:
    callers = vars(global_state.GLOBAL_STATE_TRACKER)
    settings = {name: callers[name] for name in _KERAS_SETTINGS if name in callers}

    def hand_back_generator() -> None:
        """Keras makes it at the first draw, and the next pass must go on from this one's draws."""
        name = "global_seed_generator"
        if settings.get(name) is None and callers.get(name) is None:
            callers[name] = global_state.get_global_attribute(name)

    def apply(stack: ExitStack) -> None:
        vars(global_state.GLOBAL_STATE_TRACKER).update(settings)
        stack.callback(hand_back_generator)

    return apply


# By the module that each is given, once the program has imported it.
_NOTES: dict[str, Callable[[ModuleType], Apply]] = {
    "numpy": _numpy,
    "torch": _torch,
    "torch.overrides": _torch_function_modes,
    "torch.utils._python_dispatch": _torch_dispatch_modes,
    "cupy": _cupy,
    "jax._src.config": _jax_config,
    "jax._src.mesh": _jax_mesh,
    "tensorflow.python.eager.context": _tensorflow,
    "keras.src.backend.common.global_state": _keras,
}
