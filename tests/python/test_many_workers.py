"""Machines have many more cores than the one that runs the tests."""

import pytest

from loading import PRELUDE, Counted, load
from support import eventually, run_script


def test_sixty_four_processes_fit_the_usual_limit_on_descriptors_and_too_many_are_explained():
    output = run_script(
        PRELUDE
        + """
        import resource
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))
        dataset = Made(128, lambda index: [wide(index)] * 4)
        with load(dataset, 1, workers=64, persistent=True) as loader:
            assert all(is_wide(batch[3], [index]) for index, batch in enumerate(loader))
            assert len(worker_pids()) == 64
        del loader
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 16, most))
        try:
            iter(load(range(4), 1, workers=500))
        except OSError as error:
            print(error)
        """
    )
    assert "Loader: cannot start 500 workers: Too many open files" in output
    assert "ulimit -n" in output


@pytest.mark.parametrize("way", ["process", "thread"])
def test_only_the_first_batch_must_have_what_is_kept_on_the_host(way):
    def sample(index):
        if index == 0 and way == "thread":
            eventually(lambda: dataset.asked >= 3)  # the second batch is made by then
        return {"x": index} | ({"rare": index} if index == 0 else {})

    dataset = Counted(4, sample)
    with load(dataset, 1, way, keep_on_host="rare", depth=4) as loader:
        assert [len(batch) for batch in loader] == [2, 1, 1, 1]
        loader.load_state_dict(loader.state_dict() | {"offset": 1})
        assert [len(batch) for batch in loader] == [1, 1, 1]
    with pytest.raises(ValueError, match='keep_on_host names "rare"'):
        next(iter(load(range(4), 1, way, keep_on_host="rare")))
