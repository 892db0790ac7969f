"""What needs torch's own kernels. The CPU cases show that the tests themselves are right."""

import numpy as np
import pytest
import torch

import forebay as fb

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.kernels)]
)


def batches(count):
    random, buffer = np.random.default_rng(0), np.empty((256, 257), np.float32)
    for _ in range(count):
        random.random(out=buffer, dtype=np.float32)
        yield torch.from_numpy(buffer)


def train(device, source, log):
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)
    model, logged = torch.nn.Sequential(*layers).to(device), []
    for batch in source:
        loss = (model(batch[:, 1:]) - batch[:, :1]).square().mean()
        loss.backward()
        logged.append(log([loss, *model.parameters()]))
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        model.zero_grad()
    return logged


def test_losses_and_weights_are_those_of_a_loop_that_waits(device):
    plain = (batch.to(device) for batch in batches(30))
    expected = train(device, plain, lambda nest: [x.detach().to("cpu", copy=True) for x in nest])
    futures = train(device, fb.prefetch(batches(30), device), fb.readback)
    torch.testing.assert_close([future.result() for future in futures], expected)


@pytest.mark.parametrize("side", [4, 1024])
def test_views_that_need_a_kernel_are_read_as_they_were(device, side):
    def views(z):
        return [z[::2, 1::2], z[:1].expand(3, -1), z.conj().imag, z.T[1:]]

    on_host = torch.randn(side, side, dtype=torch.complex64)
    tensor = on_host.to(device, copy=True)
    future = fb.readback(views(tensor))
    tensor.zero_()
    assert all(map(torch.equal, future.result(), views(on_host)))
