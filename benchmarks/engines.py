"""A workload in each framework, in that framework's best form.

An engine returns `step(x, y)`, which gives the loss as a float, and `put`, which moves an array to
the device. Reading the loss waits for the device, so a clock on the host times a step.
"""

from functools import partial

from workloads import RATE, Mlp


def with_modules(library, workload: Mlp, convert):
    """Build the network from `library.nn`, which is tensorad's or PyTorch's."""
    layers, state = [], {}
    for weight, bias in workload.weights():
        state[f"{len(layers)}.weight"], state[f"{len(layers)}.bias"] = map(convert, (weight, bias))
        layers += [library.nn.Linear(*weight.shape[::-1]), library.nn.ReLU()]
    model = library.nn.Sequential(*layers[:-1])
    model.load_state_dict(state)
    return model


def tensorad(workload: Mlp, device: str, compiled: bool):
    import tensorad as ta

    ta.set_default_device(device)
    model = with_modules(ta, workload, ta.tensor)
    opt = ta.optim.Adam(model.parameters(), lr=RATE)

    def step(x, y):
        opt.zero_grad()
        loss = ta.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    if compiled:
        import warnings

        warnings.simplefilter("error", ta.CompileWarning)  # never time a fallback by mistake
        step = ta.compile(step)
    return (lambda x, y: step(x, y).item()), ta.tensor


def pytorch(workload: Mlp, device: str, compiled: bool):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    model = with_modules(torch, workload, torch.from_numpy).to(device)
    opt = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)

    def forward(x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    if compiled:
        forward = torch.compile(forward)

    def step(x, y):
        opt.zero_grad()
        loss = forward(x, y)
        loss.backward()
        opt.step()
        return loss.item()

    return step, lambda array: torch.from_numpy(array).to(device)


def jax_jit(workload: Mlp, device: str):
    import jax
    import jax.numpy as jnp
    import numpy as np

    jax.config.update("jax_default_matmul_precision", "highest")
    put = partial(jax.device_put, device=jax.devices(device)[0])

    def loss_of(params, x, y):
        for weight, bias in params[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        logs = jax.nn.log_softmax(x @ params[-1][0] + params[-1][1])
        return -jnp.take_along_axis(logs, y[:, None], axis=1).mean()

    @partial(jax.jit, donate_argnums=0)
    def update(state, x, y):
        params, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        count += 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        stride, unbias = RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)
        params = jax.tree.map(
            lambda p, m, v: p - stride * m / (jnp.sqrt(v * unbias) + 1e-8), params, means, squares
        )
        return (params, means, squares, count), loss

    params = [(weight.T.copy(), bias) for weight, bias in workload.weights()]
    moments = [jax.tree.map(np.zeros_like, params) for _ in range(2)]
    state = put((params, *moments, np.float32(0)))

    def step(x, y):
        nonlocal state
        state, loss = update(state, x, y)
        return float(loss)

    return step, put


ENGINES = {
    "ta.compile": partial(tensorad, compiled=True),
    "tensorad": partial(tensorad, compiled=False),
    "jax.jit": jax_jit,
    "pytorch": partial(pytorch, compiled=False),
    "torch.compile": partial(pytorch, compiled=True),
}
