"""Real CUDA graphs, which the stand-in driver can capture but not replay."""

import numpy as np
import pytest
import torch

import forebay as fb

pytestmark = pytest.mark.kernels


def test_a_graph_is_captured_beside_uploads_and_its_output_is_read_after_each_replay():
    static, graph, futures = torch.zeros(1 << 18, device="cuda"), torch.cuda.CUDAGraph(), []
    source = (np.full(len(static), number, np.float32) for number in range(20))
    with fb.prefetch(source, "cuda", framework="torch", depth=8) as batches:
        for number, batch in enumerate(batches):
            if number == 0:
                with torch.cuda.graph(graph):
                    output = static + 1
                    with pytest.raises(RuntimeError, match="capturing a CUDA graph"):
                        fb.readback(output)
            static.copy_(batch)
            graph.replay()
            futures.append(fb.readback(output))
    assert [future.result().unique().item() for future in futures] == list(range(1, 21))
