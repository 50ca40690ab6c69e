"""The scripts in examples/, at small sizes."""

import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        picture = tmp_path / "picture.png"
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.setattr(sys, "argv", [name, "--picture", str(picture), *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def test_semantic_search(run):
    from sentence_transformers import SentenceTransformer

    try:
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = run("semantic_search", "--documents", "400")
    assert "shutil.rmtree" in printed
    assert int(re.search(r"(\d+)% in 40", printed)[1]) >= 85


def test_similar_molecules(run):
    assert "RDKit agrees: True" in run("similar_molecules", "--molecules", "500")


def test_quantum_codes(run):
    printed = run("quantum_codes", "--tries", "100")
    assert re.findall(r"\[\[(.*)\]\].*True", printed) == ["72, 12, <= 6", "144, 12, <= 12"]


def test_binary_network(run):
    printed = run("binary_network", "--epochs", "3")
    assert float(re.search(r"Accuracy ([\d.]+)%", printed)[1]) > 85
    assert "same outputs: True" in printed
