"""A workload in each framework, in that framework's best form, with TF32 off.

An engine returns `step(*batch)`, which gives the loss as a float, and `put`, which moves an array
to the device. Reading the loss waits for the device, so a clock on the host times a step.
"""

import warnings
from functools import partial

import models
import numpy as np
from workloads import RATE, VISCOSITY, Workload, burgers_loss

WARM_UP_STEPS = 3  # before a capture, so that every handle, workspace and moment exists


def _training(loss_of, opt):
    def train(*batch):
        opt.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        opt.step()
        return loss

    return train


def tensorad(workload: Workload, device: str, compiled: bool):
    import tensorad as ta

    ta.set_default_device(device)
    split, burgers = partial(ta.split, axis=-1), partial(burgers_loss, ta.jvp)
    dialect = models.Dialect(ta.nn, ta.tensor, split, burgers, whole_lstm=False)
    model, loss_of = models.build(dialect, workload)
    train = _training(loss_of, ta.optim.Adam(model.parameters(), lr=RATE))
    if compiled:
        warnings.simplefilter("error", ta.CompileWarning)  # never time a fallback by mistake
        train = ta.compile(train)
    return (lambda *batch: train(*batch).item()), ta.tensor


def exact_pytorch():
    """Return PyTorch, set to multiply in full float32 and to pick cuDNN's fastest algorithms."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch


def _burgers_by_gradients(u, points, along_t, along_x):
    """Return `burgers_loss` by reverse mode, which eager PyTorch runs thrice as fast as `jvp`."""
    from torch.autograd import grad

    points = points.detach().requires_grad_()
    value = u(points)
    (first,) = grad(value.sum(), points, create_graph=True)
    (second,) = grad(first, points, along_x, create_graph=True)
    return ((first[:, 0] + value[:, 0] * first[:, 1] - VISCOSITY * second[:, 1]) ** 2).mean()


def _in_pytorch(workload: Workload, device: str, compiled=False, capturable=False, whole_lstm=True):
    torch = exact_pytorch()

    def put(array):
        return torch.from_numpy(array).to(device)

    split = partial(torch.chunk, dim=-1)
    # `torch.compile` has no double backward.
    burgers = partial(burgers_loss, torch.func.jvp) if compiled else _burgers_by_gradients
    dialect = models.Dialect(torch.nn, put, split, burgers, whole_lstm)
    model, loss_of = models.build(dialect, workload)
    parameters = model.to(device).parameters()
    opt = torch.optim.Adam(parameters, lr=RATE, fused=True, capturable=capturable)
    return torch, model, loss_of, opt, put


def pytorch(workload: Workload, device: str, compiled: bool, whole_lstm: bool = True):
    torch, _, loss_of, opt, put = _in_pytorch(workload, device, compiled, whole_lstm=whole_lstm)
    train = _training(torch.compile(loss_of) if compiled else loss_of, opt)
    return (lambda *batch: train(*batch).item()), put


def pytorch_graph(workload: Workload, device: str):
    torch, model, loss_of, opt, put = _in_pytorch(workload, device, capturable=True)
    train = _training(loss_of, opt)
    graph, inputs, loss = torch.cuda.CUDAGraph(), [], None

    def capture():
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_STEPS):
                train(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        # The warm-up is undone in place. Fresh moments would be made, and zeroed, by every replay.
        model.load_state_dict({name: put(array) for name, array in workload.weights().items()})
        for state in opt.state.values():
            for tensor in state.values():
                tensor.zero_()
        opt.zero_grad()
        with torch.cuda.graph(graph):  # records the step, and does not run it
            return train(*inputs)

    def step(*batch):
        nonlocal loss
        if loss is None:
            inputs.extend(tensor.clone() for tensor in batch)
            loss = capture()
        for static, tensor in zip(inputs, batch):
            static.copy_(tensor)
        graph.replay()
        return loss.item()

    return step, put


def jax_jit(workload: Workload, device: str):
    import jax
    import jax.numpy as jnp
    import jax_models

    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    put = partial(jax.device_put, device=jax.devices(device)[0])
    params, loss_of = jax_models.build(workload)

    @partial(jax.jit, donate_argnums=0)
    def update(state, *batch):
        params, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        count += 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        stride, unbias = RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)
        params = jax.tree.map(
            lambda p, m, v: p - stride * m / (jnp.sqrt(v * unbias) + 1e-8), params, means, squares
        )
        return (params, means, squares, count), loss

    moments = [jax.tree.map(np.zeros_like, params) for _ in range(2)]
    state = put((params, *moments, np.zeros((), workload.dtype)))

    def step(*batch):
        nonlocal state
        state, loss = update(state, *batch)
        return float(loss)

    return step, put


ENGINES = {
    "ta.compile": partial(tensorad, compiled=True),
    "tensorad": partial(tensorad, compiled=False),
    "pytorch": partial(pytorch, compiled=False),
    "pytorch cell": partial(pytorch, compiled=False, whole_lstm=False),
    "pytorch graph": pytorch_graph,
    "jax.jit": jax_jit,
    "torch.compile": partial(pytorch, compiled=True),
}
OURS = ("ta.compile", "tensorad")


def usual_engines(device: str) -> list[str]:
    """Return all that run on the device, but for `torch.compile`, which takes long to start."""
    left_out = {"torch.compile"} if device == "cuda" else {"torch.compile", "pytorch graph"}
    return [name for name in ENGINES if name not in left_out | {"pytorch cell"}]


def engines_for(workload: Workload, wanted: list[str]) -> list[str]:
    """Add PyTorch with our hand-written cell, which is the eager LSTM's like-for-like peer."""
    names = [name for name in wanted if name != "pytorch cell"]
    is_wanted = "pytorch cell" in wanted or {"pytorch", "tensorad"} <= set(wanted)
    if workload.model == "lstm":
        return names + ["pytorch cell"] * is_wanted
    return names + ["pytorch"] * (is_wanted and "pytorch" not in names)
