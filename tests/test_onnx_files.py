"""`tile_file` and `oddmul tile`."""

import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import check, model, node, operators, run, whole

import oddmul.onnx
from oddmul import cli
from oddmul.onnx import files, weights


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inputs(rng):
    """For in.onnx, whose weights are in in.data."""
    nodes = [node("MatMul", "a w", "x", name="[red]first\x1b[2J"), node("Add", "x bias", "h"), node("Gemm", "h v")]
    given = {"a": whole(rng, 5, 40)}
    stored = {"w": whole(rng, 40, 300), "bias": whole(rng, 300), "v": whole(rng, 300, 20)}
    proto = model(nodes, given, stored, shapes={"a": ["rows", 40]})
    onnx.save(proto, "in.onnx", save_as_external_data=True, location="in.data")
    return given


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("limits", [{"max_n": 128, "max_k": 16}, {"max_k": 2}, {"max_n": 1000}])
@pytest.mark.parametrize("buffer", [7, 1 << 20])
def test_external_weights_move_with_the_model(inputs, monkeypatch, limits, buffer):
    monkeypatch.setattr(weights, "_BUFFER_BYTES", buffer)
    before, expected = contents(), run("in.onnx", inputs)
    Path("out").mkdir()
    assert oddmul.onnx.tile_file("in.onnx", "out/m.onnx", **limits) == oddmul.onnx.plan("in.onnx", **limits)
    assert before.items() <= contents().items()
    assert sorted(os.listdir("out")) == ["m.onnx", "m.onnx.data"]
    assert os.path.getsize("out/m.onnx.data") == len(before["in.data"])
    os.remove("in.data")
    assert np.array_equal(run("out/m.onnx", inputs), expected)


def test_external_constants_and_narrow_weights(rng):
    def constant(name, array):
        return node("Constant", "", name, value=numpy_helper.from_array(array))

    opsets = [helper.make_opsetid("", 21)]
    shift = helper.make_function(
        "local", "Shift", ["x"], ["y"], [constant("c", whole(rng, 30)), node("Add", "x c")], opsets
    )
    nodes = [
        constant("q", whole(rng, 21, 30, dtype=ml_dtypes.int4)),
        node("DequantizeLinear", "q s", "w"),
        node("MatMul", "a w", "x"),
        node("Shift", "x", domain="local"),
    ]
    given = {"a": whole(rng, 2, 21)}
    proto = model(nodes, given, {"s": np.float32(2)}, opset=21, functions=[shift])
    expected = run(proto, given)
    onnx.save(
        proto, "in.onnx", save_as_external_data=True, location="in.data", size_threshold=0, convert_attribute=True
    )
    oddmul.onnx.tile_file("in.onnx", "out.onnx", max_n=9, max_k=8)
    os.remove("in.data")
    assert np.array_equal(run(onnx.load("out.onnx"), given), expected)


def test_weights_go_outside_only_if_one_file_cannot_hold_them(inputs, monkeypatch):
    onnx.save(onnx.load("in.onnx"), "one.onnx")
    for size, outside in (10**6, False), (10**4, True):
        monkeypatch.setattr(files, "INLINE_BYTES", size)
        oddmul.onnx.tile_file("one.onnx", "out.onnx", max_n=100)
        assert os.path.exists("out.onnx.data") == outside
        assert np.array_equal(run("out.onnx", inputs), run("in.onnx", inputs))


def test_a_model_in_memory_needs_its_weights_to_be_tiled_but_not_planned(inputs):
    proto = onnx.load("in.onnx", load_external_data=False)
    assert [plan.tiles for plan in oddmul.onnx.plan(proto, max_n=100)] == [3, 1]
    with pytest.raises(ValueError, match="give its path to tile_file"):
        oddmul.onnx.tile(proto, max_n=100)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("place", [(weights, "_runs"), (files, "to_proto")])
def test_a_failed_write_leaves_the_earlier_output(inputs, monkeypatch, fault, place):
    def fail(_):
        raise fault

    oddmul.onnx.tile_file("in.onnx", "out.onnx", max_n=100)
    before = contents()
    monkeypatch.setattr(*place, fail)
    with pytest.raises(fault):
        oddmul.onnx.tile_file("in.onnx", "out.onnx", max_n=50)
    assert contents() == before


def test_a_full_disk_is_blamed_on_the_output(inputs, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SystemExit, match=r"^oddmul: out.onnx: No space left$"):
        command("in.onnx out.onnx --max-n 100")
    assert sorted(os.listdir()) == ["in.data", "in.onnx"]


def test_a_command_that_is_terminated_leaves_nothing(inputs, monkeypatch):
    monkeypatch.setattr(files, "to_proto", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command("in.onnx out.onnx --max-n 100")
    assert sorted(os.listdir()) == ["in.data", "in.onnx"]


def large_model(k, n, dtype=onnx.TensorProto.FLOAT):
    """A product with an external weight, in a file of zeros that takes no room on disk."""
    nodes = [node("MatMul", "a w")]
    if dtype != onnx.TensorProto.FLOAT:
        nodes = [node("DequantizeLinear", "w s", "d"), node("MatMul", "a d")]
    proto = model(nodes, {"a": np.zeros((1, k), np.float32)}, {"s": np.float32(1)}, opset=21)
    weight = proto.graph.initializer.add(
        name="w", dims=[k, n], data_type=dtype, data_location=onnx.TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value="in.data")
    onnx.save(proto, "in.onnx")
    return np.memmap("in.data", np.float32, "w+", shape=(k, n if dtype == onnx.TensorProto.FLOAT else n // 8))


@pytest.mark.parametrize(("dtype", "n"), [(onnx.TensorProto.FLOAT, 5000), (onnx.TensorProto.INT4, 40000)])
def test_memory_does_not_grow_with_a_weight_or_its_tiles(dtype, n):
    size = large_model(2000, n, dtype).nbytes
    oddmul.onnx.plan("in.onnx")  # loads what inference needs
    tracemalloc.start()
    oddmul.onnx.tile_file("in.onnx", "out.onnx", max_n=n // 2 - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 8 < os.path.getsize("out.onnx.data")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the heap and not file maps")
def test_a_weight_of_2400_megabytes_under_a_heap_of_500(rng):
    weight, a = large_model(20_000, 30_000), whole(rng, 1, 20_000)
    rows = rng.choice(20_000, 200, replace=False)
    weight[rows] = whole(rng, 200, 30_000)
    command = f'ulimit -d {500 * 10**6 // 1024} && "$0" -m oddmul tile in.onnx out.onnx --max-n 16384 --max-k 16384'
    try:
        subprocess.run(["sh", "-c", command, sys.executable], check=True, env={**os.environ, "OMP_NUM_THREADS": "2"})
        assert np.array_equal(run("out.onnx", {"a": a})[0], a[:, rows] @ weight[rows])
    finally:
        for path in Path().iterdir():
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("model", 1e-4), ("model_quantized", 0)])
def test_minilm(rng, name, tolerance):
    from huggingface_hub import hf_hub_download

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    nodes = None if tolerance else [x.name for x in oddmul.onnx.plan(source) if x.op_type == "MatMulInteger"]

    def agrees(batch, length):
        ones = np.ones((batch, length), np.int64)
        given = {"input_ids": rng.integers(0, 30522, ones.shape), "attention_mask": ones, "token_type_ids": 0 * ones}
        return np.allclose(run("out.onnx", given, bool(tolerance)), run(source, given, bool(tolerance)), 0, tolerance)

    plans = oddmul.onnx.tile_file(source, "out.onnx", max_n=128, max_k=128)
    check(onnx.load("out.onnx"))
    assert (len(plans), sum(plan.tiles for plan in plans)) == (48, 660)
    assert os.path.getsize("out.onnx") < 1.01 * os.path.getsize(source)
    assert all(agrees(batch, length) for batch, length in [(1, 1), (1, 17), (3, 64), (2, 200)])
    limits = {"max_m": 32, "max_n": 64, "max_k": 128, "dims": {"sequence_length": 70}, "nodes": nodes}
    plans = [plan for plan in oddmul.onnx.tile_file(source, "out.onnx", **limits) if plan.cuts]
    assert len(plans) == len(nodes or range(48))
    assert all(np.less_equal(plan.tile_shape, (32, 64, 128)).all() for plan in plans)
    assert all(agrees(batch, 70) for batch in (1, 3))


def command(line):
    cli.main(["tile", *line.split()])


def test_the_table_and_a_dry_run(inputs, capsys):
    before = contents()
    command("in.onnx out.onnx --max-m 2 --max-n 100 --dry-run")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:] == [
        r"MatMul ? × 300 × 40 3 ? × 100 × 40 [red]first\x1b[2J",
        "Gemm ? × 20 × 300 1 unchanged y",
        "In 2 products, M is symbolic (rows), and is left whole.",
        "To have a symbolic dimension cut, pin it with --dim NAME=N.",
        "2 products before, 4 after. Nothing was written.",
    ]
    assert contents() == before


def test_the_command_writes_and_checks(inputs, capsys):
    command("in.onnx out.onnx --max-bytes 4KiB --dim rows=5 --node y --max-fan-in 2 --check")
    assert operators(onnx.load("out.onnx"))["Gemm"] == 6
    assert 0 < float(capsys.readouterr().out.split("Largest difference in y: ")[1].split(",")[0]) < 0.01
    np.savez("inputs.npz", **inputs)
    command("in.onnx out.onnx --max-k 7 --check --inputs inputs.npz")
    largest = abs(run("in.onnx", inputs)[0]).max()
    assert f"Largest difference in y: 0, among values up to {largest:.3g}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "expected"), [([np.nan, 1], 0), ([np.nan, 3], 2), ([0, 1], np.inf), ([[np.nan, 1]], np.inf)]
)
def test_the_check_sees_differences(other, expected):
    for name, shift in ("a.onnx", [np.nan, 1]), ("b.onnx", other):
        onnx.save(model([node("Add", "x c")], {"x": np.zeros(2, np.float32)}, {"c": np.float32(shift)}), name)
    assert oddmul.onnx.compare("a.onnx", "b.onnx", {"x": np.zeros(2, np.float32)}) == [("y", expected, 1)]


def truncate(name):
    return lambda: os.truncate(name, os.path.getsize(name) // 2)


def point_outside():
    Path("inner").mkdir()
    proto = onnx.load("in.onnx", load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "../in.data"
    Path("inner/in.onnx").write_bytes(proto.SerializeToString())


def damage_a_weight():
    proto = onnx.load("in.onnx")
    proto.graph.initializer[0].raw_data = b"short"
    onnx.save(proto, "in.onnx")


@pytest.mark.parametrize(
    ("prepare", "line", "message"),
    [
        (None, "absent.onnx out.onnx", "absent.onnx: No such file"),
        (None, ". out.onnx", "directory|denied"),
        (truncate("in.onnx"), "in.onnx out.onnx", "in.onnx is not an ONNX model, or is cut short"),
        (lambda: Path("in.onnx").write_text("version https://git-lfs"), "in.onnx out.onnx", "not an ONNX model"),
        (lambda: Path("in.onnx").write_text(""), "in.onnx out.onnx", "not a whole ONNX model"),
        (lambda: os.remove("in.data"), "in.onnx out.onnx", "keeps weights in 'in.data', which is not beside it"),
        (truncate("in.data"), "in.onnx out.onnx", "'in.data' is cut short"),
        (point_outside, "inner/in.onnx out.onnx", "outside the base directory"),
        (damage_a_weight, "in.onnx out.onnx", "damaged tensor"),
        (None, "in.onnx ./in.onnx", "in.onnx is part of the input"),
        (lambda: os.symlink("in.onnx", "link"), "in.onnx link", "link is part of the input"),
        (None, "in.onnx in.data", "in.data is part of the input"),
        (None, "in.onnx in", "in.data is part of the input"),
        (None, "in.onnx .", "is not a plain file"),
        (None, "in.onnx absent/out.onnx", "there is no folder absent"),
        (None, "in.onnx", "name the output"),
        (None, "in.onnx out.onnx --max-nodes 3", "max_nodes is 3"),
        (None, "in.onnx out.onnx --align-n 128", "MatMul node .*first.*N is 300"),
        (None, "in.onnx out.onnx --dim batch=1", "its inputs have 'rows'"),
        (None, f"in.onnx out.onnx --dim rows={2**63}", "ONNX holds sizes below"),
        (None, "in.onnx out.onnx --check --inputs in.data", "does not hold named arrays"),
    ],
)
def test_a_fault_gets_one_line_and_changes_nothing(inputs, capfd, prepare, line, message):
    if prepare:
        prepare()
    before = contents()
    with pytest.raises(SystemExit, match=f"^oddmul: .*({message})") as stop:
        command(f"{line} --max-n 100")
    assert stop.value.code.isprintable()
    assert capfd.readouterr() == ("", "")
    assert contents() == before


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data key")
def test_a_file_damaged_anywhere_is_tiled_or_refused(inputs, rng):
    original, refused = Path("in.onnx").read_bytes(), 0
    for place in range(len(original)):
        Path("in.onnx").write_bytes(original[:place] + rng.bytes(1) + original[place + 1 :])
        try:
            oddmul.onnx.tile_file("in.onnx", "out.onnx", max_n=100)
        except (ValueError, OSError):
            refused += 1
    assert len(original) / 4 < refused < len(original)


def test_a_missing_extra_is_named(inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SystemExit, match=r"needs onnxruntime.*\[onnx\]"):
        command("in.onnx out.onnx --max-n 100 --check")
