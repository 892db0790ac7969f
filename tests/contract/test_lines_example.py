"""What the example of a source promises beyond the contract."""

import pickle
from pathlib import Path

import forebay as fb
from forebay.torch import DataLoader
from lines_source import Lines, main


def test_both_loaders_give_the_lines_of_a_pickled_copy_without_their_endings():
    Path("mixed.txt").write_bytes("één\r\n\n two \nlast".encode())
    lines = pickle.loads(pickle.dumps(Lines("mixed.txt")))
    assert lines[-1] == "last"
    for loader in (fb.Loader(lines, 3, workers=0, device="cpu"), DataLoader(lines, 3)):
        assert list(map(list, loader)) == [["één", "", " two "], ["last"]]
        assert "4 lines of mixed.txt" in loader.explain()


def test_it_runs(capsys):
    main()
    assert "lines were read" in capsys.readouterr().out
