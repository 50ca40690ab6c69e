import itertools
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_models import PRODUCTS, check, evaluate, model, node, operators, run, tile_shapes, whole

import oddmul.onnx
from oddmul.onnx import inference


def all_of(limit):
    return {"max_m": limit, "max_n": limit, "max_k": limit}


def tiled(proto, inputs, runner=run, **limits):
    """The tiled model, once it is seen to be valid and to give identical results, with the original untouched."""
    before = proto.SerializeToString()
    result = oddmul.onnx.tile(proto, **limits)
    assert proto.SerializeToString() == before
    check(result)
    for found, expected in zip(runner(result, inputs), runner(proto, inputs), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    return result


def within(proto, inputs, runner=run, **limits):
    """As `tiled`, and the products that run are as many and as large as the plan said, and within the limits."""
    result, plans = tiled(proto, inputs, runner, **limits), oddmul.onnx.plan(proto, **limits)
    shapes = np.array(list(tile_shapes(result, inputs)))
    assert len(shapes) == sum(plan.tiles for plan in plans)
    assert np.array_equal(shapes.max(0), np.max([plan.tile_shape for plan in plans], 0))
    assert (shapes <= [limits.get(f"max_{letter}", np.inf) for letter in "mnk"]).all()
    return result


def some_limits(rng):
    return {f"max_{letter}": int(rng.integers(1, 6)) for letter in "mnk" if rng.random() < 0.75}


def either(rng, arrays):
    """Inputs and weights."""
    names = [name for name in arrays if rng.random() < 0.5]
    return {name: arrays[name] for name in names}, {name: x for name, x in arrays.items() if name not in names}


def conformance_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if "expanded" not in case.name]


@pytest.mark.slow
@pytest.mark.parametrize(("constant", "symbolic"), [(False, False), (True, False), (True, True)])
def test_no_operator_is_given_a_wrong_size(constant, symbolic):
    for case in conformance_cases():
        copy, (arrays, results) = onnx_ir.from_proto(case.model), case.data_sets[0]
        for value, x in list(zip(copy.graph.inputs, arrays))[1:]:
            if constant and isinstance(x, np.ndarray | np.generic) and x.size < 20:
                copy.graph.inputs.remove(value)
                value.const_value = onnx_ir.tensor(np.asarray(x))
                copy.graph.register_initializer(value)
        for value in copy.graph.inputs if symbolic else ():
            value.shape = value.shape and onnx_ir.Shape(f"{value.name}{axis}" for axis in range(len(value.shape)))
        for value in copy.graph.outputs:
            value.shape = None
        for value, x in zip(inference.inferred(copy)[0].graph.outputs, results):
            if value.shape is not None and isinstance(x, np.ndarray):
                pairs = zip(value.shape, x.shape, strict=True)
                assert all(size == true for size, true in pairs if isinstance(size, int)), case.name


def test_conformance_cases():
    cases = [x for x in conformance_cases() if [each.op_type in PRODUCTS for each in x.model.graph.node] == [True]]
    assert len(cases) >= 38
    for case, limit in itertools.product(cases, (1, 2, 3)):
        result = oddmul.onnx.tile(case.model, **all_of(limit))
        onnx.checker.check_model(result, full_check=True)
        for arrays, (expected,) in case.data_sets:
            inputs = dict(zip((value.name for value in result.graph.input), arrays))
            rtol, atol = (1e-5, 1e-6) if expected.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(
                evaluate(result, inputs)[0], expected, rtol, atol, err_msg=case.name, strict=True
            )
            assert np.max(list(tile_shapes(result, inputs))) <= limit, case.name


BATCHES = [
    ((), ()),
    ((2,), ()),
    ((), (2,)),
    ((3, 1), (2,)),
    (None, ()),
    ((), None),
    (None, None),
    ((2,), None),
    (None, (2,)),
]


@pytest.mark.parametrize(("first", "second"), BATCHES)
def test_matmul(rng, first, second):
    for _ in range(8):
        (m, n, k), dtype = rng.integers(1, 10, 3), rng.choice([np.float32, np.float64, np.int32, np.int64])
        a = whole(rng, *([k] if first is None else [*first, m, k]), dtype=dtype)
        b = whole(rng, *([k] if second is None else [*second, k, n]), dtype=dtype)
        inputs, weights = either(rng, {"a": a, "b": b})
        proto = model([node("MatMul", "a b")], inputs, weights, result=dtype, opset=int(rng.choice([11, 13, 18, 21])))
        within(proto, inputs, max_fan_in=rng.choice([None, 2, 3]), **some_limits(rng))


@pytest.mark.parametrize("bias", [None, (), (1,), (7,), (1, 1), (1, 7), (5, 1), (5, 7)])
def test_gemm(rng, bias):
    for turn_a, turn_b, beta in itertools.product((0, 1), (0, 1), (1.0, -0.5, 0.0)):
        a, b = whole(rng, 5, 6), whole(rng, 6, 7)
        arrays = {"a": a.T if turn_a else a, "b": b.T if turn_b else b} | (
            {} if bias is None else {"c": whole(rng, *bias)}
        )
        gemm = node("Gemm", " ".join(arrays), transA=turn_a, transB=turn_b, alpha=0.25, beta=beta)
        inputs, weights = either(rng, arrays)
        within(model([gemm], inputs, weights, opset=int(rng.choice([11, 13]))), inputs, **some_limits(rng))


@pytest.mark.parametrize("declared", [None, ["rows", "columns"]])
@pytest.mark.parametrize("bias", [(1, 1), (1, 7), (5, 1), (5, 7)])
def test_a_bias_that_may_or_may_not_be_broadcast(rng, bias, declared):
    inputs = {"a": whole(rng, 5, 6), "b": whole(rng, 6, 7), "c": whole(rng, *bias)}
    for limits in all_of(3), {"max_m": 2}, {"max_n": 2}:
        within(model([node("Gemm", "a b c")], inputs, shapes={"c": declared}), inputs, **limits)


def octets(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


SIGNS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


@pytest.mark.parametrize(("first", "second"), SIGNS)
def test_matmul_integer(rng, first, second):
    for names, batch, point in [
        ("a b", (), ()),
        ("a b za", (2,), ()),
        ("a b _ zb", (), (11,)),
        ("a b za zb", (), (11,)),
        ("a b za zb", (), (1,)),
        ("a b za zb", (2,), (2, 1, 11)),
    ]:
        arrays = {"a": octets(rng, first, *batch, 5, 14), "b": octets(rng, second, *batch, 14, 11)}
        arrays |= {"za": octets(rng, first), "zb": octets(rng, second, *point)}
        for limit in 2, 5:
            inputs, weights = either(rng, arrays)
            within(model([node("MatMulInteger", names)], inputs, weights, result=np.int32), inputs, **all_of(limit))


def qlinear(rng, a, b, first=np.uint8, second=np.uint8, rows=(), columns=(), result=()):
    def scale(shape, size=0.01):
        return np.array(size * rng.uniform(1, 2, shape), np.float32)

    return {
        **{"a": octets(rng, first, *a), "sa": scale(rows), "za": octets(rng, first, *rows)},
        **{"b": octets(rng, second, *b), "sb": scale(columns), "zb": octets(rng, second, *columns)},
        **{"sy": scale(result, 0.2), "zy": octets(rng, first, *result)},
    }


@pytest.mark.parametrize(("first", "second"), SIGNS)
def test_qlinear_matmul_is_identical_in_onnxruntime(rng, first, second):
    for a, b, columns, single in [
        ((90, 30), (30, 70), (), ()),
        ((90, 30), (30, 70), (70,), (1,)),
        ((2, 9, 30), (2, 30, 70), (2, 1, 70), ()),
        ((30,), (30, 70), (70,), ()),
        ((30,), (30,), (1,), (1,)),
    ]:
        for limits in {"max_m": 40, "max_n": 32}, {"max_k": 8}, {"max_m": 40, "max_n": 32, "max_k": 16}:
            arrays = qlinear(rng, a, b, first, second, single, columns, single)
            inputs, weights = either(rng, arrays)
            within(model([node("QLinearMatMul", " ".join(arrays))], inputs, weights, result=first), inputs, **limits)


@pytest.mark.parametrize("rows", [(6,), (6, 1)])
def test_a_scale_and_zero_point_for_each_row(rng, rows):
    """No runtime takes both forms, so the tiles of M are single rows, and NumPy gives the answer."""
    x = qlinear(rng, (6, 6), (6, 6), rows=rows, columns=(6,))
    sums = (x["a"].astype(int) - x["za"].reshape(6, 1)) @ (x["b"].astype(int) - x["zb"])
    scaled = sums.astype(np.float32) * (x["sa"].reshape(6, 1) * x["sb"] / x["sy"])
    result = oddmul.onnx.tile(model([node("QLinearMatMul", " ".join(x))], {}, x, result=np.uint8), max_m=1, max_k=4)
    assert np.array_equal(evaluate(result, {})[0], np.clip(np.rint(scaled) + x["zy"], 0, 255))


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "block"), [(None, 0), (0, 0), (-1, 0), (0, 4), (1, 2)])
@pytest.mark.parametrize("shape", [(14, 12), (13, 11)])
def test_weights_behind_dequantize_linear(rng, dtype, axis, block, shape):
    scales = [] if axis is None else list(shape) if block else [shape[axis]]
    if block:
        scales[axis] = -(-shape[axis] // block)
    weights = {"q": rng.integers(0, 8, shape).astype(dtype), "z": rng.integers(0, 8, scales).astype(dtype)}
    weights["s"] = np.array(2.0 ** rng.integers(-2, 3, scales), np.float32)
    nodes = [node("DequantizeLinear", "q s z", "w", axis=axis, block_size=block), node("MatMul", "a w")]
    inputs = {"a": whole(rng, 3, shape[0])}
    result = within(model(nodes, inputs, weights, opset=21), inputs, max_n=5, max_k=7)
    assert operators(result)["DequantizeLinear"] == operators(result)["MatMul"]
    assert "q" not in {tensor.name for tensor in result.graph.initializer}
    within(model(nodes, inputs, weights, opset=21), inputs, max_n=1, max_k=3)  # within blocks, and within bytes


def test_weights_behind_other_operators(rng):
    nodes = [
        node("Constant", "", "half", value=numpy_helper.from_array(whole(rng, 9, 6, dtype=np.float16))),
        node("Cast", "half", "full", to=TensorProto.FLOAT),
        node("QuantizeLinear", "full s z", "q", axis=0),
        node("DequantizeLinear", "q s z", "rounded", axis=0),
        node("Identity", "rounded", "same"),
        node("Transpose", "same", "w"),
        node("MatMul", "a w"),
    ]
    inputs, weights = {"a": whole(rng, 2, 6)}, {"s": np.arange(1, 10, dtype=np.float32), "z": np.zeros(9, np.int8)}
    result = within(model(nodes, inputs, weights, opset=21), inputs, max_n=3)
    assert operators(result) == {**{each.op_type: 3 for each in nodes[1:]}, "Concat": 1}


def test_weights_are_cut_ahead_of_time_and_shared(rng):
    inputs, weights = {"a": whole(rng, 4, 12)}, {"w": whole(rng, 12, 12)}
    result = within(model([node("MatMul", "a w", "x"), node("MatMul", "x w")], inputs, weights), inputs, max_n=4)
    assert [list(tensor.dims) for tensor in result.graph.initializer] == [[12, 4]] * 3
    assert operators(result) == {"MatMul": 6, "Concat": 2}


def test_one_weight_cut_in_two_ways_and_used_whole_under_awkward_names(rng):
    nodes = [
        node("MatMul", "t0 t1", "t2", name="t3"),
        node("Gemm", "t2 t1", "t4", transB=1, name="t3/n0k0"),
        node("MatMul", "t4 t1", "t5"),
        node("Concat", "t5 t1", "t6", axis=0),
    ]
    inputs = {"t0": whole(rng, 4, 6)}
    within(model(nodes, inputs, {"t1": whole(rng, 6, 10)}), inputs, max_n=4, max_k=5)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_a_weight_that_is_also_an_input_can_still_be_replaced(rng, ir_version):
    inputs = {"a": whole(rng, 4, 6), "w": whole(rng, 6, 6)}
    proto = model([node("MatMul", "a w")], inputs, {"w": whole(rng, 6, 6)})
    proto.ir_version = ir_version
    for given in inputs, {"a": inputs["a"]}:
        assert tiled(proto, given, evaluate, **all_of(3)).graph.input == proto.graph.input


def test_all_that_is_written_about_a_model_stays(rng):
    inputs = {"a": whole(rng, 4, 6)}
    nodes = [node("MatMul", "a w", "x", doc_string="first"), node("Relu", "x", "r"), node("MatMul", "r w")]
    proto = model(nodes, inputs, {"w": whole(rng, 6, 6)}, rank=2, opset=12)
    proto.producer_name, proto.doc_string, proto.model_version, proto.domain = "maker", "about", 7, "org.example"
    proto.graph.doc_string, proto.graph.output[0].doc_string = "graph", "output"
    proto.graph.value_info.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [4, 6]))
    for holder in proto, proto.graph, proto.graph.node[0], proto.graph.output[0]:
        holder.metadata_props.add(key="key", value="value")
    result = within(proto, inputs, **all_of(3))
    (last,) = (each for each in result.graph.node if "x" in each.output)
    assert (last.doc_string, last.metadata_props) == ("first", proto.graph.node[0].metadata_props)
    assert proto.graph.node[1] in result.graph.node
    for each in proto, result:
        del each.graph.node[:], each.graph.initializer[:]
    assert result == proto


def body(nodes, inputs, outputs, weights=()):
    def declare(names):
        kinds = {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, [])}
        return [helper.make_tensor_value_info(x, *kinds.get(x, (TensorProto.FLOAT, None))) for x in names.split()]

    return helper.make_graph(nodes, "body", declare(inputs), declare(outputs), weights)


def test_branches(rng):
    own = numpy_helper.from_array(whole(rng, 6, 6), "own")
    branches = {
        "then_branch": body([node("MatMul", "a w", "p")], "", "p"),
        "else_branch": body([node("MatMul", "a own", "q")], "", "q", [own]),
    }
    nodes = [node("If", "flag", "x", **branches), node("MatMul", "a w", "z"), node("Add", "x z")]
    for flag in True, False:
        inputs = {"a": whole(rng, 4, 6), "flag": np.array(flag)}
        result = tiled(model(nodes, inputs, {"w": whole(rng, 6, 6)}), inputs, **all_of(3))
        assert operators(result)["MatMul"] == 3 * 8
        assert not {"w", "own"} & set(onnx.printer.to_text(result).replace(",", " ").replace(")", " ").split())


@pytest.mark.parametrize(
    ("last", "shape"), [(node("Identity", "p", "next"), 4), (node("Concat", "p p", "next", axis=0), "?")]
)
def test_a_loop_is_cut_only_along_sizes_that_it_keeps(rng, last, shape):
    loop = node("Loop", "turns _ a", body=body([node("MatMul", "x w", "p"), last], "i go x", "go next"))
    inputs = {"a": whole(rng, 4, 6)}
    proto = model([loop], inputs, {"w": whole(rng, 6, 6), "turns": np.array(3)})
    assert oddmul.onnx.plan(proto)[0].shape == (shape, 6, 6)
    with warnings.catch_warnings(action="ignore"):
        assert operators(tiled(proto, inputs, **all_of(3)))["MatMul"] == (8 if shape == 4 else 4)


def test_a_scan(rng):
    step = body([node("MatMul", "row w", "p"), node("Add", "total p", "next")], "total row", "next")
    inputs = {"start": whole(rng, 4, 6), "rows": whole(rng, 5, 4, 6)}
    proto = model([node("Scan", "start rows", body=step, num_scan_inputs=1)], inputs, {"w": whole(rng, 6, 6)})
    assert operators(tiled(proto, inputs, **all_of(3)))["MatMul"] == 8


def test_functions(rng):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]

    def function(name, inputs, nodes, attributes=()):
        return helper.make_function("local", name, inputs.split(), ["y"], nodes, opsets, attributes)

    gemm = node("Gemm", "x w", name="gemm")
    gemm.attribute.add(name="transB", ref_attr_name="turn", type=onnx.AttributeProto.INT)
    functions = [
        function("Linear", "x w", [gemm], ["turn"]),
        function("Ramp", "x", [node("Relu", "x")]),
        function(
            "Layer", "x w", [node("Linear", "x w", "h", domain="local", turn=1), node("Ramp", "h", domain="local")]
        ),
    ]
    nodes = [
        node("Linear", "a w", "h", domain="local", turn=0),
        node("Layer", "h w", "g", domain="local"),
        node("MatMul", "g v", name="outside"),
    ]
    inputs = {"a": whole(rng, 3, 4)}
    proto = model(nodes, inputs, {"w": whole(rng, 4, 9), "v": whole(rng, 4, 6)}, functions=functions)
    shapes = {plan.name: plan.shape for plan in oddmul.onnx.plan(proto)}
    assert shapes == {"Linear/gemm": (3, 9, 4), "Linear/gemm_2": (3, 4, 9), "outside": (3, 6, 4)}
    assert list(within(proto, inputs, **all_of(3)).functions) == [functions[1]]
    result = tiled(proto, inputs, max_n=3, nodes="outside")
    assert (list(result.functions), operators(result)["MatMul"]) == (functions, 2)


@pytest.mark.parametrize(
    ("declared", "key", "shown"), [("rows", "rows", "rows"), (None, "a[0]", "?"), (-1, "a[0]", "?")]
)
def test_a_symbolic_dimension_is_left_whole_until_it_is_pinned(rng, declared, key, shown):
    inputs = {"a": whole(rng, 7, 6)}
    proto = model(
        [node("Relu", "a", "r"), node("MatMul", "r w")], inputs, {"w": whole(rng, 6, 6)}, shapes={"a": [declared, 6]}
    )
    (plan,) = oddmul.onnx.plan(proto, **all_of(3))
    assert (plan.name, plan.tile_shape, plan.tiles) == ("y", (shown, 3, 3), 4)
    for rows in 1, 11:
        with pytest.warns(UserWarning, match="M is .*left whole"):
            tiled(proto, {"a": whole(rng, rows, 6)}, evaluate, **all_of(3))
    result = within(proto, inputs, evaluate, dims={key: 7}, **all_of(3))
    assert result.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 7
    with pytest.raises(ValueError, match=r"dims names 'batch'.*its inputs have '(rows|a\[0\])'"):
        oddmul.onnx.plan(proto, dims={"batch": 1})


def test_a_weight_is_cut_whatever_the_rank_of_the_other_operand(rng):
    proto = model([node("MatMul", "a w")], {"a": whole(rng, 6)}, {"w": whole(rng, 6, 8)}, shapes={"a": None})
    for shape in (6,), (2, 6), (3, 2, 6):
        assert operators(tiled(proto, {"a": whole(rng, *shape)}, max_n=4, max_k=3))["MatMul"] == 4


def test_a_fault_in_shape_inference_is_reported(rng):
    nodes = [node("Concat", "a b", "x", axis=0), node("MatMul", "x w")]
    proto = model(nodes, {"a": whole(rng, 2, 6), "b": whole(rng, 6)}, {"w": whole(rng, 6, 8)})
    assert "shape inference failed" in oddmul.onnx.plan(proto, max_n=4)[0].notes[0]
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    proto.graph.node.append(node("MatMul", "a w", "z"))
    assert oddmul.onnx.plan(proto, dims={"rows": 2})[1].shape == (2, 8, 6)


def test_a_pinned_size_that_the_model_cannot_take(rng):
    nodes = [node("MatMul", "w a", name="join")]
    proto = model(nodes, {"a": whole(rng, 6, 6)}, {"w": whole(rng, 6, 6)}, shapes={"a": ["rows", 6]})
    with pytest.raises(ValueError, match=r"do not work out with dims.*at node 'join'"):
        oddmul.onnx.plan(proto, dims={"rows": 2})


LOOP = "x = Loop({}) <body = b (int64 i, bool go{}) => (bool more, float[{}6] next) {{ {} }}>"
BRANCHES = "then_branch = t () => (float[9, 6] p) { p = Identity(w9) }, else_branch = e () => (float[] q)"


@pytest.mark.parametrize(
    ("declared", "steps", "rows"),
    [
        ("", "x = Slice(a, zero, eight)", "?"),
        ("", "x = Slice(w9, zero, eight)", 8),
        ("", "c = Sub(count, count) x = Slice(w9, c, nine, one)", 9),
        ("", "x = Slice(w9, zero, eight, axis)", "?"),
        ("", "c = Sub(nine, count) s = Concat<axis=0>(count, c) x, rest = Split(w9, s)", "?"),
        ("", "c = Unsqueeze(a, zero) p = Transpose<perm=[1, 0, 2]>(c) e = Expand(p, wide) x = Squeeze(e)", "?"),
        ("<float[4, 6] x>", "x = Relu(a)", "n"),
        ("<float[4, 6] x>", "x = Relu(w9)", 9),
        ("", f"x = If(flag) <{BRANCHES} {{ s = Squeeze(a) q = Reshape(s, any) }}>", "?"),
        ("", LOOP.format("many, yes", "", "", "more = Less(i, turns) next = Identity(row)"), "?"),
        ("", LOOP.format("turns, , a", ", float[?, 6] v", "?, ", "more = Identity(go) next = Identity(w9)"), "?"),
        ("", LOOP.format("turns, , w9", ", float[?, 6] v", "?, ", "more = Identity(go) next = Relu(w9)"), 9),
    ],
)
def test_only_sizes_that_hold_on_every_run_are_cut(rng, declared, steps, rows):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        g (float[n, 6] a, int64 turns, int64[1] count, int64[1] axis, bool flag, int64[?] any) => (float[] y)
        {declared} {{ {steps} y = MatMul(x, w) }}
    """)
    constants = {"zero": [0], "eight": [8], "nine": [9], "one": [1], "many": 9, "yes": True, "wide": [1, 4, 1]}
    constants |= {"w": whole(rng, 6, 6), "w9": whole(rng, 9, 6), "row": whole(rng, 6)}
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    assert oddmul.onnx.plan(proto)[0].shape == (rows, 6, 6)
    for n, axis in (1, 0), (5, 1):
        given = {"a": whole(rng, n, 6), "turns": n - 1, "count": [n], "axis": [axis], "flag": n > 1, "any": [-1, 6]}
        with warnings.catch_warnings(action="ignore"):
            tiled(proto, {name: np.asarray(x) for name, x in given.items()}, **all_of(3))


def test_bytes_count_the_batch_and_the_wide_sums(rng):
    inputs = {"a": whole(rng, 4, 10, 12), "b": whole(rng, 12, 9)}
    result = within(model([node("MatMul", "a b")], inputs), inputs, max_bytes=400)
    assert all(4 * max(4 * m * k, k * n, 4 * m * n) <= 400 for m, n, k in tile_shapes(result, inputs))
    arrays = qlinear(rng, (8, 8), (8, 8))
    proto = model([node("QLinearMatMul", " ".join(arrays))], arrays, result=np.uint8)
    assert [oddmul.onnx.plan(proto, max_bytes=64, max_k=k)[0].tiles for k in (8, 4)] == [1, 8]


def test_alignment(rng):
    inputs = {"a": whole(rng, 2, 40), "b": whole(rng, 40, 50)}
    proto, limits = model([node("MatMul", "a b")], inputs), {"max_n": 30, "max_k": 30, "align_n": 16, "align_k": 8}
    with pytest.warns(UserWarning, match="N is 50, so its last tile is not a multiple of 16"):
        result = within(proto, inputs, **limits)
    assert set(tile_shapes(result, inputs)) == set(itertools.product([2], (16, 18), (24, 16)))


@pytest.mark.parametrize("fan_in", [2, 3, 8])
def test_fan_in_and_the_node_limit(rng, fan_in):
    inputs = {"a": whole(rng, 11, 2), "b": whole(rng, 2, 20)}
    proto, limits = model([node("MatMul", "a b")], inputs), {**all_of(1), "max_fan_in": fan_in}
    result = within(proto, inputs, **limits)
    assert max(len(names) for each in result.graph.node for names in (each.input, each.output)) == fan_in
    needed = len(result.graph.node) - operators(result)["Split"]
    assert oddmul.onnx.plan(proto, max_nodes=needed, **limits)[0].tiles == 440
    with pytest.raises(ValueError, match=f"needs {needed:,} nodes"):
        oddmul.onnx.tile(proto, max_nodes=needed - 1, **limits)


def test_a_vast_plan_is_refused_before_it_is_built():
    vast = np.broadcast_to(np.float32(0), (10**8, 10**8))
    with pytest.raises(ValueError, match="max_nodes is 200,000"):
        oddmul.onnx.tile(model([node("MatMul", "a a")], {"a": vast}), **all_of(1))


def test_80_by_80_in_tiles_of_16_takes_33_nodes(rng):
    inputs = {"a": whole(rng, 2, 3, 80, 80), "b": whole(rng, 2, 3, 80, 80)}
    result = within(model([node("MatMul", "a b")], inputs), inputs, max_m=16, max_n=16)
    assert operators(result) == {"Split": 2, "MatMul": 25, "Concat": 6}


@pytest.mark.parametrize(
    ("nodes", "tiles"), [("q[0]", [2, 1, 1]), (["/up/*"], [1, 2, 2]), (["y", "q[0]"], [2, 1, 2]), ([], [1] * 3)]
)
def test_choosing_nodes(rng, nodes, tiles):
    steps = [
        node("MatMul", "a a", "p", name="q[0]"),
        node("MatMul", "p a", "r", name="/up/0"),
        node("MatMul", "r a", name="/up/1"),
    ]
    inputs = {"a": whole(rng, 4, 4)}
    assert [plan.tiles for plan in oddmul.onnx.plan(model(steps, inputs), max_n=2, nodes=nodes)] == tiles
    assert operators(tiled(model(steps, inputs), inputs, max_n=2, nodes=nodes))["MatMul"] == sum(tiles)


def test_nodes_out_of_order(rng):
    inputs = {"a": whole(rng, 4, 4)}
    proto = model([node("Relu", "a", "r"), node("MatMul", "r a")], inputs)
    proto.graph.node.reverse()
    tiled(proto, inputs, max_n=2)


SQUARE = {"a": np.ones((6, 6), np.float32), "b": np.ones((6, 6), np.float32)}
INTEGERS = {name: x.astype(np.int32) for name, x in SQUARE.items()}
OCTETS = {name: np.ones((6, 6), np.uint8) for name in ("a", "b", "z")}
MATMUL = [node("MatMul", "a b", name="big")]


@pytest.mark.parametrize(
    ("proto", "limits", "message"),
    [
        (model(MATMUL, SQUARE), {"max_n": 3, "align_n": 4}, "MatMul node 'big': N is 6, and no multiple of align_n=4"),
        (model(MATMUL, SQUARE), {"max_bytes": 3}, "node 'big': max_bytes is 3"),
        (model(MATMUL, SQUARE, opset=9), {"max_k": 3}, "node 'big': K is 6, over max_k=3, but the model's opset is 9"),
        (model(MATMUL, SQUARE, opset=9), {"max_bytes": 30}, "stays whole, as the model's opset is 9"),
        (model(MATMUL, SQUARE, shapes={"b": None}), {"max_m": 3}, "node 'big': M is 6.*rank of an operand is unknown"),
        (model(MATMUL, SQUARE, shapes={"b": [5, 6]}), {}, "node 'big'.*do not agree in K"),
        (model(MATMUL, SQUARE, shapes={"b": []}), {}, "node 'big': an operand is a scalar"),
        (model([node("MatMul", "a")], SQUARE), {}, "lacks an input"),
        (model([node("MatMul", "a c")], SQUARE), {}, "nothing in it gives the value 'c'"),
        (model([node("MatMul", "a y")], SQUARE), {}, "not a valid ONNX model.*cycle"),
        (model([node("Gemm", "a b", alpha=0.5)], INTEGERS), {"max_k": 3}, "Gemm node 'y'.*integers by a fraction"),
        (model([node("MatMulInteger", "a b _ z")], OCTETS, shapes={"z": None}), {"max_n": 3}, "zero point is unknown"),
        (model(MATMUL, SQUARE), {"nodes": ["small"]}, "'small', which matches no product"),
        (model(MATMUL, SQUARE), {"max_fan_in": 1}, "max_fan_in is 1"),
        (onnx.ModelProto(), {}, "not a whole ONNX model"),
    ],
)
def test_refusals(proto, limits, message):
    for function in oddmul.onnx.plan, oddmul.onnx.tile:
        with pytest.raises(ValueError, match=message):
            function(proto, **limits)


def test_what_would_be_lost_is_refused():
    proto = model(MATMUL, SQUARE)
    proto.graph.sparse_initializer.add()
    with pytest.raises(ValueError, match="sparse initializers"):
        oddmul.onnx.tile(proto, max_n=3)


@pytest.mark.parametrize("limits", [{"max_rows": 3}, {"max_n": "3"}, {"dims": ["batch"]}, {"nodes": 3}])
def test_limits_of_the_wrong_kind(limits):
    with pytest.raises(TypeError, match=next(iter(limits))):
        oddmul.onnx.tile(model(MATMUL, SQUARE), **limits)
