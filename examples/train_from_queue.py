"""Producer threads feed a training loop through a Queue."""

import threading

import numpy as np
import torch
from torch import nn

import forebay as fb

FEATURES, BATCH, SAMPLES_EACH = 32, 64, 6400
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES, dtype=np.float32)


def put_samples(queue: fb.Queue, random: np.random.Generator) -> None:
    """One sample at a time. Each is copied once, to where its batch will be."""
    for _ in range(SAMPLES_EACH):
        x = random.standard_normal(FEATURES, np.float32)
        queue.put({"x": x, "y": float(x @ TRUE_WEIGHTS)})


def fill_in_place(queue: fb.Queue, random: np.random.Generator) -> None:
    """No copy at all: the generator writes into the queue's own memory."""
    for _ in range(SAMPLES_EACH // BATCH):
        with queue.reserve(BATCH) as rows:
            random.standard_normal(out=rows["x"], dtype=np.float32)
            np.matmul(rows["x"], TRUE_WEIGHTS, out=rows["y"])


def produce(queue: fb.Queue) -> None:
    """Runs the producers, and closes the queue after the last."""

    def run(index: int) -> None:
        try:
            (put_samples, fill_in_place)[index % 2](queue, np.random.default_rng(index))
        except fb.Closed:
            pass  # training has ended
        except Exception as error:
            queue.close(error=error)  # the training loop raises it

    producers = [threading.Thread(target=run, args=(index,)) for index in range(4)]
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()
    queue.close()


def main() -> None:
    example = {"x": np.zeros(FEATURES, np.float32), "y": np.float32(0)}
    with fb.Queue(4 * BATCH, framework="torch", batch_size=BATCH, example=example) as queue:
        threading.Thread(target=produce, args=(queue,)).start()
        model = nn.Linear(FEATURES, 1).to(queue.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in queue.batches():
            loss = nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        print(f"{queue.stats()['batches']} steps on {queue.device}, last loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
