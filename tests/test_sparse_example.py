"""The segmentation example learns and draws, and the demo's row agrees with NumPy."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from oddmul.demo import point_clouds

EXAMPLE = Path(__file__).parents[1] / "examples" / "segment.py"


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["segment.py", "--voxel", "0.3", *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        assert Path("segments.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    before = torch.get_num_threads()
    torch.set_num_threads(1)  # spinning threads crawl when tests share the cores
    yield run
    torch.set_num_threads(before)


def test_it_learns_generated_yards(segment):
    assert float(re.search(r"([\d.]+)% of unseen", segment("--steps", "40"))[1]) > 80


def test_a_users_files(segment, rng, capsys):
    points, labels = runpy.run_path(str(EXAMPLE))["yard"](rng)
    points[0] = np.nan
    np.save("scan.npy", points.astype(np.float32))
    np.savetxt("labelled.csv", np.column_stack([points, 10 * labels - 10]), delimiter=",")
    np.save("intensity.npy", np.column_stack([points, rng.random(len(points))]))
    assert "unseen" not in segment("scan.npy", "--steps", "1")
    assert "unseen" in segment("labelled.csv", "--steps", "1")
    with pytest.raises(SystemExit):
        segment("intensity.npy")
    assert "fourth column is not labels" in capsys.readouterr().err


def test_the_demos_row(rng):
    problem = point_clouds.PROBLEMS[0](rng)
    np.testing.assert_allclose(problem.solve(), problem.solve_with_numpy(), problem.tolerance)
